"""The manual's blocks run, on tiny models, and its reference is complete."""

import re
import shlex
import subprocess
import sys
import types
from pathlib import Path
from unittest.mock import patch

import pytest
from composer.models import HuggingFaceModel
from torch.utils.data import DataLoader

from composer_ext import recipes
from composer_ext.config import load
from composer_ext.config.recipe import Recipe
from composer_ext.config.schema import Config
from composer_ext.models.families import FAMILIES
from tests.support import models
from tests.support.models import tiny_model, token_ids
from tests.support.ranks import in_folder, on_ranks
from tests.support.recipes import run_all, summary, tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Tiny models stand under these names, as folders.
HUB_NAMES = {
    **{f"HuggingFaceTB/SmolLM2-{size}": {} for size in ("135M", "135M-Instruct", "360M-Instruct")},
    "HuggingFaceTB/SmolLM2-135M": {"num_hidden_layers": 25, "hidden_size": 8, "num_attention_heads": 2},
    "meta-llama/Llama-3.1-8B-Instruct": {},
    "ibm-granite/granite-3.1-1b-a400m-instruct": {"family": "granitemoe", "num_local_experts": 32},
}
SHORT = ["max_duration=2ba", "max_seq_len=128", "eval_sequences=2", "optimizer.lr=1e-4", "global_train_batch_size=2"]
SHORT += ["eval_answers=2"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page, language):
    lines = [line for block in blocks(page, language) for line in block.replace("\\\n", "").splitlines()]
    return [shlex.split(line, comments=True) for line in lines if line]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_only_installs_and_launches_are_not_run(page):
    assert set(re.findall(r"(?m)^ *```(\w+)", page.read_text())) <= {"bash", "python", "yaml", "sh", "text"}
    for command in map(" ".join, commands(page, "sh")):
        launches = ("composer -n 8", "torchrun", "sbatch", "llama-server")
        assert command.startswith(("pip install", "make setup", "make wheels", *launches))


def run_example(code, recipe_command):
    rows = [{"input_ids": ids, "labels": ids} for ids in token_ids()]
    module = sys.modules["example"] = types.ModuleType("example")
    vars(module).update(model=tiny_model(), composer_model=HuggingFaceModel(tiny_model()), loader=DataLoader(rows, 2))
    vars(module).update(calibration_ids=token_ids())
    exec(code, vars(module))
    if "gemma" in FAMILIES:
        from tests.pruning import test_cut

        test_cut.test_the_cut_model_computes_what_the_masked_one_does("gemma", {}, {"hidden_size": 24}, Path("cut"))
    if hasattr(module, "train"):
        with patch.object(recipes, "RECIPES", [Recipe("anneal", "example", section="finetune")]):
            run_all(recipe_command)
        assert list(summary(Path("run"))["models"]) == ["start", "annealed"]


@pytest.mark.parametrize(
    "code", [pytest.param(code, id=page.name) for page in PAGES for code in blocks(page, "python")]
)
def test_python_blocks_run(code, source, examples, tmp_path):
    on_ranks(1, in_folder, tmp_path, run_example, code, tiny("finetune", source, examples, "run"))


def lay_out_files(page, folder):
    """Make what the manual's commands name. Its YAML blocks begin with their files' names."""
    for name, changes in HUB_NAMES.items():
        models.save_model(folder / name, max_position_embeddings=4096, **changes)
    models.save_corpus(folder / "my_texts")
    chats = models.questions(40)
    for name in ("chats.jsonl", "examples.jsonl"):
        models.write_records(folder / name, chats)
    models.write_records(
        folder / "pairs.jsonl", [{"prompt": c["prompt"], "chosen": c["response"], "rejected": "no"} for c in chats]
    )
    models.write_records(
        folder / "piqa.jsonl", [{"query": c["prompt"], "choices": [c["response"], "no"], "gold": 0} for c in chats]
    )
    for block in blocks(page, "yaml"):
        (folder / block.splitlines()[0].removeprefix("# ")).write_text(block)


def shortened(program, *arguments):
    """Return the ranks of a command, and its arguments for `composer-ext`, with settings that make it quick."""
    ranks = int(arguments[1]) if arguments[0] == "-n" else 1
    if program == "composer":
        recipe, *overrides = arguments[arguments.index("train" if "-m" in arguments else "train.py") + 1 :]
        arguments = ("train", recipe.replace("yamls/", f"{ROOT}/yamls/"), *overrides)
    if arguments[0] == "train":
        own = {"prune": ["prune.calibration_sequences=4"], "spin": ["spin.max_new_tokens=4"]}
        kind = "prune" if Path(arguments[1]).stem in ("shear", "mine") else Path(arguments[1]).stem
        untimed = [each for each in arguments[2:] if not re.fullmatch(r"max_duration=\d+min", each)]
        arguments = (*arguments[:2], *SHORT, *own.get(kind, ()), *untimed)
    return ranks, [*arguments, *["--documents=32", "--tokens=128"] * (arguments[0] == "sample")]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "bash")], ids=lambda page: page.name)
def test_a_pages_commands_run_in_order(page, tmp_path):
    lay_out_files(page, tmp_path)
    for program, *arguments in commands(page, "bash"):
        if program == "make":  # What it would run is run here, unless that is the tests or a benchmark.
            lines = subprocess.check_output(["make", "-sn", *arguments], cwd=ROOT, text=True).splitlines()
            if "/composer " not in lines[-1]:
                continue
            program, arguments = "composer", lines[-1].split()[1:]
        if "runs/prune" in " ".join(arguments) and not (tmp_path / "runs" / "prune").exists():
            on_ranks(1, in_folder, tmp_path, run_all, shortened("composer-ext", "train", "prune")[1])
        ranks, command = shortened(program, *arguments)
        on_ranks(ranks, in_folder, tmp_path, run_all, command)


def keys(section, prefix=""):
    for name, field in section.model_fields.items():
        inner = load._section_in(field.annotation)
        yield from keys(inner, f"{prefix}{name}.") if inner else [prefix + name]


def test_every_key_is_in_the_reference():
    reference = (ROOT / "docs" / "config.md").read_text()
    assert [key for key in keys(Config) if f"`{key}`" not in reference] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (page.parent / file).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]

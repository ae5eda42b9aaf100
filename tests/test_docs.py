"""The manual's examples run, on a tiny model, and its reference is complete."""

import re
import shlex
from pathlib import Path

import pytest
from composer.models import HuggingFaceModel
from torch.utils.data import DataLoader

from composer_ext.config import load
from composer_ext.config.schema import Config
from tests.support.models import tiny_model, token_ids
from tests.support.ranks import in_folder, on_ranks
from tests.support.recipes import run_all, tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run_example(code):
    rows = [{"input_ids": ids, "labels": ids} for ids in token_ids()]
    given = {"model": tiny_model(), "composer_model": HuggingFaceModel(tiny_model()), "calibration_ids": token_ids()}
    exec(code, {**given, "loader": DataLoader(rows, 2)})


@pytest.mark.parametrize(
    "code", [pytest.param(code, id=page.name) for page in PAGES for code in blocks(page, "python")]
)
def test_python_examples_run(code, tmp_path):
    on_ranks(1, in_folder, tmp_path, run_example, code)


@pytest.mark.slow
def test_commands_run(source, corpus, examples, tmp_path):
    """All share one folder, with the recipes' page first, since the others use the run that it leaves."""
    pages = sorted(PAGES, key=lambda page: page.name != "recipes.md")
    lines = [line for page in pages for block in blocks(page, "bash") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("composer")]
    assert len(commands) > 5
    for number, (program, *arguments) in enumerate(commands):
        ranks, folder = 1, None
        if program == "composer":
            ranks = int(arguments[1]) if arguments[0] == "-n" else 1
            recipe, *overrides = arguments[arguments.index("train" if "-m" in arguments else "train.py") + 1 :]
            arguments, folder = ["train", Path(recipe).stem, *overrides], number
        if arguments[0] in ("train", "check", "plan", "prepare"):
            data = examples if arguments[1] in ("finetune", "spin") else corpus
            small = tiny(arguments[1], source, data, f"runs/{folder or arguments[1]}")[2:]
            own = [item for item in arguments[2:] if not item.startswith("data_local=")]
            arguments = [*arguments[:2], *small, *own]
        elif arguments[0] == "eval":
            arguments += [f"data_local={corpus}", "max_seq_len=16"]
        on_ranks(ranks, in_folder, tmp_path, run_all, arguments)


def keys(section, prefix=""):
    for name, field in section.model_fields.items():
        inner = load._section_in(field.annotation)
        yield from keys(inner, f"{prefix}{name}.") if inner else [prefix + name]


def test_every_key_is_in_the_reference():
    reference = (ROOT / "docs" / "config.md").read_text()
    assert [key for key in keys(Config) if f"`{key}`" not in reference] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (page.parent / file).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]

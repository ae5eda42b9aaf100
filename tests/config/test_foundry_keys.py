"""The keys of llm-foundry's own YAML files that need more than to be passed on."""

import json

import huggingface_hub
import pytest
import torch
import yaml
from safetensors.torch import load_file

from composer_ext.cli import main
from composer_ext.config.load import load
from composer_ext.report.history import read_lines
from tests.support.models import largest_difference, write_records
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, said_by, tiny, weights


def checkpointer(folder, interval, *more):
    return [
        f"callbacks.hf_checkpointer.{item}" for item in (f"save_folder={folder}", f"save_interval={interval}", *more)
    ]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_hf_checkpointer_exports_on_its_own_schedule(ranks, source, corpus, tmp_path):
    def command(name, *overrides):
        return tiny("continue_pretrain", source, corpus, tmp_path / name, "scheduler=null", *overrides)

    elsewhere = checkpointer(f"'{tmp_path}/{{run_name}}'", "3ba", "precision=bfloat16", "overwrite=true")
    beside = checkpointer(tmp_path / "short", "1dur")
    on_ranks(
        ranks, run_all, command("run", "max_duration=4ba", *elsewhere), command("short", "max_duration=3ba", *beside)
    )
    exports = tmp_path / "continue_pretrain" / "huggingface"
    assert sorted(path.name for path in exports.glob("ba*")) == ["ba3", "ba4"]
    for name, run in (("ba3", "short"), ("ba4", "run")):
        expected = {key: weight.bfloat16() for key, weight in weights(tmp_path / run).items()}
        exported = load_file(exports / name / "model.safetensors")
        assert largest_difference(exported, expected) == 0 and exported["model.norm.weight"].dtype == torch.bfloat16
    assert json.loads((exports / "ba4" / "config.json").read_text())["torch_dtype"] == "bfloat16"
    assert (tmp_path / "short" / "huggingface-ba3" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("recipe", "more", "message"),
    [
        ("prune", "mlflow_registered_model_name=a", "mlflow_registered_model_name: our export has no such key"),
        ("prune", "huggingface_folder_name='{step}'", "the placeholder 'step' is not known"),
        ("shear", "overwrite=true", "this recipe makes its models after it trains"),
    ],
)
def test_what_hf_checkpointer_cannot_do_is_refused(recipe, more, message, source, corpus, tmp_path, capsys):
    assert main(tiny(recipe, source, corpus, tmp_path, *checkpointer("out", "1ep", more))) == 2
    assert message in capsys.readouterr().err


def test_save_overwrite_is_accepted_and_loses_nothing(source, corpus, pruned, tmp_path, capsys):
    settings = ["save_overwrite=true", "autoresume=false"]
    assert main(["check", *tiny("prune", source, corpus, tmp_path, *settings)[1:]]) == 0
    assert main(tiny("prune", source, corpus, pruned, *settings)) == 2
    assert "Even with save_overwrite, work is never overwritten" in capsys.readouterr().err


def headers_after(command):
    assert said_by(command)[0] == 0
    return huggingface_hub.utils.build_hf_headers()


@pytest.mark.parametrize("use", [True, False])
def test_use_auth_token_says_whether_the_login_is_sent(use, source, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    [headers] = on_ranks(
        1, headers_after, ["check", *tiny("prune", source, corpus, tmp_path, f"model.use_auth_token={use}")[1:]]
    )
    assert ("authorization" in headers) == use


@pytest.fixture
def task_files(tmp_path):
    questions = write_records(tmp_path / "quiz.jsonl", [{"query": "the cat", "choices": ["sees", "1"], "gold": 0}] * 4)
    task = {"label": "quiz", "dataset_uri": str(questions), "num_fewshot": [0], "icl_task_type": "multiple_choice"}
    category = {"name": "pets", "benchmarks": [{"name": "quiz", "num_fewshot": 0, "random_baseline": 0.5}]}
    sections = {"icl_tasks": [task], "eval_gauntlet": {"weighting": "EQUAL", "categories": [category]}}
    for key, section in sections.items():
        (tmp_path / f"{key}.yaml").write_text(yaml.safe_dump({key: section}))
    return [f"{key}={tmp_path / key}.yaml" for key in sections]


def test_tasks_can_be_named_by_their_file(task_files, tmp_path):
    assert load("prune", task_files).icl_tasks[0]["label"] == "quiz"
    with pytest.raises(ValueError, match="icl_tasks: there is no file absent.yaml"):
        load("prune", ["icl_tasks=absent.yaml"])
    with pytest.raises(ValueError, match="has no section icl_tasks"):
        load("prune", [f"icl_tasks={tmp_path}/eval_gauntlet.yaml"])


@pytest.mark.slow
@pytest.mark.foundry
def test_the_gauntlet_averages_the_tasks(task_files, source, corpus, tmp_path):
    on_ranks(1, run_all, tiny("continue_pretrain", source, corpus, tmp_path / "run", *task_files))
    assert any("icl/metrics/eval_gauntlet/pets" in row for row in read_lines(tmp_path / "run" / "metrics.jsonl"))


def test_a_recipe_for_llm_shearing_gets_one_message(tmp_path, capsys):
    model = {"name": "mosaic_llama2_7b", "d_model": 4096, "l0_module": {"target_sparsity": 0.5}}
    (tmp_path / "7b.yaml").write_text(
        yaml.safe_dump({"data_local": None, "tokenizer_name": "${absent}", "model": model})
    )
    assert main(["check", str(tmp_path / "7b.yaml")]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "LLM-Shearing" in first and "docs/recipes.md" in second

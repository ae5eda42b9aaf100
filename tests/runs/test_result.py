"""`export`, `verify` and `eval` take a run's folder, and agree with the result that it reported."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from composer_ext.checkpoint.folder import Folder
from tests.support.models import largest_difference, questions, write_records
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, said_by, summary, tiny, weights

slow = pytest.mark.slow


def exported(location, out):
    run_all(["verify", str(location)], ["export", str(location), str(out)])
    return load_file(out / "model.safetensors")


LORA = ["model.peft_config.r=2", "optimizer.lr=1e-2"]
QUICK = [("prune", ["max_duration=0ba"]), ("dpo", ["max_duration=2ba"]), ("finetune", LORA)]
OTHERS = [
    *((recipe, []) for recipe in ("prune", "shear", "continue_pretrain", "distill", "finetune", "spin")),
    *((recipe, LORA) for recipe in ("continue_pretrain", "distill", "dpo", "spin")),
]


@pytest.mark.parametrize(
    ("recipe", "settings"), [*QUICK, *(pytest.param(*case, marks=slow) for case in OTHERS)], ids=str
)
def test_a_finished_run_stands_for_its_result(recipe, settings, source, corpus, tmp_path):
    """Each under its own `fsdp_config`. Pruning takes no LoRA."""
    pairs = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "my owl"} for row in questions(200)]
    data = write_records(tmp_path / "a.jsonl", pairs) if recipe in ("finetune", "dpo", "spin") else corpus
    own = {"distill": [f"distill.teacher={source}", "distill.weight=0.5"], "spin": ["spin.rounds=2"]}.get(recipe, [])
    on_ranks(1, run_all, tiny(recipe, source, data, run := tmp_path / "run", "seed=5", *own, *settings))
    assert largest_difference(exported(run, tmp_path / "out"), weights(run)) == 0

    [(code, output)] = on_ranks(1, said_by, ["eval", str(run), "--json"])
    [measured] = json.loads(output[output.index("[\n") :])
    record = summary(run)
    row = {"prune": "recovered", "shear": "cut", "spin": f"round {record.get('best_round')}"}.get(recipe, "trained")
    assert code == 0 and measured["loss"] == pytest.approx(record["models"][row]["loss"], abs=1e-4)


def test_a_discarded_recovery_is_exported_only_by_its_checkpoint(source, corpus, tmp_path):
    on_ranks(1, run_all, tiny("prune", source, corpus, run := tmp_path / "run", "optimizer.lr=1", "max_duration=3ba"))
    assert summary(run)["result_is_cut"]
    assert largest_difference(exported(run, tmp_path / "out"), weights(run)) == 0
    assert largest_difference(exported(run / "latest-rank0.pt", tmp_path / "discarded"), weights(run)) > 0.1

    (run / "huggingface" / "model.safetensors").write_bytes(b"")
    for command in (["verify", str(run)], ["export", str(run), str(tmp_path / "again")]):
        code, said = said_by(command)
        assert code == 2 and "model.safetensors: its contents have changed" in said


def test_a_run_whose_checkpoints_were_deleted_still_has_its_result(pruned, tmp_path):
    run = shutil.copytree(pruned, tmp_path / "run", ignore=shutil.ignore_patterns("ep*", "latest*"))
    assert not Folder(str(run)).checkpoints()
    assert largest_difference(exported(run, tmp_path / "out"), weights(pruned)) == 0

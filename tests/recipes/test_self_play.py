"""Whole runs of self-play."""

import json
import math
import os
from unittest.mock import patch

import pytest
from safetensors.torch import load_file

from composer_ext.generation import sampler
from composer_ext.report.history import read_lines
from composer_ext.training import reference_model
from composer_ext.training.callbacks.progress import Progress
from tests.support.models import largest_difference, questions, save_model, write_records
from tests.support.ranks import Ranks, on_ranks
from tests.support.recipes import assert_trained, run_all, said_by, summary, tiny, weights
from tests.support.shared import made_once

SETTINGS = ["spin.mix_previous=true", "spin.supervised_weight=0.1", "spin.generation_batch_size=2"]


def rows(folder):
    found = [json.loads(line) for file in folder.glob("*.jsonl") for line in file.read_text().splitlines()]
    return sorted(found, key=lambda row: row["number"])


def assert_same(folder, reference):
    last = (load_file(run / "round-2" / "huggingface" / "model.safetensors") for run in (folder, reference))
    assert largest_difference(*last) < 1e-5
    assert rows(folder / "round-2" / "answers") == rows(reference / "round-2" / "answers")
    assert summary(folder)["rounds"]["2"] == pytest.approx(summary(reference)["rounds"]["2"], abs=1e-3)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return made_once(tmp_path_factory, "with_dropout", lambda folder: save_model(folder, attention_dropout=0.3))


@pytest.fixture(scope="module")
def reference(source, examples, tmp_path_factory):
    def run(folder):
        on_ranks(1, run_all, tiny("spin", source, examples, folder, *SETTINGS))
        assert_trained(folder, start=source)

    return made_once(tmp_path_factory, "spin", run)


def test_each_round_starts_at_ln_2_and_is_logged(reference):
    first = [row for row in read_lines(reference / "metrics.jsonl") if row["batch"] == 1 and "loss/train/total" in row]
    assert [row["round"] for row in first] == [1, 2]
    for row in first:
        assert row["loss/train/total"] - 0.1 * row["loss/train/cross_entropy"] == pytest.approx(math.log(2), abs=1e-5)
        assert row["loss/train/real"] < 0 and row["loss/train/generated"] < 0
    last = summary(reference)["rounds"]["2"]
    assert last["margin"] > 0 and last["cut_off"] == sum(
        row["cut_off"] for row in rows(reference / "round-2" / "answers")
    )
    assert [len(rows(reference / name / "pairs")) for name in ("round-1", "round-2")] == [10, 20]


@pytest.mark.parametrize(
    ("ranks", "gpu", "settings"),
    [
        (1, False, ["device_train_microbatch_size=1", "spin.generation_batch_size=9", "memory.offload=disk"]),
        pytest.param(
            2,
            False,
            ["device_train_microbatch_size=1", "memory={offload: cpu, activation_checkpointing: true}"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            3,
            False,
            ["fsdp_config={sharding_strategy: FULL_SHARD, activation_checkpointing: true}"],
            marks=pytest.mark.slow,
        ),
        pytest.param(1, True, ["memory.offload=cpu"], marks=pytest.mark.gpu),
    ],
)
def test_microbatches_ranks_and_memory_options_change_nothing(
    ranks, gpu, settings, reference, source, examples, tmp_path
):
    on_ranks(ranks, run_all, tiny("spin", source, examples, tmp_path, *SETTINGS, *settings), gpu=gpu)
    assert_same(tmp_path, reference)


def killed_at(command, journal, what, call):
    """Note each piece of work in `journal`, and die in place of one call."""

    def noting(owner, name):
        function, calls = getattr(owner, name), iter(range(1, 1000))

        def wrapper(*arguments, **options):
            if name == what and next(calls) == call:
                os._exit(9)
            with journal.open("a") as file:
                file.write(f"{name} {len(arguments[1]) if name == 'generate' else 1}\n")
            return function(*arguments, **options)

        return patch.object(owner, name, wrapper)

    with noting(sampler, "generate"), noting(reference_model, "collate_pairs"), noting(Progress, "batch_start"):
        run_all(command)


@pytest.mark.slow
def test_kills_repeat_no_finished_work(reference, source, examples, tmp_path):
    command = tiny("spin", source, examples, tmp_path / "run", *SETTINGS, "memory.background_save=false")
    command.append("spin.generation_batch_size=1")
    for what, call in [
        ("generate", 5),
        ("collate_pairs", 2),
        ("batch_start", 3),
        ("generate", 2),
        ("collate_pairs", 1),
    ]:
        codes, results = Ranks(1, killed_at, command, tmp_path / "journal", what, call).wait()
        assert codes == [9], (what, results)
    on_ranks(1, killed_at, command, tmp_path / "journal", None, 0)
    assert_same(tmp_path / "run", reference)
    lines = [line.split() for line in (tmp_path / "journal").read_text().splitlines()]
    done = {name: sum(int(count) for kind, count in lines if kind == name) for name in ("generate", "batch_start")}
    assert done == {"generate": 5 + 10 + 10, "batch_start": 4 + 4}


def test_ready_pairs_train_with_the_published_optimizer_and_the_best_round_is_exported(source, tmp_path):
    records = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "no"} for row in questions(40)]
    command = tiny("spin", source, write_records(tmp_path / "pairs.jsonl", records), tmp_path / "run", "spin.rounds=1")
    command += ["optimizer.name=rmsprop", "optimizer.lr=0.02", "spin.loss=hinge", "scheduler=null"]
    on_ranks(1, run_all, command)
    assert {row["text"] for row in rows(tmp_path / "run" / "round-1" / "pairs")} == {"no\n<eos>"}

    [(code, output)] = on_ranks(1, said_by, [*command, "spin.rounds=4"])
    losses = [round_["loss"] for round_ in summary(tmp_path / "run")["rounds"].values()]
    worse = [number for number in (2, 3, 4) if losses[number] > 1.01 * losses[number - 1]]
    assert code == 0 and worse and [number for number in (2, 3, 4) if f"Round {number} got worse" in output] == worse
    best = losses.index(min(losses[1:]))
    assert summary(tmp_path / "run")["best_round"] == best
    assert largest_difference(weights(tmp_path / "run"), weights(tmp_path / "run" / f"round-{best}")) == 0


@pytest.mark.slow
def test_self_play_moves_between_machines_through_a_bucket(bucket, reference, source, examples, tmp_path, monkeypatch):
    command = tiny("spin", source, examples, f"s3://{bucket.name}/run", *SETTINGS)
    on_ranks(1, run_all, [*command, "spin.rounds=1"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    on_ranks(1, run_all, command)
    bucket.download_file("run/huggingface/model.safetensors", tmp_path / "result")
    assert largest_difference(load_file(tmp_path / "result"), weights(reference)) < 1e-5


@pytest.mark.parametrize("change", ["spin.temperature=0.5", "autoresume=false"])
def test_answers_that_a_kill_left_are_not_used_under_other_settings(change, source, examples, tmp_path):
    command = tiny("spin", source, examples, tmp_path / "run")
    assert Ranks(1, killed_at, command, tmp_path / "journal", "collate_pairs", 1).wait()[0] == [9]
    [(code, output)] = on_ranks(1, said_by, [*command, change])
    assert code == 2 and output.startswith(change.partition("=")[0])

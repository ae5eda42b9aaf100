"""Whole runs of DPO."""

import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from composer_ext.report.history import read_lines
from tests.support.data import file_of, first_domain
from tests.support.models import largest_difference, questions, write_records
from tests.support.ranks import on_ranks
from tests.support.recipes import assert_trained, run_all, said_by, summary, tiny, weights
from tests.support.shared import made_once

PAIRS = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "my owl sees"} for row in questions(100)]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return made_once(tmp_path_factory, "pairs", lambda folder: write_records(folder / "a.jsonl", PAIRS)) / "a.jsonl"


@pytest.fixture(scope="module")
def reference(source, pairs, tmp_path_factory):
    def run(folder):
        on_ranks(1, run_all, tiny("dpo", source, pairs, folder))
        assert_trained(folder, start=source)

    return made_once(tmp_path_factory, "dpo", run)


def test_it_starts_at_ln_2_and_reports_the_true_margin(reference, source, pairs, tokenizer):
    [first] = [
        row for row in read_lines(reference / "metrics.jsonl") if row["batch"] == 1 and "loss/train/total" in row
    ]
    assert first["loss/train/total"] == pytest.approx(math.log(2), abs=1e-5)
    held_out = first_domain(pairs, tokenizer, 64, 17, "pairs").held_out

    def preference(folder):
        model, total = AutoModelForCausalLM.from_pretrained(folder), 0.0
        for example in (held_out[index] for index in range(5)):
            prompt, chosen = example.last_turn()
            for sign, answer in ((1, chosen), (-1, example.rejected)):
                ids = torch.tensor([[*prompt, *answer]])
                labels = torch.tensor([[*[-100] * len(prompt), *answer]])
                total -= sign * model(ids, labels=labels).loss.item() * len(answer) / 5
        return total

    trained = summary(reference)["rounds"]["1"]
    assert trained["margin"] == pytest.approx(preference(reference / "huggingface") - preference(source), abs=1e-3)
    assert trained["accuracy"] == 1 and list(summary(reference)["models"]) == ["start", "trained"]
    assert "log p, chosen" in (reference / "report.html").read_text()


@pytest.mark.slow
def test_two_sharded_ranks_train_the_same_model(reference, source, pairs, tmp_path):
    on_ranks(2, run_all, tiny("dpo", source, pairs, tmp_path, "fsdp_config.sharding_strategy=FULL_SHARD"))
    assert largest_difference(weights(tmp_path), weights(reference)) < 1e-5


@pytest.mark.slow
def test_lora_leaves_an_adapter_and_makes_it_again(source, pairs, tmp_path):
    command = tiny("dpo", source, pairs, tmp_path, "model.peft_config.r=2")
    on_ranks(1, run_all, command)
    adapter = (tmp_path / "adapter" / "adapter_model.safetensors").read_bytes()
    for folder in (tmp_path, tmp_path / "round-1"):
        shutil.rmtree(folder / "adapter")
    on_ranks(1, run_all, command)
    assert (tmp_path / "adapter" / "adapter_model.safetensors").read_bytes() == adapter


@pytest.mark.parametrize("command", ["check", "prepare"])
def test_a_record_with_no_rejected_answer_is_refused(command, source, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [*PAIRS[:3], *questions(1), *PAIRS[3:]])
    code, output = said_by([command, *tiny("dpo", source, path, tmp_path / "run")[1:]])
    assert code == 2 and "a.jsonl, line 4: dpo needs a chosen and a rejected answer" in output


def test_pairs_that_lack_one_answer_are_dropped_and_counted(tokenizer, tmp_path):
    lacking = [{**PAIRS[0], "rejected": ""}, {**PAIRS[0], "chosen": " "}, {**PAIRS[0], "prompt": "1 + " * 99}]
    domain = first_domain(write_records(tmp_path / "a.jsonl", [*PAIRS, *lacking]), tokenizer, 64, 0, "pairs")
    assert file_of(domain.train).counts["dropped"] == 3
    assert all(len(domain.train[index].rejected) for index in range(len(domain.train)))

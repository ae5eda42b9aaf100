"""What the plan says, and what a run makes of it."""

import json
import os
import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

from composer_ext import machine, recipes
from composer_ext.config.load import load
from composer_ext.objectives.causal_lm import CausalLM
from composer_ext.planning.search import planner_for
from tests.support.models import save_model
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, said_by, summary, tiny, weights

FOUR = ["device_train_microbatch_size=1", "scheduler=null"]  # Microbatches a step.
DISK, RECOMPUTE = "memory.offload=disk", "memory.activation_checkpointing=true"
SHARD = "fsdp_config.sharding_strategy=FULL_SHARD"


def with_free_bytes(free, command):
    with patch.object(shutil, "disk_usage", return_value=shutil.disk_usage(".")._replace(free=free)):
        return said_by(command)


def with_free_bytes_by_rank(free, command):
    return with_free_bytes(free[int(os.environ.get("RANK", 0))], command)


@pytest.mark.parametrize("free", [[1000], [1 << 40, 1000]])
def test_a_small_scratch_disk_on_any_rank_is_blamed_and_memory_is_not(free, source, examples, tmp_path):
    command = tiny("finetune", source, examples, tmp_path, DISK, "memory.budget=8GiB")
    (code, output), *_ = on_ranks(len(free), with_free_bytes_by_rank, free, command)
    assert code == 2 and "of disk, and has" in output and "set memory.offload_folder" in output
    assert "largest item" not in output


@pytest.mark.slow
@pytest.mark.parametrize("spare", [-100_000, 0])
def test_a_disk_too_small_for_the_whole_run_is_named_before_the_cut(spare, source, corpus, tmp_path):
    command = tiny("prune", source, corpus, tmp_path, "distill.precompute=true")
    needed = plan(*command[1:])["as_written"]["disk"]["peak"]
    [(_, output)] = on_ranks(1, with_free_bytes, needed + spare, command)
    before_the_cut, _ = output.split("Ranking")
    assert ("save_folder: this run may need" in before_the_cut and "for teacher" in before_the_cut) == (spare < 0)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Only the config of a model of 2.8B parameters: nothing that uses it may load weights."""
    folder = save_model(tmp_path_factory.mktemp("large"))
    (folder / "model.safetensors").unlink()
    sizes = {"num_hidden_layers": 32, "hidden_size": 2560, "intermediate_size": 10240, "num_attention_heads": 32}
    (folder / "config.json").write_text(json.dumps({"model_type": "phi", "vocab_size": 51200, **sizes}))
    return f"model.pretrained_model_name_or_path={folder}"


def plan(*arguments):
    [(code, output)] = on_ranks(1, said_by, ["plan", *arguments, "--json"])
    assert code == 0, output
    return json.loads(output)


@pytest.mark.parametrize("recipe", ["finetune", "spin"])
def test_the_plan_fits_phi_2_on_a_24_gib_card(recipe, large):
    limits = ["max_seq_len=1024", "--device-memory=24GB", "--host-memory=32GiB"]
    found = plan(recipe, large, *limits)
    assert found["as_written"]["device"]["items"]["weights"] == 4 * 2_779_683_840 and not found["as_written"]["fits"]
    assert found["choice"]["device"]["peak"] <= 24 * 2**30
    assert "model.master_weights_dtype=bf16" in found["choice"]["overrides"] and "differs a little" in found["advice"]
    exact = plan(recipe, large, "model.master_weights_dtype=fp32", *limits)["choice"]
    assert "memory.offload=cpu" in exact["overrides"] and not any("dtype" in each for each in exact["overrides"])
    assert exact["seconds_a_step"] > 1.5 * found["choice"]["seconds_a_step"]
    again = plan(recipe, large, *found["choice"]["overrides"], *limits)["as_written"]
    assert again["fits"] and again["device"] == found["choice"]["device"]


def test_the_plan_shards_and_says_why_nothing_fits(large):
    found = plan("finetune", large, SHARD, "--world-size=8", "--device-memory=1GiB")
    assert found["as_written"]["device"]["items"]["weights"] == 4 * 2_779_683_840 // 8
    assert found["choice"] is None and "No settings fit" in found["advice"] and "largest item" in found["advice"]


@pytest.mark.parametrize(("recipe", "has_dropout"), [("finetune", True), ("spin", False)])
def test_the_plan_counts_dropout_only_where_it_is_applied(recipe, has_dropout, tmp_path):
    planned = []
    for rate in (0.0, 0.1):
        model = f"model.pretrained_model_name_or_path={save_model(tmp_path / str(rate), attention_dropout=rate)}"
        on_cpu, on_gpu = (plan(recipe, model, "max_seq_len=64", *card) for card in ([], ["--device-memory=24GiB"]))
        planned.append((on_cpu["as_written"]["host"]["phases"], on_gpu["as_written"]["device"]))
    assert (planned[0][0] != planned[1][0]) == has_dropout
    assert planned[0][1] == planned[1][1]  # A GPU's fused attention keeps no scores for it.


def test_what_a_machine_holds_once_is_not_charged_to_each_rank(large):
    found = plan("finetune", large, SHARD, "--world-size=8", "--device-memory=80GiB", "--host-memory=40GiB")
    assert found["as_written"]["fits"]


def in_a_container(command):
    with patch.object(machine, "available_memory", lambda shared=True: 8 << 30):
        return said_by(command)


@pytest.mark.slow
def test_a_run_that_cannot_fit_is_refused_before_its_weights_load(large, source, examples, tmp_path):
    [(code, output)] = on_ranks(1, in_a_container, tiny("finetune", source, examples, tmp_path, large))
    assert code == 2 and "memory.budget: this run needs" in output and "optimizer " in output
    assert "memory.offload=disk" in output and "memory.budget=auto" in output


@pytest.mark.slow
def test_a_budget_applies_its_choice_and_a_resume_keeps_the_dtype(examples, tmp_path):
    source = save_model(tmp_path / "source", hidden_size=512, intermediate_size=2048, num_hidden_layers=4)
    command = tiny("finetune", source, examples, tmp_path / "run", "max_duration=1ba", "eval_sequences=1")
    peak = plan(*command[1:], "model.master_weights_dtype=bf16", "memory.offload_weights=true", FOUR[0])
    budget = f"memory.budget={peak['as_written']['host']['peak']}"
    on_ranks(1, run_all, [*command, budget], [*command, "max_duration=2ba"])
    memory = summary(tmp_path / "run")["memory"]
    assert "model.master_weights_dtype=bf16" in memory["plan"]["overrides"]
    assert {weight.dtype for weight in weights(tmp_path / "run").values()} == {torch.bfloat16}


def greedy(command):
    with patch.object(CausalLM, "loss", lambda *_: torch.empty(1 << 60, dtype=torch.uint8)):
        return said_by(command)


@pytest.mark.slow
def test_running_out_of_memory_gives_the_table_and_a_next_step(source, examples, tmp_path):
    [(code, output)] = on_ranks(1, greedy, tiny("finetune", source, examples, tmp_path))
    assert code == 1 and "Out of memory" in output and "while training" in output
    assert "Try: memory." in output or "Try a lower max_seq_len" in output


@pytest.mark.slow
@pytest.mark.parametrize("settings", [[], [DISK, RECOMPUTE, FOUR[0]]], ids=["fast", "lean"])
def test_the_planned_peak_is_near_the_measured_one(settings, corpus, tmp_path):
    """The model's 100M parameters take more than the libraries, so a plan that missed a copy of them would fail."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "max_position_embeddings": 128}
    source = save_model(tmp_path / "source", **sizes)
    short = ["max_seq_len=128", "max_duration=2ba", "global_train_batch_size=2", "eval_sequences=1", "fsdp_config=null"]
    command = tiny("continue_pretrain", source, corpus, tmp_path / "run", *short, *settings)
    # In a new process: a forked rank does not have the libraries' pages resident.
    subprocess.run(
        [sys.executable, "-m", "composer_ext", *command], check=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    )
    memory = summary(tmp_path / "run")["memory"]
    assert memory["plan"]["host"]["peak"] == pytest.approx(memory["measured"]["host"], rel=0.12)


@pytest.mark.parametrize("device", [None, 1 << 34])
def test_only_a_cpu_run_keeps_freed_memory_and_only_what_its_steps_take_anyway(device, source, corpus, tmp_path):
    settings = tiny("continue_pretrain", source, corpus, tmp_path)[2:]
    plan = planner_for(recipes.check(load("continue_pretrain", settings), 1), device, 1 << 40).as_written()
    assert (plan.spare > 0) == (device is None)
    for phase in set(plan.estimate.phases) - {"training", "saving"}:
        assert plan.estimate.peak("host", phase) + plan.spare <= plan.estimate.peak("host")

"""Memory options change what a run needs, and not the model that it trains."""

import os
import threading
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from composer_ext import machine
from composer_ext.checkpoint.saver import SafeCheckpointSaver
from composer_ext.memory import offload, store
from composer_ext.parallel.runtime import Runtime
from composer_ext.training.callbacks.progress import Progress
from tests.support.models import largest_difference
from tests.support.ranks import Ranks, on_ranks
from tests.support.recipes import assert_trained, loaded_batches, run_all, said_by, summary, tiny, weights
from tests.support.shared import made_once

FOUR = ["device_train_microbatch_size=1", "scheduler=null"]  # Microbatches a step. Every recipe clips.
DISK, CPU, RECOMPUTE = "memory.offload=disk", "memory.offload=cpu", "memory.activation_checkpointing=true"
SHARD = "fsdp_config.sharding_strategy=FULL_SHARD"
OPTIONS = {
    1: [[RECOMPUTE], [CPU], [DISK], [DISK, RECOMPUTE, "fsdp_config.state_dict_type=local"], [DISK, SHARD]],
    2: [[DISK, "memory.background_save=true"], [CPU, SHARD], [DISK, RECOMPUTE, SHARD, "fsdp_config.cpu_offload=true"]],
}


def in_small_pieces(*commands):
    """A tiny model then takes many buckets and runs, and waits for its transfers, as a large one does."""
    with patch.object(offload, "BUCKET", 5000), patch.multiple(store, RUN=1 << 12, IN_FLIGHT=1 << 13):
        run_all(*commands)


def through_a_resume(*command):
    return [*tiny(*command), "max_duration=3ba"], tiny(*command)


@pytest.fixture(scope="module")
def plain(source, examples, tmp_path_factory):
    def run(folder):
        on_ranks(1, run_all, tiny("finetune", source, examples, folder, *FOUR))
        assert_trained(folder, start=source)

    return weights(made_once(tmp_path_factory, "plain_finetune", run))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "gpu"),
    [(1, False), (2, False), pytest.param(1, True, marks=pytest.mark.gpu)],
)
def test_every_option_gives_the_plain_weights_through_a_resume(
    ranks, gpu, plain, source, examples, tmp_path, record_property
):
    runs = {tmp_path / str(number): option for number, option in enumerate(OPTIONS[ranks])}
    commands = [through_a_resume("finetune", source, examples, folder, *FOUR, *runs[folder]) for folder in runs]
    on_ranks(ranks, in_small_pieces, *(command for both in commands for command in both), gpu=gpu)
    for folder, option in runs.items():
        assert largest_difference(weights(folder), plain) < (1e-4 if gpu else 1e-5), option
        assert loaded_batches(folder) == [3]
        record_property(" ".join(option), summary(folder)["memory"]["measured"])


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (
            "prune",
            [
                "optimizer.name=decoupled_adamw",
                "algorithms.gradient_clipping.clipping_type=value",
                "algorithms.gradient_clipping.clipping_threshold=0.01",
            ],
        ),
        ("shear", ["optimizer.disable_grad=norm"]),
        ("continue_pretrain", ["algorithms.gradient_clipping.clipping_type=adaptive", "fsdp_config=null"]),
        ("continue_pretrain", ["model.master_weights_dtype=bf16", "fsdp_config=null"]),
    ],
)
@pytest.mark.slow
def test_other_recipes_optimizers_and_clipping(recipe, settings, gpu, source, corpus, tmp_path):
    lean = [*FOUR, *settings, DISK, RECOMPUTE]
    commands = [tiny(recipe, source, corpus, tmp_path / "plain", *FOUR, *settings)]
    on_ranks(1, in_small_pieces, *commands, tiny(recipe, source, corpus, tmp_path / "lean", *lean), gpu=gpu)
    assert largest_difference(weights(tmp_path / "lean"), weights(tmp_path / "plain")) < 1e-5


def workers_between_steps(command):
    names = []

    def batch_start(self, state, logger):
        self.wait()
        for thread in threading.enumerate():
            if thread.name.startswith(("offload", "checkpoint")):
                thread.join(5)
                names.extend([thread.name] * thread.is_alive())

    with patch.object(SafeCheckpointSaver, "batch_start", batch_start), patch("torch.get_num_threads", return_value=2):
        in_small_pieces(command)
    return names


def test_a_cpu_with_several_threads_keeps_no_worker_that_would_slow_them(plain, source, examples, tmp_path):
    settings = [*FOUR, DISK, "memory.offload_weights=true", "memory.background_save=true", "save_interval=1ba"]
    assert on_ranks(1, workers_between_steps, tiny("finetune", source, examples, tmp_path, *settings)) == [[]]
    assert largest_difference(weights(tmp_path), plain) < 1e-5


def watched(command, marker):
    def batch_end(self, state, logger):
        optimizer = state.optimizers[0]
        assert all(weight.grad is None for weight in state.model.parameters())
        assert len(optimizer.state) == len(optimizer.param_groups[0]["params"])
        marker.write_text(Path("/proc/self/maps").read_text())
        time.sleep(60)

    with patch.object(Progress, "batch_end", batch_end):
        run_all(command)


def test_a_kill_leaves_no_scratch_file(source, examples, tmp_path):
    scratch, marker = tmp_path / "scratch", tmp_path / "marker"
    run = Ranks(
        1,
        watched,
        tiny("finetune", source, examples, tmp_path / "run", DISK, f"memory.offload_folder={scratch}"),
        marker,
    )
    while not (marker.exists() and marker.read_text()):
        assert run.processes[0].is_alive(), run.wait(0)
        time.sleep(0.05)
    run.kill()
    assert marker.read_text().count(str(scratch)) == 2  # The gradients and the momentum.
    assert not list(scratch.iterdir())


def with_a_full_disk(command):
    with patch.object(os, "posix_fallocate", side_effect=OSError(28, "No space left on device")):
        return said_by(command)


def test_a_full_scratch_disk_is_named(source, examples, tmp_path):
    [(code, output)] = on_ranks(1, with_a_full_disk, tiny("finetune", source, examples, tmp_path, DISK))
    assert code == 1 and "memory.offload_folder" in output and "No space left" in output


def growth_over_many_shapes():
    Runtime.start("amp_bf16")
    weight, before = torch.ones(64, 64).bfloat16(), machine.resident_memory()
    for rows in range(100, 1100):
        torch.ones(rows, 64).bfloat16() @ weight
    return machine.resident_memory() - before


def test_changing_shapes_do_not_fill_a_cpus_memory_with_kernels():
    assert on_ranks(1, growth_over_many_shapes)[0] < 200e6

"""Stopping in time, and ranks that are slow, short of memory or hung."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from composer_ext import SafeCheckpointSaver, Shearing, machine
from composer_ext.checkpoint import deadline, snapshot
from composer_ext.checkpoint.folder import Folder
from composer_ext.checkpoint.formats import sharded
from composer_ext.parallel import collectives
from composer_ext.report.history import read_lines
from tests.support.ranks import Ranks, free_port, on_ranks
from tests.support.recipes import run_all, tiny
from tests.support.trainers import FULL_SHARD, At, build, train

ROOT = Path(__file__).parents[2]


def stopped_with_no_copy(folder):
    with patch.object(snapshot.HostCopy, "detach", side_effect=AssertionError):
        train(
            folder, saver={"save_interval": "100ba"}, callbacks=[At(3, lambda _: os.kill(os.getpid(), signal.SIGTERM))]
        )


def test_a_stop_makes_no_copy_in_host_memory(tmp_path):
    assert Ranks(1, stopped_with_no_copy, tmp_path).wait()[0] == [143]
    assert Folder(str(tmp_path)).checkpoints() == ["ep0-ba3-rank0.pt"]


def with_a_time_limit(folder):
    """Batches take 100 s on a clock of the test's own, and the job ends after 450 s."""
    clock = [1000.0]
    os.environ["SLURM_JOB_END_TIME"] = "1450"
    ticks = [At(batch, lambda _: clock.append(clock[-1] + 100)) for batch in range(1, 7)]
    with patch.object(deadline, "time") as fake:
        fake.time = lambda: clock[-1]
        train(folder, saver={"save_interval": "100ba"}, callbacks=ticks)


def test_a_run_saves_after_the_last_batch_that_fits_its_time_limit(tmp_path):
    assert Ranks(1, with_a_time_limit, tmp_path).wait()[0] == [143]
    assert Folder(str(tmp_path)).checkpoints() == ["ep0-ba4-rank0.pt"]


@pytest.mark.parametrize(
    ("seconds_left", "longest_save", "expected"),
    [
        (3600, None, False),
        (3600, 1800, True),
        (100, None, False),
        (100, 40, True),
        (-5, 1800, False),
        (None, 1800, False),
    ],
)
def test_the_reserve_follows_the_time_that_saves_take(seconds_left, longest_save, expected, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", "unlimited" if seconds_left is None else str(time.time() + seconds_left))
    assert deadline.Deadline(checkpoint_bytes=60 * 10**9).is_near(longest_save) == expected


def one_rank_short_of_memory(folder):
    """Return whether the save was committed when training went on."""
    write, seen = sharded.write, []

    def slow_write(*arguments):
        time.sleep(0.3)
        return write(*arguments)

    class Saver(SafeCheckpointSaver):
        def batch_checkpoint(self, state, logger):
            super().batch_checkpoint(state, logger)
            if state.timestamp.batch == 2:
                seen.append(Folder(str(folder)).checkpoints())

    free = 0 if collectives.rank() == 1 else 1 << 40
    with patch.object(machine, "available_memory", return_value=free), patch.object(sharded, "write", slow_write):
        train(None, FULL_SHARD, callbacks=[Saver(folder, "2ba", format="sharded")], patched=False, max_duration="3ba")
    return seen


def test_ranks_agree_on_whether_to_save_in_the_background(tmp_path):
    assert on_ranks(2, one_rank_short_of_memory, tmp_path) == [[["ep0-ba2"]]] * 2


def slow_work_then_a_hung_rank():
    from composer.utils import dist

    dist.initialize_dist("cpu", 2)
    assert collectives.on_first_rank(lambda: time.sleep(3) or "done") == "done"
    if collectives.rank() == 1:
        collectives.together(lambda: os.kill(os.getpid(), signal.SIGSTOP))
    collectives.on_first_rank(lambda: None)


@pytest.mark.slow
def test_dist_timeout_ends_the_wait_for_a_hung_rank_and_not_for_a_busy_one():
    ranks = Ranks(2, slow_work_then_a_hung_rank, initialize=False)
    ranks.processes[0].join(60)
    codes, [error, _] = ranks.wait(0)
    assert codes[0] == 1 and "was silent for the 2 s of dist_timeout" in error
    assert "collectives.on_first_rank(lambda: None)" in error


def timeout_of_a_recipe(command):
    run_all(command)
    return collectives.timeout().total_seconds()


def test_a_recipe_sets_the_timeout(source, corpus, tmp_path):
    command = tiny("continue_pretrain", source, corpus, tmp_path, "dist_timeout=77", "max_duration=1ba")
    assert on_ranks(1, timeout_of_a_recipe, command) == [77]


def test_shearing_leaves_no_hook_when_it_ends_or_is_stopped():
    def stop(state):
        raise KeyboardInterrupt

    for callbacks in ([], [At(1, stop)]):
        shearing = Shearing({"intermediate_size": 8, "hidden_size": 16, "num_hidden_layers": 2})
        trainer = build(algorithms=[shearing], callbacks=callbacks, max_duration="2ba")
        try:
            trainer.fit()
        except KeyboardInterrupt:
            assert callbacks
        for module in trainer.state.model.modules():
            assert not module._forward_hooks and not module._forward_pre_hooks and "forward" not in vars(module)


@pytest.mark.slow
def test_the_slurm_script_signals_the_ranks_and_not_the_launcher(source, corpus, tmp_path):
    """Two stand-ins play Slurm: one node, on which `srun` runs its command."""
    for name, body in {"srun": 'SLURM_NODEID=0 exec "$@"', "scontrol": "echo 127.0.0.1"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {key: value for key, value in os.environ.items() if "RANK" not in key and "WORLD_SIZE" not in key}
    environment.update(SLURM_NNODES="1", SLURM_GPUS_PER_NODE="h100:2", PORT=str(free_port()), CUDA_VISIBLE_DEVICES="")
    environment["PATH"] = f"{tmp_path}:{Path(sys.executable).parent}:{environment['PATH']}"
    run = tmp_path / "run"
    _, *arguments = tiny("prune", source, corpus, run, "max_duration=100000ba", "scheduler=null")
    with subprocess.Popen(
        [ROOT / "scripts" / "slurm.sh", *arguments], cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
    ) as job:
        while not (run / "latest-rank0.pt").exists() and job.poll() is None:
            time.sleep(0.05)
        job.send_signal(signal.SIGUSR1)
        output = job.stderr.read()
    last = read_lines(run / "metrics.jsonl")[-1]["batch"]
    assert job.returncode == 143 and f"Stopped by a signal after saving batch {last}." in output
    assert not list(tmp_path.glob(".launcher*"))

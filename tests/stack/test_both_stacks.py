"""What one stack writes, the other reads: models from stock transformers, our exports, and half-done runs."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from tests.stack.steps import MODELS, RUNS
from tests.support import models
from tests.support.models import largest_difference
from tests.support.recipes import loaded_batches, weights
from tests.support.shared import made_once

ROOT = Path(__file__).parents[2]
PYTHONS = {"pinned": ROOT / ".venv-pinned/bin/python", "current": ROOT / ".venv/bin/python"}

pytestmark = [
    pytest.mark.both_stacks,
    pytest.mark.parametrize(("own", "other"), [("pinned", "current"), ("current", "pinned")]),
]


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    def run_steps(folder):
        models.save_corpus(folder / "corpus")
        models.write_records(folder / "sums.jsonl", models.questions(100))
        for step in ("write_sources", "train_on_the_others", "resume_the_others"):
            processes = {}
            for name, python in PYTHONS.items():
                with (folder / f"{name}.log").open("w") as log:
                    command = [python, "-m", "tests.stack.steps", step, folder]
                    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
                    processes[name] = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
            failed = [name for name, process in processes.items() if process.wait(900)]
            if failed:  # Raising would have each test run the steps again.
                (folder / f"{failed[0]}.log").rename(folder / "failed.log")
                return

    folder = made_once(tmp_path_factory, "stacks", run_steps)
    assert not (folder / "failed.log").exists(), (folder / "failed.log").read_text()[-3000:]
    return folder


def assert_alike(first, second):
    assert first["tokens"] == second["tokens"]
    assert (first["logits"] - second["logits"]).abs().max() < 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_we_load_a_model_as_the_version_that_wrote_it_does(name, own, other, root):
    ours, stock = torch.load(root / f"train_on_the_others-{own}.pt"), torch.load(root / f"write_sources-{other}.pt")
    assert_alike(ours[name], stock[name])


@pytest.mark.parametrize("name", RUNS)
def test_an_export_means_the_same_to_both_versions(name, own, other, root):
    here, there = (torch.load(root / f"resume_the_others-{stack}.pt") for stack in (own, other))
    assert_alike(here[own, name], there[own, name])
    if name != "shear":  # Its result is cut from the checkpoint.
        assert_alike(here[own, name], there["exported", name])


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_on_the_other_stack(name, own, other, root):
    resumed = root / own / "resumed" / name
    assert loaded_batches(resumed) == [2]
    assert largest_difference(weights(resumed), weights(root / other / "runs" / name)) < 1e-5

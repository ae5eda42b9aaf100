"""What a release stored must open in every later one. Never rewrite an archive here: add one for a new version."""

import shutil
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

from composer_ext.training.record import RunRecord
from tests.support.models import largest_difference
from tests.support.ranks import in_folder, on_ranks
from tests.support.recipes import loaded_batches, run_all, said_by, tiny, weights


def unpack(name, folder):
    with tarfile.open(Path(__file__).with_name("stored") / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


@pytest.mark.parametrize("run", ["full", "sharded", "local"])
def test_a_version_1_run_resumes_to_the_weights_that_it_reached(run, tmp_path):
    """Each was made on two ranks, and has its result but only the checkpoint from half-way."""
    unpack("v1", tmp_path)
    expected = weights(tmp_path / run)
    shutil.rmtree(tmp_path / run / "huggingface")
    on_ranks(1, in_folder, tmp_path, run_all, ["train", f"{run}/config.yaml"])
    assert loaded_batches(tmp_path / run) == [2]
    assert largest_difference(weights(tmp_path / run), expected) < 1e-5


@pytest.mark.parametrize(
    ("archive", "run"),
    [
        ("v1-killed", "lora"),
        ("v1-killed", "spin"),
        *(pytest.param("v2-killed", run, marks=pytest.mark.slow) for run in ("lora", "spin", "prune")),
    ],
)
def test_a_killed_run_resumes_to_the_unbroken_runs_weights(archive, run, tmp_path):
    """Each was killed inside a save; `spin` in the second of three rounds."""
    unpack(archive, tmp_path)
    on_ranks(1, in_folder, tmp_path, run_all, ["train", f"{run}/config.yaml"])
    assert loaded_batches(tmp_path / run) == [2]
    assert largest_difference(weights(tmp_path / run), load_file(tmp_path / "expected" / f"{run}.safetensors")) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["prune", "finetune"])
def test_a_bundled_recipe_has_its_released_values_for_a_run_of_that_release(recipe, source, corpus, examples, tmp_path):
    """The run is made here with those values, and marked as the first release's."""
    command = tiny(recipe, source, corpus if recipe == "prune" else examples, tmp_path, "max_duration=2ba")
    command.remove("optimizer.lr=1e-3")
    released = {"prune": ["prune.target.parameters=null", "optimizer.lr=4e-4"], "finetune": ["optimizer.lr=5e-5"]}
    on_ranks(1, run_all, [*command, *released[recipe]])
    check = ["check", *command[1:]]
    assert said_by(check)[0] == 2
    record = RunRecord.parse((tmp_path / "summary.json").read_bytes(), "")
    record.semantics = 1
    (tmp_path / "summary.json").write_text(record.text())
    assert said_by(check)[0] == 0

"""What a release stored must open in every later one. Never rewrite an archive here: add one for a new version.

Each run in it was made on two ranks, and has its result but only the checkpoint from half-way.
"""

import shutil
import tarfile
from pathlib import Path

import pytest

from tests.support.models import largest_difference
from tests.support.ranks import in_folder, on_ranks
from tests.support.recipes import loaded_batches, run_all, weights


@pytest.mark.parametrize("run", ["full", "sharded", "local"])
def test_a_version_1_run_resumes_to_the_weights_that_it_reached(run, tmp_path):
    with tarfile.open(Path(__file__).with_name("stored") / "v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = weights(tmp_path / run)
    shutil.rmtree(tmp_path / run / "huggingface")
    on_ranks(1, in_folder, tmp_path, run_all, ["train", f"{run}/config.yaml"])
    assert loaded_batches(tmp_path / run) == [2]
    assert largest_difference(weights(tmp_path / run), expected) < 1e-5

"""The main job from a built wheel, on two nodes and under torchrun."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.models import largest_difference, write_jsonl
from tests.support.ranks import Ranks, free_port
from tests.support.recipes import said_by, summary, tiny, weights

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def unpacked_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
    assert list(folder.glob("*.dist-info/licenses/LICENSE"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        "composer.cli.launcher -n 1 --world_size 2 --base_rank {0}",
        "torch.distributed.run --nproc_per_node 1 --nnodes 2",
    ],
    ids=["composer", "torchrun"],
)
def test_two_nodes_train_the_same_model(launcher, unpacked_wheel, pruned, source, corpus, tmp_path):
    launcher += f" --node_rank {{0}} --master_addr 127.0.0.1 --master_port {free_port()} -m composer_ext"
    command = tiny("prune", source, corpus, tmp_path)
    options = {"cwd": unpacked_wheel, "env": {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}}
    nodes = [
        subprocess.Popen([sys.executable, "-m", *launcher.format(node).split(), *command], **options) for node in (0, 1)
    ]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert summary(tmp_path)["world_size"] == 2 and (tmp_path / "report.html").exists()
    assert largest_difference(weights(tmp_path), weights(pruned)) < 1e-5


def apart(root, command):
    """Give each rank a working folder of its own, as if on a machine of its own."""
    os.chdir(root / os.environ["RANK"])
    return said_by(command)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["save_folder", "data_local"])
def test_what_the_machines_do_not_share_is_named(key, source, corpus, tmp_path):
    for rank in "01":
        write_jsonl(tmp_path / rank / "own" / "train.jsonl", [f"machine {rank} " * 30] * 40)
    _, results = Ranks(2, apart, tmp_path, tiny("prune", source, corpus, tmp_path / "run", f"{key}=own")).wait()
    assert [(code, f"{key}: " in output and "share" in output) for code, output in results] == [(2, True)] * 2

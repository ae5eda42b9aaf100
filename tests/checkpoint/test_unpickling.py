"""A checkpoint is data. Nothing that opens one runs what it names."""

import collections
import dataclasses
import datetime
import io
import os
import pickle

import numpy as np
import pytest
import torch
from composer import Time

from composer_ext.checkpoint import reader
from composer_ext.checkpoint.formats import sharded, unpickling
from composer_ext.checkpoint.snapshot import Snapshot
from composer_ext.errors import CheckpointError
from tests.support.recipes import run_all, said_by, tiny


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@dataclasses.dataclass
class UsersOwn:
    count: int


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


@pytest.fixture(scope="module")
def checkpoint(source, corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    run_all(tiny("continue_pretrain", source, corpus, run, "fsdp_config=null", "max_duration=2ba"))
    return reader.locate(str(run))


@pytest.mark.parametrize("where", ["full", "item", "index"])
def test_no_command_runs_the_code_in_a_checkpoint(where, source, corpus, tmp_path):
    code, path = MakesAFolder(tmp_path / "ran"), tmp_path / "ep0-ba1"
    tree = {"state": {"model": {}, "callbacks": code}}
    if where == "full":
        torch.save(tree, path := tmp_path / "ep0-ba1-rank0.pt")
    else:
        sharded.write(Snapshot(tree, []), path)
    if where == "index":
        (path / sharded.INDEX).write_bytes(pickle.dumps(code))
    said_by(["verify", str(path)])
    resume = tiny("continue_pretrain", source, corpus, tmp_path / "run", "fsdp_config=null", f"load_path={path}")
    for command in (["export", str(path), str(tmp_path / "out")], resume):
        status, output = said_by(command)
        assert status == 2 and "mkdir, which could run code" in output
    assert not code.path.exists()


def test_nor_does_a_file_in_the_format_before_zip(tmp_path):
    with pytest.raises(CheckpointError, match="could run code"):
        unpickling.torch_load(saved(MakesAFolder(tmp_path / "ran"), _use_new_zipfile_serialization=False))


def test_what_a_checkpoint_says_of_its_model_and_algorithms_is_not_run(checkpoint, source, corpus, tmp_path):
    tree = torch.load(checkpoint, weights_only=False)
    tree["state"]["integrations"]["huggingface"]["model"]["config"]["class"] = "transformers.pipeline"
    tree["state"]["algorithms"].append(("Alibi", {"repr": f"Alibi(__import__('os').mkdir('{tmp_path / 'ran'}'))"}))
    torch.save(tree, path := tmp_path / "ep0-ba2-rank0.pt")
    resume = tiny("continue_pretrain", source, corpus, tmp_path / "run", "fsdp_config=null", f"load_path={path}")
    run_all(["export", str(path), str(tmp_path / "out")], resume)
    assert (tmp_path / "out" / "model.safetensors").exists() and not (tmp_path / "ran").exists()


def test_the_usual_kinds_of_state_load():
    plain = [{1}, frozenset("a"), b"", b"\xff", 1 << 70, 1j, collections.deque([1], 3), collections.Counter("aab")]
    plain += [collections.defaultdict(kind, a=kind()) for kind in (int, float, list, dict, set, str)]
    plain += [datetime.timedelta(1), Time.from_timestring("3ba"), np.float32(2), torch.bfloat16, torch.Size([2])]
    assert unpickling.torch_load(saved(plain)) == plain
    arrays = [np.arange(3), torch.nn.Parameter(torch.ones(2)), torch.ones(2, dtype=torch.uint16)]
    assert [array.tolist() for array in unpickling.torch_load(saved(arrays))] == [array.tolist() for array in arrays]


def test_a_class_of_the_users_own_loads_once_they_vouch_for_it():
    with pytest.raises(CheckpointError, match=r"UsersOwn.*add_safe_globals"):
        unpickling.torch_load(saved(UsersOwn(3)))
    with torch.serialization.safe_globals([UsersOwn]):
        assert unpickling.torch_load(saved(UsersOwn(3))) == UsersOwn(3)


@pytest.mark.foundry
def test_the_objects_that_llm_foundrys_optimizers_and_callbacks_save_load():
    from llmfoundry.callbacks.curriculum_learning_callback import CurriculumLearningState
    from llmfoundry.callbacks.dataset_swap_callback import DatasetSwapStateDict
    from llmfoundry.optim.outlier_detection import OutlierDetector

    (detector := OutlierDetector()).insert_observation(2.0)
    schedule = [{"duration": Time.from_timestring("3ba")}]
    for state in (detector, CurriculumLearningState(schedule, 1), DatasetSwapStateDict(1, [{}])):
        assert vars(unpickling.torch_load(saved(state))) == vars(state)

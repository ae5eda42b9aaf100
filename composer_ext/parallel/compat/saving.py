"""`torch.save` without its leak, and `torch.load` without TorchScript."""

import pickle
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, BinaryIO
from unittest.mock import patch

import torch


def torch_save(value: Any, file: BinaryIO) -> None:
    """torch 2.7 ties the tensors to a subclass of `Pickler` that it makes for each call.

    A class lives until the garbage collector finds it, and so would dozens of copies of weights, or a whole model.
    """

    class Pickler(pickle.Pickler):
        pass

    torch.save(value, file, pickle_module=SimpleNamespace(__name__="pickle", Pickler=Pickler))
    for subclass in Pickler.__subclasses__():
        del subclass.persistent_id


def without_torchscript() -> AbstractContextManager[Any]:
    """Whatever unpickler it is given, `torch.load` runs an archive as TorchScript if it has a `constants.pkl`."""
    return patch.object(torch.serialization, "_is_torchscript_zip", lambda archive: False)

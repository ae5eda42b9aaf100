"""Unpickle a checkpoint's data, and run none of its code.

`torch.load(weights_only=True)` reads neither a deque nor a defaultdict, nor the sharded format's index.
"""

import io
import pickle
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch

from composer_ext.errors import CheckpointError
from composer_ext.parallel import compat

# By module, the names that only build data.
_ALLOWED = {
    "builtins|__builtin__": "bool|bytearray|bytes|complex|dict|float|frozenset|int|list|long|set|str|tuple|unicode",
    "_codecs": "encode",
    "collections": "Counter|OrderedDict|defaultdict|deque",
    "datetime": "date|datetime|timedelta|timezone",
    "pathlib": "PosixPath",
    "numpy": "dtype|ndarray",
    r"numpy\._?core\.multiarray": "_reconstruct|scalar",
    "torch": r"Tensor|Size|device|bool|b?float\d+\w*|u?int\d+|complex\d+",
    "torch.storage": "UntypedStorage",
    "torch.serialization": "_get_layout",
    "torch.torch_version": "TorchVersion",
    "torch._utils": "_rebuild_tensor_v[23]|_rebuild_parameter(_with_state)?",
    "torch._tensor": "_rebuild_from_type_v2",  # For a tensor with attributes, as FSDP leaves them.
    "torch.nn.parameter": "Parameter",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": r"\w*Metadata|MetadataIndex|StorageMeta|TensorProperties|_MEM_\w+",
    "composer.core.time": "Time|TimeUnit|Timestamp",
    "llmfoundry.optim.outlier_detection": "OutlierDetector",
    "llmfoundry.callbacks.curriculum_learning_callback": "CurriculumLearningState",
    "llmfoundry.callbacks.dataset_swap_callback": "DatasetSwapStateDict",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        listed = any(re.fullmatch(modules, module) and re.fullmatch(names, name) for modules, names in _ALLOWED.items())
        if not listed and (module, name) not in _users_own():
            raise CheckpointError(
                f"it names {module}.{name}, which could run code. If that is a class of your own, "
                "pass it to torch.serialization.add_safe_globals first."
            )
        return super().find_class(module, name)


def _users_own() -> set[tuple[str, str]]:
    return {(kind.__module__, kind.__qualname__) for kind in torch.serialization.get_safe_globals() if callable(kind)}


def load(file: BinaryIO, **options: Any) -> Any:
    return _Unpickler(file, **options).load()


def torch_load(file: Path | io.BytesIO) -> Any:
    """The tensors in a file are mapped from it."""
    module = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=load)
    with compat.without_torchscript():
        return torch.load(file, "cpu", pickle_module=module, weights_only=False, mmap=isinstance(file, Path))

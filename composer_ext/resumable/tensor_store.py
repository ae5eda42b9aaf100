"""Tensors that took long to compute, in a hidden folder of a run, until the run has no more use for them."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from composer_ext import files
from composer_ext.storage import checksums
from composer_ext.tensors.streaming import LazyTensor, write_safetensors

VERSION = 1
_FILE = "tensors.safetensors"


class TensorStore:
    """Each entry is written whole, with a checksum. One of another version, or `made_from` other inputs, is unseen."""

    def __init__(self, root: Path, made_from: Any) -> None:
        self.root = root
        self.folder = root / f"v{VERSION}-{files.fingerprint(made_from)}"

    def stale(self) -> list[Path]:
        return [other for other in self.root.glob("v*-*") if other != self.folder]

    def remove_stale(self) -> None:
        for other in self.stale():
            files.remove(other)

    def keep_only(self, entries: Collection[str]) -> None:
        for path in self.folder.glob("*"):
            if path.name not in entries:
                files.remove(path)

    def __contains__(self, entry: str) -> bool:
        """This reads all of it."""
        return checksums.problem(self.folder / entry) is None

    def __getitem__(self, entry: str) -> Mapping[str, Tensor]:
        return load_file(self.folder / entry / _FILE)

    def __setitem__(self, entry: str, tensors: Mapping[str, Tensor]) -> None:
        with files.atomic(self.folder / entry) as scratch:
            scratch.mkdir()
            write_safetensors(scratch / _FILE, {name: LazyTensor.of(tensor) for name, tensor in tensors.items()})
            checksums.write(scratch)

    def tensor(self, entry: str, name: str) -> Tensor:
        with safe_open(self.folder / entry / _FILE, "pt") as tensors:
            return tensors.get_tensor(name)

    def listing(self) -> dict[str, list[str]]:
        """Return the names of each entry's tensors, unchecked."""
        found = {}
        for file in sorted(self.folder.glob(f"[!.]*/{_FILE}")):
            with suppress(OSError, SafetensorError), safe_open(file, "pt") as tensors:
                found[file.parent.name] = list(tensors.keys())
        return found

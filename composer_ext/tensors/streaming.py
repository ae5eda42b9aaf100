"""Write safetensors files and model folders one tensor at a time. The library needs all tensors in memory at once."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from safetensors.torch import save

from composer_ext.tensors import pages

_SHARD_BYTES = 5 * 10**9
_CHUNK = 1 << 22  # Elements converted at a time.


class LazyTensor(NamedTuple):
    """A tensor that is produced when its turn comes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    produce: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> "LazyTensor":
        return cls(tuple(tensor.shape), dtype or tensor.dtype, lambda: tensor)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_safetensors(path: Path, tensors: Mapping[str, LazyTensor]) -> None:
    # The widest types go first, which keeps every tensor aligned for those who map the file.
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    codes = {dtype: _code(dtype) for dtype in {tensor.dtype for tensor in tensors.values()}}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        end = offset + tensor.nbytes
        header[name] = {"dtype": codes[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [offset, end]}
        offset = end
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)  # Pad to a multiple of 8, so that the data starts aligned.
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in names:
            if tensors[name].nbytes:
                _write_values(file, tensors[name])


def _write_values(file: BinaryIO, tensor: LazyTensor) -> None:
    for chunk in pages.in_parts(tensor.produce().detach().reshape(-1), _CHUNK):
        file.write(chunk.to("cpu", tensor.dtype).view(torch.uint8).numpy().data)


def _code(dtype: torch.dtype) -> str:
    """Ask the library what it calls `dtype`."""
    sample = save({"sample": torch.zeros(1, dtype=dtype)})
    header_size = int.from_bytes(sample[:8], "little")
    header = json.loads(sample[8 : 8 + header_size])
    return str(header["sample"]["dtype"])


def write_weights(folder: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """Write a model's weights under the file names that transformers looks for."""
    groups: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if size and size + tensor.nbytes > _SHARD_BYTES:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    if len(groups) == 1:
        write_safetensors(folder / "model.safetensors", tensors)
        return
    weight_map: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors"
        write_safetensors(folder / file, group)
        weight_map.update(dict.fromkeys(group, file))
    total_size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

"""Write a model as a GGUF file, and read its weights back, one tensor at a time."""

import functools
import math
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from composer_ext.errors import ComposerExtError, DivergedError
from composer_ext.export.gguf import layout, settings
from composer_ext.export.gguf.tokenizer import add_tokenizer
from composer_ext.export.model import Quantized
from composer_ext.models import formats, llama_cpp, roles
from composer_ext.models.decoder import DecoderModules
from composer_ext.progress import reporting
from composer_ext.tensors import grids, pages
from composer_ext.tensors.finite import is_finite
from composer_ext.tensors.grids import Rounded

_TYPES = {grids.Q4_0: Type.Q4_0, grids.Q8_0: Type.Q8_0}
_FILE_TYPES = {"q4_0": gguf.LlamaFileType.MOSTLY_Q4_0, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
_ROWS = 4096  # Of a table, that are read back at a time.


def write(
    path: Path, rounded: Quantized, tokenizer: Any, stops: Sequence[int], format: str, about: Mapping[str, str]
) -> None:
    """`about` has keys of the `general` section. A matrix with no grid is held in 16 bits."""
    decoder = DecoderModules(rounded.model)
    writer = gguf.GGUFWriter(path, llama_cpp.architecture_of(decoder.architecture))
    for key, value in about.items():
        writer.add_string(f"general.{key}", value)
    writer.add_file_type(_FILE_TYPES.get(format, gguf.LlamaFileType.MOSTLY_F16))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    settings.add_settings(writer, decoder)
    add_tokenizer(writer, tokenizer, len(decoder.embedding.weight), stops)

    rope, entries, role_of = settings.rope_tensors(decoder), layout.entries(decoder), roles.of(decoder.model)
    types = {}
    for name, factors in rope.items():
        writer.add_tensor_info(name, factors.shape, np.dtype(np.float32), factors.nbytes)
    for name, entry in entries.items():
        own = entry.parts[0].name
        types[name] = _TYPES[rounded.grids[own]] if own in rounded.grids else Type.F16 if own in role_of else Type.F32
        block, size = gguf.GGML_QUANT_SIZES[types[name]]
        writer.add_tensor_info(
            name, entry.shape, np.dtype(np.float32), math.prod(entry.shape) // block * size, types[name]
        )

    weights, rounded_weight = decoder.model.state_dict(), functools.lru_cache(1)(rounded.__getitem__)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for factors in rope.values():
            writer.write_tensor_data(factors.numpy())
        for name, entry in reporting("writing", entries.items()):
            if types[name] in _TYPES.values():
                floats = entry.gather(lambda own: rounded_weight(own).scales)
                data = _blocks(Rounded(entry.gather(lambda own: rounded_weight(own).codes), floats), types[name])
            else:
                values = entry.gather(lambda own: weights[own].cpu())
                data = floats = values.half() if types[name] == Type.F16 else entry.stored(values.float())
            if not is_finite(floats):
                raise DivergedError(f"{entry.parts[0].name}: this weight is not finite, or too large for {format}.")
            writer.write_tensor_data(data.numpy())
            pages.release(*(weights[part.name] for part in entry.parts))
    finally:
        writer.close()


def _blocks(rounded: Rounded, kind: Type) -> Tensor:
    """Each block is its scale and then its codes. In 4 bits, a byte holds a code and the one 16 places on."""
    codes = rounded.codes.reshape(-1, 32)
    if kind == Type.Q4_0:
        codes = (codes[:, :16] + 8) | ((codes[:, 16:] + 8) << 4)
    return torch.cat([rounded.scales.reshape(-1, 1).view(torch.int8), codes], dim=1)


def requantize(source: Path, target: Path, format: str, model: Any, mean_squares: Mapping[str, Tensor]) -> None:
    """Have llama.cpp quantise a file of 16 bits, in its folder. It records the paths that it is given."""
    writer = gguf.GGUFWriter(importance := source.with_name("importance.gguf"), "")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["calibration"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, entry in layout.entries(DecoderModules(model)).items():
        if entry.parts[0].name in mean_squares:
            squares = entry.gather(lambda own: mean_squares[own].expand(model.get_parameter(own).shape))[..., 0, :]
            squares = squares.reshape(-1, entry.shape[-1]).clone()
            writer.add_tensor(f"{name}.in_sum2", squares.numpy())
            writer.add_tensor(f"{name}.counts", np.ones((len(squares), 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    command = [formats.QUANTIZER, "--imatrix", importance.name, source.name, str(target.absolute()), format.upper()]
    done = subprocess.run(command, cwd=source.parent, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ComposerExtError(f"{formats.QUANTIZER} failed: {' '.join(done.stderr.splitlines()[-3:])}")
    importance.unlink()


@torch.no_grad()
def read_into(model: Any, path: Path) -> None:
    """Give a model of the same shape the values that the file holds."""
    entries, weights = layout.entries(DecoderModules(model)), model.state_dict()
    with path.open("rb") as file:
        for tensor in (tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name in entries):
            entry = entries[tensor.name]
            values = torch.empty(entry.shape, dtype=weights[entry.parts[0].name].dtype)
            row_bytes = tensor.n_bytes * entry.shape[-1] // tensor.n_elements
            file.seek(tensor.data_offset)
            for rows in values.view(-1, entry.shape[-1]).split(_ROWS):
                data = np.fromfile(file, np.uint8, len(rows) * row_bytes).reshape(len(rows), -1)
                rows.copy_(entry.restored(torch.from_numpy(gguf.dequantize(data, tensor.tensor_type))))
            entry.scatter(values, weights.__getitem__)
            pages.release(*(weights[part.name] for part in entry.parts))

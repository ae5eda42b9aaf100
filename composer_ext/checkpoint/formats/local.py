"""Our own format: each rank's pieces as safetensors, and all else in `index.json`. Nothing in it is a pickle."""

import base64
import collections
import datetime
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from composer import Time
from safetensors import safe_open
from torch import Tensor

from composer_ext.checkpoint.snapshot import CHANNEL, Piece, Snapshot
from composer_ext.checkpoint.tree import Slot, Stored
from composer_ext.errors import SaveError
from composer_ext.parallel import collectives
from composer_ext.tensors.streaming import LazyTensor, write_safetensors

INDEX = "index.json"
VERSION = 1


class _Codec(NamedTuple):
    """Converts a type that JSON lacks to plain values, and back."""

    value_type: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


class _PieceLocation(NamedTuple):
    """The file that has elements `start:stop` of a flattened tensor. The index stores it as a list."""

    file: str
    start: int
    stop: int


def _decode_array(plain: list[Any]) -> np.ndarray:
    values, dtype, shape = plain
    return np.array(values, dtype).reshape(shape)


def _decode_numpy_scalar(plain: list[Any]) -> Any:
    value, dtype = plain
    return np.array(value, dtype)[()]  # An empty index turns a 0-d array into a scalar.


# Such a value is written as {"$": kind, "value": plain}. The first kind whose type matches is used.
_CODECS = {
    "counter": _Codec(collections.Counter, encode=dict, decode=collections.Counter),
    "dict": _Codec(dict, encode=lambda value: [list(item) for item in value.items()], decode=dict),
    "tuple": _Codec(tuple, encode=list, decode=tuple),
    "set": _Codec(set, encode=list, decode=set),
    "deque": _Codec(
        collections.deque,
        encode=lambda value: [list(value), value.maxlen],
        decode=lambda plain: collections.deque(*plain),
    ),
    "bytes": _Codec(bytes, encode=lambda value: base64.b64encode(value).decode(), decode=base64.b64decode),
    "array": _Codec(
        np.ndarray,
        encode=lambda value: [value.ravel().tolist(), value.dtype.str, list(value.shape)],
        decode=_decode_array,
    ),
    "number": _Codec(np.generic, encode=lambda value: [value.item(), value.dtype.str], decode=_decode_numpy_scalar),
    "timedelta": _Codec(
        datetime.timedelta,
        encode=lambda value: [value.days, value.seconds, value.microseconds],
        decode=lambda plain: datetime.timedelta(*plain),
    ),
    "time": _Codec(Time, encode=str, decode=Time.from_timestring),
    "dtype": _Codec(
        torch.dtype,
        encode=lambda value: str(value).removeprefix("torch."),
        decode=lambda plain: getattr(torch, plain),
    ),
}


def write(snapshot: Snapshot, path: Path) -> list[Path]:
    pieces = list(snapshot.pieces)
    is_first_rank = collectives.rank() == 0
    file = path / f"rank{collectives.rank()}.safetensors"
    index: dict[str, Any] = {"version": VERSION, "tensors": {}}

    def register(value: Tensor | Slot) -> str:
        """Add a tensor to the index, and return its key there."""
        if isinstance(value, Tensor):
            slot = Slot(f"other/{len(pieces)}", tuple(value.shape), value.dtype)
            pieces.append(Piece(slot, 0, value.reshape(-1)))
        else:
            slot = value
        index["tensors"][slot.key] = {"shape": slot.shape, "dtype": _CODECS["dtype"].encode(slot.dtype), "pieces": []}
        return slot.key

    def write_pieces() -> list[tuple[str, _PieceLocation]]:
        if is_first_rank:
            index["tree"] = _encode(snapshot.tree, register, "")
        path.mkdir(exist_ok=True)
        write_safetensors(file, {piece.slot.key: LazyTensor.of(piece.data) for piece in pieces})
        return [(slot.key, _PieceLocation(file.name, start, start + len(data))) for slot, start, data in pieces]

    locations_by_rank = collectives.together(write_pieces, CHANNEL)

    def write_index() -> None:
        for locations in locations_by_rank:
            for key, location in locations:
                index["tensors"][key]["pieces"].append(location)
        (path / INDEX).write_text(json.dumps(index))

    collectives.on_first_rank(write_index, CHANNEL)
    return [file, path / INDEX] if is_first_rank else [file]


def _encode(value: Any, register: Callable[[Tensor | Slot], str], where: str) -> Any:
    if isinstance(value, Tensor | Slot):
        return {"$": "tensor", "value": register(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_encode(item, register, f"{where}/{number}") for number, item in enumerate(value)]
    if type(value) in (dict, collections.OrderedDict) and all(isinstance(key, str) and key != "$" for key in value):
        return {key: _encode(item, register, f"{where}/{key}") for key, item in value.items()}
    for kind, codec in _CODECS.items():
        if isinstance(value, codec.value_type):
            return {"$": kind, "value": _encode(codec.encode(value), register, where)}
    raise SaveError(f"{where[1:]} is a {type(value).__qualname__}, which cannot be stored without pickle")


def read(path: Path, fetch: Callable[[str], Path] | None = None) -> dict[str, Any]:
    index = json.loads((path / INDEX).read_text())
    tensors = {key: _stored(fetch or path.joinpath, key, entry) for key, entry in index["tensors"].items()}

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "$" not in value:
            return {key: decode(item) for key, item in value.items()}
        kind, plain = value["$"], value["value"]
        if kind == "tensor":
            return tensors[plain]
        return _CODECS[kind].decode(decode(plain))

    return decode(index["tree"])


def _stored(fetch: Callable[[str], Path], key: str, entry: dict[str, Any]) -> Stored:
    def read_range(start: int, stop: int) -> Tensor:
        parts = []
        pieces = [_PieceLocation(*piece) for piece in entry["pieces"]]
        for piece in sorted(pieces, key=lambda piece: piece.start):
            overlap_start, overlap_stop = max(start, piece.start), min(stop, piece.stop)
            if overlap_start < overlap_stop:
                # The file is mapped anew for each read, so that what was read does not stay resident.
                with safe_open(fetch(piece.file), "pt") as tensors:
                    parts.append(tensors.get_tensor(key)[overlap_start - piece.start : overlap_stop - piece.start])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    return Stored(tuple(entry["shape"]), _CODECS["dtype"].decode(entry["dtype"]), read_range)

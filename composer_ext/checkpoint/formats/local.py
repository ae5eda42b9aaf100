"""Our own format: each rank's pieces as safetensors, and all else in `index.json`. Nothing in it is a pickle."""

import base64
import collections
import datetime
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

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

# A value that JSON lacks is written as {"$": kind, "value": plain}. Each kind: its type, to plain, and from plain.
_KINDS: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "counter": (collections.Counter, dict, collections.Counter),
    "dict": (dict, lambda value: [list(item) for item in value.items()], dict),
    "tuple": (tuple, list, tuple),
    "set": (set, list, set),
    "deque": (collections.deque, lambda value: [list(value), value.maxlen], lambda plain: collections.deque(*plain)),
    "bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "array": (
        np.ndarray,
        lambda value: [value.ravel().tolist(), value.dtype.str, list(value.shape)],
        lambda plain: np.array(plain[0], plain[1]).reshape(plain[2]),
    ),
    "number": (np.generic, lambda value: [value.item(), value.dtype.str], lambda plain: np.array(*plain)[()]),
    "timedelta": (
        datetime.timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda plain: datetime.timedelta(*plain),
    ),
    "time": (Time, str, Time.from_timestring),
    "dtype": (torch.dtype, lambda value: str(value).removeprefix("torch."), lambda plain: getattr(torch, plain)),
}


def write(snapshot: Snapshot, path: Path) -> list[Path]:
    pieces = list(snapshot.pieces)
    first = collectives.rank() == 0
    file = path / f"rank{collectives.rank()}.safetensors"
    index: dict[str, Any] = {"version": VERSION, "tensors": {}}

    def register(value: Tensor | Slot) -> str:
        if isinstance(value, Tensor):
            pieces.append(Piece(Slot(f"other/{len(pieces)}", tuple(value.shape), value.dtype), 0, value.reshape(-1)))
            value = pieces[-1].slot
        index["tensors"][value.key] = {"shape": value.shape, "dtype": _KINDS["dtype"][1](value.dtype), "pieces": []}
        return value.key

    def write_pieces() -> list[tuple[str, list[Any]]]:
        if first:
            index["tree"] = _encode(snapshot.tree, register, "")
        path.mkdir(exist_ok=True)
        write_safetensors(file, {piece.slot.key: LazyTensor.of(piece.data) for piece in pieces})
        return [(slot.key, [file.name, start, start + len(data)]) for slot, start, data in pieces]

    places = collectives.together(write_pieces, CHANNEL)

    def write_index() -> None:
        for theirs in places:
            for key, place in theirs:
                index["tensors"][key]["pieces"].append(place)
        (path / INDEX).write_text(json.dumps(index))

    collectives.on_first_rank(write_index, CHANNEL)
    return [file, path / INDEX] if first else [file]


def _encode(value: Any, register: Callable[[Tensor | Slot], str], where: str) -> Any:
    if isinstance(value, Tensor | Slot):
        return {"$": "tensor", "value": register(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_encode(item, register, f"{where}/{number}") for number, item in enumerate(value)]
    if type(value) in (dict, collections.OrderedDict) and all(isinstance(key, str) and key != "$" for key in value):
        return {key: _encode(item, register, f"{where}/{key}") for key, item in value.items()}
    for kind, (type_, to_plain, _) in _KINDS.items():
        if isinstance(value, type_):
            return {"$": kind, "value": _encode(to_plain(value), register, where)}
    raise SaveError(f"{where[1:]} is a {type(value).__qualname__}, which cannot be stored without pickle")


def read(path: Path) -> dict[str, Any]:
    index = json.loads((path / INDEX).read_text())
    tensors = {key: _stored(path, key, entry) for key, entry in index["tensors"].items()}

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "$" not in value:
            return {key: decode(item) for key, item in value.items()}
        return tensors[value["value"]] if value["$"] == "tensor" else _KINDS[value["$"]][2](decode(value["value"]))

    return decode(index["tree"])


def _stored(path: Path, key: str, entry: dict[str, Any]) -> Stored:
    def read_range(start: int, stop: int) -> Tensor:
        parts = []
        for file, first, last in sorted(entry["pieces"], key=lambda piece: piece[1]):
            if max(start, first) < min(stop, last):
                # The file is mapped anew for each read, so that what was read does not stay resident.
                with safe_open(path / file, "pt") as tensors:
                    parts.append(tensors.get_tensor(key)[max(start, first) - first : min(stop, last) - first])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    return Stored(tuple(entry["shape"]), _KINDS["dtype"][2](entry["dtype"]), read_range)

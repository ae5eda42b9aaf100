"""A torch.distributed.checkpoint folder, as Composer writes it: a file a rank, and `.metadata`."""

import functools
import io
import math
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint._traverse import traverse_state_dict
from torch.distributed.checkpoint.filesystem import _StorageInfo

from composer_ext.checkpoint.snapshot import CHANNEL, Piece, Snapshot
from composer_ext.checkpoint.tree import Slot, Stored
from composer_ext.parallel import collectives
from composer_ext.tensors import pages

INDEX = ".metadata"
# The format drops empty dicts and turns keys into strings, so this extra item holds the small state exactly.
EXACT = "composer_ext_state"
_LARGE = ("model", "optimizers", "integrations")

Box = tuple[tuple[int, ...], tuple[int, ...]]  # Offsets and sizes.
Item = tuple[str, Box | None, _StorageInfo]  # A part of a tensor, or with no box, a pickled object.


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Cover elements `start:stop` of a flattened tensor with rectangles, in order. The format knows only those."""
    if stop - start == math.prod(shape):
        yield (0,) * len(shape), shape
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        if column == 0 and (rows := (stop - start) // width):
            yield (row, *[0] * (len(shape) - 1)), (rows, *shape[1:])
            start += rows * width
        else:
            end = min(width, column + stop - start)
            yield from (((row, *offsets), (1, *sizes)) for offsets, sizes in boxes(shape[1:], column, end))
            start += end - column


def write(snapshot: Snapshot, path: Path) -> list[Path]:
    paths: dict[str, tuple[Any, ...]] = {}
    slots: dict[str, Slot] = {}
    objects: dict[str, Any] = {}
    pieces = list(snapshot.pieces)
    first = collectives.rank() == 0
    file = path / f"__{collectives.rank()}_0.distcp"

    def sort_leaf(where: tuple[Any, ...], value: Any) -> None:
        name = ".".join(map(str, where))
        paths[name] = where
        if isinstance(value, Tensor):
            slots[name] = Slot(name, tuple(value.shape), value.dtype)
            pieces.append(Piece(slots[name], 0, value.reshape(-1)))
        else:
            (slots if isinstance(value, Slot) else objects)[name] = value

    def write_items() -> list[Item]:
        if first:
            exact = {key: value for key, value in snapshot.tree["state"].items() if key not in _LARGE}
            tree = {**snapshot.tree, EXACT: (exact,)}  # A tuple is stored whole.
            traverse_state_dict(tree, sort_leaf, lambda value: isinstance(value, Tensor | Slot))
        path.mkdir(exist_ok=True)
        with file.open("wb") as stream:
            items = [item for piece in pieces for item in _write_piece(piece, stream)]
            return items + [(name, None, _append(value, stream)) for name, value in objects.items()]

    items = [item for theirs in collectives.together(write_items, CHANNEL) for item in theirs]
    collectives.on_first_rank(lambda: (path / INDEX).write_bytes(pickle.dumps(_index(items, slots, paths))), CHANNEL)
    return [file, path / INDEX] if first else [file]


def _write_piece(piece: Piece, stream: BinaryIO) -> Iterator[Item]:
    position = 0
    for box in boxes(piece.slot.shape, piece.start, piece.start + len(piece.data)):
        part = piece.data[position : position + math.prod(box[1])].cpu()
        position += len(part)
        if part.untyped_storage().nbytes() > part.nbytes:  # torch.save writes the whole storage behind a view.
            part = part.clone()
        yield piece.slot.key, box, _append(part.view(box[1]), stream)


def _append(value: Any, stream: BinaryIO) -> _StorageInfo:
    offset = stream.tell()
    torch.save(value, stream)
    pages.drop_scratch()
    return _StorageInfo(Path(stream.name).name, offset, stream.tell() - offset)


def _index(items: list[Item], slots: dict[str, Slot], paths: dict[str, tuple[Any, ...]]) -> dcp.Metadata:
    index = dcp.Metadata({}, planner_data=paths, storage_data={}, storage_meta=dcp.StorageMeta())
    parts: dict[str, list[tuple[Box, _StorageInfo]]] = {}
    for key, box, place in items:
        if box is None:
            index.state_dict_metadata[key] = dcp.BytesStorageMetadata()
            index.storage_data[dcp.MetadataIndex(key)] = place
        else:
            parts.setdefault(key, []).append((box, place))
    for name, slot in slots.items():
        chunks = []
        for (offsets, sizes), place in parts[slot.key]:
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
            index.storage_data[dcp.MetadataIndex(name, offsets)] = place
        properties = dcp.TensorProperties(slot.dtype)
        index.state_dict_metadata[name] = dcp.TensorStorageMetadata(properties, torch.Size(slot.shape), chunks)
    return index


def read_index(path: Path) -> dcp.Metadata:
    return pickle.loads((path / INDEX).read_bytes())


def read_item(path: Path, place: _StorageInfo) -> io.BytesIO:
    with (path / place.relative_path).open("rb") as file:
        file.seek(place.offset)
        return io.BytesIO(file.read(place.length))


def read(path: Path) -> dict[str, Any]:
    index = read_index(path)

    def load(name: str, offsets: torch.Size | None = None) -> Any:
        item = read_item(path, index.storage_data[dcp.MetadataIndex(name, offsets)])
        return torch.load(item, map_location="cpu", weights_only=False)

    leaves = {
        name: _stored(entry, functools.partial(load, name))
        if isinstance(entry, dcp.TensorStorageMetadata)
        else load(name)
        for name, entry in index.state_dict_metadata.items()
    }
    tree = unflatten_state_dict(leaves, index.planner_data)
    if EXACT in tree:
        tree["state"].update(tree.pop(EXACT)[0])
    return tree


def _stored(entry: dcp.TensorStorageMetadata, load: Callable[[torch.Size], Tensor]) -> Stored:
    shape, dtype = tuple(entry.size), entry.properties.dtype

    def read_range(start: int, stop: int) -> Tensor:
        if len(entry.chunks) == 1:
            return load(entry.chunks[0].offsets).reshape(-1)[start:stop]
        width = math.prod(shape[1:])
        first, last = start // width, -(-stop // width)
        rows = torch.empty(last - first, *shape[1:], dtype=dtype)
        for chunk in entry.chunks:
            top = chunk.offsets[0]
            low, high = max(first, top), min(last, top + chunk.sizes[0])
            if low < high:
                across = [slice(at, at + size) for at, size in zip(chunk.offsets[1:], chunk.sizes[1:], strict=True)]
                rows[slice(low - first, high - first), *across] = load(chunk.offsets)[low - top : high - top]
        return rows.view(-1)[start - first * width : stop - first * width]

    return Stored(shape, dtype, read_range)

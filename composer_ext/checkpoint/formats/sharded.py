"""A torch.distributed.checkpoint folder, as Composer writes it: a file a rank, and `.metadata`."""

import functools
import io
import math
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint._traverse import traverse_state_dict
from torch.distributed.checkpoint.filesystem import _StorageInfo

from composer_ext.checkpoint.formats import unpickling
from composer_ext.checkpoint.snapshot import CHANNEL, Piece, Snapshot
from composer_ext.checkpoint.tree import Slot, Stored
from composer_ext.parallel import collectives, compat
from composer_ext.tensors import pages

INDEX = ".metadata"
# The format drops empty dicts and turns keys into strings, so this extra item holds the small state exactly.
EXACT = "composer_ext_state"
_LARGE = ("model", "optimizers", "integrations")


class Box(NamedTuple):
    """A rectangular part of a tensor, with an offset and a size for each dimension."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class Item(NamedTuple):
    """A part of a tensor, or a pickled object, and where it was written."""

    key: str
    box: Box | None  # None for an object.
    location: _StorageInfo


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Cover elements `start:stop` of a flattened tensor with rectangles, in order. The format knows only those."""
    if stop - start == math.prod(shape):
        yield Box((0,) * len(shape), shape)
        return
    row_shape = shape[1:]
    width = math.prod(row_shape)
    while start < stop:
        row, column = divmod(start, width)
        whole_rows = (stop - start) // width
        if column == 0 and whole_rows > 0:
            zeros = (0,) * len(row_shape)
            yield Box((row, *zeros), (whole_rows, *row_shape))
            start += whole_rows * width
        else:
            end = min(width, column + stop - start)
            for within_row in boxes(row_shape, column, end):
                yield Box((row, *within_row.offsets), (1, *within_row.sizes))
            start += end - column


def write(snapshot: Snapshot, path: Path) -> list[Path]:
    paths: dict[str, tuple[Any, ...]] = {}
    slots: dict[str, Slot] = {}
    objects: dict[str, Any] = {}
    small: list[Piece] = []  # Apart from the weights, since torch's traversal keeps its visitor in a reference cycle.
    is_first_rank = collectives.rank() == 0
    file = path / f"__{collectives.rank()}_0.distcp"

    def collect_leaf(where: tuple[Any, ...], value: Any) -> None:
        name = ".".join(map(str, where))
        paths[name] = where
        if isinstance(value, Tensor):
            slots[name] = Slot(name, tuple(value.shape), value.dtype)
            small.append(Piece(slots[name], 0, value.reshape(-1)))
        elif isinstance(value, Slot):
            slots[name] = value
        else:
            objects[name] = value

    def write_items() -> list[Item]:
        if is_first_rank:
            exact = {key: value for key, value in snapshot.tree["state"].items() if key not in _LARGE}
            tree = {**snapshot.tree, EXACT: (exact,)}  # A tuple is stored whole.
            traverse_state_dict(tree, collect_leaf, lambda value: isinstance(value, Tensor | Slot))
        path.mkdir(exist_ok=True)
        with file.open("wb") as stream:
            items = [item for piece in (*snapshot.pieces, *small) for item in _write_piece(piece, stream)]
            for name, value in objects.items():
                items.append(Item(name, None, _append(value, stream)))
        return items

    items_by_rank = collectives.together(write_items, CHANNEL)

    def write_index() -> None:
        all_items = [item for items in items_by_rank for item in items]
        (path / INDEX).write_bytes(pickle.dumps(_index(all_items, slots, paths)))

    collectives.on_first_rank(write_index, CHANNEL)
    return [file, path / INDEX] if is_first_rank else [file]


def _write_piece(piece: Piece, stream: BinaryIO) -> Iterator[Item]:
    position = 0
    for box in boxes(piece.slot.shape, piece.start, piece.start + len(piece.data)):
        part = piece.data[position : position + math.prod(box.sizes)].cpu()
        position += len(part)
        if part.untyped_storage().nbytes() > part.nbytes:  # torch.save writes the whole storage behind a view.
            part = part.clone()
        yield Item(piece.slot.key, box, _append(part.view(box.sizes), stream))


def _append(value: Any, stream: BinaryIO) -> _StorageInfo:
    offset = stream.tell()
    compat.torch_save(value, stream)
    pages.drop_scratch()
    return _StorageInfo(Path(stream.name).name, offset, stream.tell() - offset)


def _index(items: list[Item], slots: dict[str, Slot], paths: dict[str, tuple[Any, ...]]) -> dcp.Metadata:
    index = dcp.Metadata({}, planner_data=paths, storage_data={}, storage_meta=dcp.StorageMeta())
    parts: dict[str, list[tuple[Box, _StorageInfo]]] = {}
    for key, box, location in items:
        if box is None:
            index.state_dict_metadata[key] = dcp.BytesStorageMetadata()
            index.storage_data[dcp.MetadataIndex(key)] = location
        else:
            parts.setdefault(key, []).append((box, location))
    for name, slot in slots.items():
        chunks = []
        for box, location in parts[slot.key]:
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)))
            index.storage_data[dcp.MetadataIndex(name, box.offsets)] = location
        properties = dcp.TensorProperties(slot.dtype)
        index.state_dict_metadata[name] = dcp.TensorStorageMetadata(properties, torch.Size(slot.shape), chunks)
    return index


def read_index(path: Path) -> dcp.Metadata:
    return unpickling.load(io.BytesIO((path / INDEX).read_bytes()))


def read_item(shard_file: Path, location: _StorageInfo) -> io.BytesIO:
    with shard_file.open("rb") as file:
        file.seek(location.offset)
        return io.BytesIO(file.read(location.length))


def read(path: Path, fetch: Callable[[str], Path] | None = None) -> dict[str, Any]:
    index = read_index(path)

    def load(name: str, offsets: torch.Size | None = None) -> Any:
        location = index.storage_data[dcp.MetadataIndex(name, offsets)]
        return unpickling.torch_load(read_item((fetch or path.joinpath)(location.relative_path), location))

    leaves: dict[str, Any] = {}
    for name, entry in index.state_dict_metadata.items():
        if isinstance(entry, dcp.TensorStorageMetadata):
            leaves[name] = _stored(entry, functools.partial(load, name))
        else:
            leaves[name] = load(name)
    tree = unflatten_state_dict(leaves, index.planner_data)
    if EXACT in tree:
        (exact,) = tree.pop(EXACT)
        tree["state"].update(exact)
    return tree


def _stored(entry: dcp.TensorStorageMetadata, load: Callable[[torch.Size], Tensor]) -> Stored:
    shape, dtype = tuple(entry.size), entry.properties.dtype

    def read_range(start: int, stop: int) -> Tensor:
        if len(entry.chunks) == 1:
            return load(entry.chunks[0].offsets).reshape(-1)[start:stop]
        width = math.prod(shape[1:])
        # Assemble the whole rows that the range touches, then cut the range out of them.
        row_start, row_stop = start // width, (stop + width - 1) // width
        rows = torch.empty(row_stop - row_start, *shape[1:], dtype=dtype)
        for chunk in entry.chunks:
            chunk_start = chunk.offsets[0]
            overlap_start, overlap_stop = max(row_start, chunk_start), min(row_stop, chunk_start + chunk.sizes[0])
            if overlap_start < overlap_stop:
                source_rows = slice(overlap_start - chunk_start, overlap_stop - chunk_start)
                target_rows = slice(overlap_start - row_start, overlap_stop - row_start)
                other_dimensions = [
                    slice(offset, offset + size)
                    for offset, size in zip(chunk.offsets[1:], chunk.sizes[1:], strict=True)
                ]
                rows[target_rows, *other_dimensions] = load(chunk.offsets)[source_rows]
        return rows.view(-1)[start - row_start * width : stop - row_start * width]

    return Stored(shape, dtype, read_range)

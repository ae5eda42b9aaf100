"""One `torch.save` file, as Composer writes it."""

import functools
import io
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from composer_ext import machine
from composer_ext.checkpoint import tree
from composer_ext.checkpoint.formats import unpickling
from composer_ext.checkpoint.snapshot import CHANNEL, TRANSFER_CHANNEL, Snapshot
from composer_ext.checkpoint.tree import Slot, Stored
from composer_ext.parallel import collectives, compat
from composer_ext.tensors import pages

_READ_AT_ONCE = 1 << 24  # Elements.


class _File(io.BufferedWriter):
    """torch.save writes each tensor in one call, after which an offloaded one can leave memory again."""

    def write(self, data: Any) -> int:
        written = super().write(data)
        pages.drop_scratch()
        return written


def write(snapshot: Snapshot, path: Path) -> list[Path]:
    tensors = _gather(snapshot)

    def save() -> None:
        with _File(io.FileIO(path, "w")) as file:
            compat.torch_save(tree.replace(snapshot.tree, Slot, lambda slot: tensors[slot].view(slot.shape)), file)

    collectives.on_first_rank(save, CHANNEL)
    return [path] if collectives.rank() == 0 else []


def _gather(snapshot: Snapshot) -> dict[Slot, Tensor]:
    """Assemble whole tensors on rank 0."""
    local_ranges = [(slot, start, len(data)) for slot, start, data in snapshot.pieces]
    ranges_by_rank = collectives.gather(local_ranges, CHANNEL)
    senders = range(1, len(ranges_by_rank))
    tensors: dict[Slot, Tensor] = {}

    def allocate() -> None:
        to_receive = {slot for sender in senders for slot, _, _ in ranges_by_rank[sender]}
        needed = sum(slot.numel * slot.dtype.itemsize for slot in to_receive)
        if needed > machine.available_memory(shared=False):
            raise MemoryError(f"gathering needs {machine.gibibytes(needed)} of host memory, which is not free")
        tensors.update({slot: torch.empty(slot.numel, dtype=slot.dtype) for slot in to_receive})
        for slot, start, data in snapshot.pieces:
            if slot in to_receive:
                tensors[slot][start : start + len(data)] = data
                pages.drop_scratch()
            else:
                tensors[slot] = data

    # All ranks learn that there is room before any starts to send.
    collectives.on_first_rank(allocate, CHANNEL)
    group = collectives.host_group(TRANSFER_CHANNEL)

    def transfer(sender: int) -> None:
        if collectives.rank() == 0:
            for slot, start, count in ranges_by_rank[sender]:
                dist.recv(tensors[slot][start : start + count].view(torch.uint8), sender, group)
        elif collectives.rank() == sender:
            for piece in snapshot.pieces:
                dist.send(piece.data.cpu().view(torch.uint8), 0, group)
                pages.drop_scratch()

    for sender in senders:  # In turn, or the last would time out while it waits for all the others.
        collectives.together(functools.partial(transfer, sender), CHANNEL)
    return tensors


def read(path: Path) -> dict[str, Any]:
    def stored(tensor: Tensor) -> Stored:
        def read_range(start: int, stop: int) -> Tensor:
            in_file = tensor.detach().reshape(-1)[start:stop]
            part = torch.empty_like(in_file)
            for target, source in zip(part.split(_READ_AT_ONCE), in_file.split(_READ_AT_ONCE), strict=True):
                target.copy_(source)
                pages.drop(tensor)  # Or all that has been read would stay resident.
            return part

        return Stored(tuple(tensor.shape), tensor.dtype, read_range)

    return tree.replace(unpickling.torch_load(path), Tensor, stored)

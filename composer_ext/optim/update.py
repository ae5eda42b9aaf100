"""Adam-mini's arithmetic on one rank's shard of one weight, in tiles small enough to stay in cache."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from composer_ext.optim.partition import Partition
from composer_ext.parallel.layout import Shard
from composer_ext.tensors import rounding

_CPU_TILE = 1 << 20


class Tile(NamedTuple):
    """A rectangle of a weight: whole rows, or a part of one row."""

    position: int  # Of its first element, in the whole weight.
    elements: slice  # Within this rank's shard.
    size: tuple[int, int]  # Rows and columns.
    moments: slice  # The second moments of its blocks.


class Coefficients(NamedTuple):
    """The numbers of one step, with both of Adam's bias corrections folded in."""

    eps: float
    decay: float  # The factor by which weight decay multiplies the weight.
    step_size: float


def tiles(partition: Partition, start: int, stop: int, limit: int) -> Iterator[Tile]:
    """Cover elements `start:stop` of a flattened weight with tiles of at most `limit` elements."""
    width = partition.width
    position = start
    while position < stop:
        row, column = divmod(position, width)
        room = min(stop - position, limit)
        if column == 0 and room >= width:
            rows, columns = room // width, width
        else:
            rows, columns = 1, min(room, width - column)
        moments = slice(column, column + columns) if partition.by_column else slice(row, row + rows)
        offset = position - start
        yield Tile(position, slice(offset, offset + rows * columns), (rows, columns), moments)
        position += rows * columns


class Weight:
    """One weight's tiles, and the second moments of all its blocks, which every rank holds."""

    def __init__(self, shard: Shard, partition: Partition, second_moment: Tensor, squares: Tensor) -> None:
        self.shard = shard
        self.partition = partition
        self.second_moment = second_moment
        # One value for each second moment. In a step it first holds the block's sum of squared gradients, and is then
        # overwritten with the block's scale, 1 / (sqrt(second moment) + eps).
        self.squares = squares
        self.block_size = torch.Size(shard.shape).numel() // partition.moments
        self.axis = 0 if partition.by_column else 1
        self.step = 0
        if not second_moment.is_cpu:
            limit = rounding.LONGEST
        elif shard.parameter.dtype == torch.float32:
            limit = _CPU_TILE
        else:
            limit = _CPU_TILE // 4
        self.tiles = list(tiles(partition, shard.start, shard.stop, limit))
        self._square_views = [squares[tile.moments].unsqueeze(self.axis) for tile in self.tiles]
        self._head_is_pooled: Tensor | None = None
        if partition.pooled:
            self._head_is_pooled = torch.tensor(partition.pooled, device=squares.device)[:, None]

    def coefficients(self, group: dict[str, Any]) -> Coefficients:
        beta1, beta2 = group["betas"]
        lr = float(group["lr"])
        weight_decay = group["weight_decay"] if self.partition.decays else 0.0
        correction = math.sqrt(1 - beta2**self.step)
        return Coefficients(
            eps=group["eps"] * correction,
            decay=1 - lr * weight_decay,
            step_size=lr * correction / (1 - beta1**self.step),
        )

    @property
    def noise_keys(self) -> tuple[str, str]:
        """Of this step's rounding: for the values, and for the momentum."""
        return f"{self.shard.name}/{self.step}", f"{self.shard.name}/momentum/{self.step}"

    def add_squares(self, gradient: Tensor) -> None:
        for tile, squares in zip(self.tiles, self._square_views, strict=True):
            norms = torch.linalg.vector_norm(_upcast(_view(gradient, tile)), dim=self.axis, keepdim=True)
            squares.addcmul_(norms, norms)

    def average_within_heads(self) -> None:
        """In a fused attention weight, give all outputs of a query or key head the mean of their `squares`."""
        if self._head_is_pooled is not None:
            by_head = self.squares.view(len(self._head_is_pooled), -1)
            by_head.copy_(torch.where(self._head_is_pooled, by_head.mean(1, keepdim=True), by_head))

    def update(self, values: Tensor, gradient: Tensor, momentum: Tensor, group: dict[str, Any]) -> None:
        """Update the momentum. Then `values = decay * values - step_size * momentum * scale`, which is in `squares`."""
        _, decay, step_size = self.coefficients(group)
        values_key, momentum_key = self.noise_keys
        for tile, scale in zip(self.tiles, self._square_views, strict=True):
            stored = _view(momentum, tile)
            moved = _upcast(stored).lerp_(_upcast(_view(gradient, tile)), 1 - group["betas"][0])
            if moved is not stored:
                rounding.store(stored, moved, momentum_key, tile.position)
                moved.copy_(stored)
            stored = _view(values, tile)
            updated = _upcast(stored)
            if decay != 1:
                updated.mul_(decay)
            updated.addcmul_(moved, scale, value=-step_size)
            if updated is not stored:
                rounding.store(stored, updated, values_key, tile.position)


def _view(flat: Tensor, tile: Tile) -> Tensor:
    return flat[tile.elements].view(tile.size)


def _upcast(tensor: Tensor) -> Tensor:
    """Return a float32 copy of a 16-bit tensor, and any wider tensor itself."""
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor

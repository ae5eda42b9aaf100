"""Adam-mini's arithmetic on one rank's run of one weight, in tiles small enough to stay in cache."""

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
    elements: slice  # Within this rank's run.
    size: tuple[int, int]
    moments: slice


def tiles(partition: Partition, start: int, stop: int, limit: int) -> Iterator[Tile]:
    width, position = partition.width, start
    while position < stop:
        row, column = divmod(position, width)
        room = min(stop - position, limit)
        rows, columns = (room // width, width) if column == 0 and room >= width else (1, min(room, width - column))
        moments = slice(column, column + columns) if partition.by_column else slice(row, row + rows)
        yield Tile(position, slice(position - start, position - start + rows * columns), (rows, columns), moments)
        position += rows * columns


class Weight:
    """One weight's tiles, and the second moments of all its blocks, which every rank holds."""

    def __init__(self, shard: Shard, partition: Partition, second_moment: Tensor, squares: Tensor) -> None:
        self.shard, self.partition = shard, partition
        self.second_moment = second_moment
        self.squares = squares  # This step's sum of squared gradients, one for each second moment.
        self.block_size = torch.Size(shard.shape).numel() // partition.moments
        self.axis = 0 if partition.by_column else 1
        self.step = 0
        is_float32 = shard.parameter.dtype == torch.float32
        limit = _CPU_TILE // (1 if is_float32 else 4) if second_moment.is_cpu else rounding.LONGEST
        self.tiles = list(tiles(partition, shard.start, shard.stop, limit))
        self._square_views = [squares[tile.moments].unsqueeze(self.axis) for tile in self.tiles]
        self._pooled = torch.tensor(partition.pooled, device=squares.device)[:, None] if partition.pooled else None

    def coefficients(self, group: dict[str, Any]) -> tuple[float, float, float]:
        """Return this step's eps, decay and rate, with both of Adam's bias corrections folded in."""
        (beta1, beta2), lr = group["betas"], float(group["lr"])
        correction = math.sqrt(1 - beta2**self.step)
        decay = 1 - lr * group["weight_decay"] * self.partition.decays
        return group["eps"] * correction, decay, lr * correction / (1 - beta1**self.step)

    def absorb(self, gradient: Tensor, momentum: Tensor | None, beta1: float) -> None:
        """Add the flat gradient to `squares`, and to the momentum if given, reading it from memory once."""
        for tile, squares in zip(self.tiles, self._square_views, strict=True):
            g = _exact(_cut(gradient, tile))
            norms = torch.linalg.vector_norm(g, dim=self.axis, keepdim=True)
            squares.addcmul_(norms, norms)
            if momentum is None:
                continue
            m = _cut(momentum, tile)
            exact = _exact(m).lerp_(g, 1 - beta1)
            if exact is not m:
                rounding.store(m, exact, f"{self.shard.name}/momentum/{self.step}", tile.position)

    def pool(self) -> None:
        if self._pooled is not None:
            by_head = self.squares.view(len(self._pooled), -1)
            by_head.copy_(torch.where(self._pooled, by_head.mean(1, keepdim=True), by_head))

    def move(self, values: Tensor, momentum: Tensor, decay: float, rate: float) -> None:
        """`values = decay * values - rate * momentum * scale`, with each block's scale in `squares`."""
        for tile, scale in zip(self.tiles, self._square_views, strict=True):
            p = _cut(values, tile)
            exact = _exact(p)
            if decay != 1:
                exact.mul_(decay)
            exact.addcmul_(_exact(_cut(momentum, tile)), scale, value=-rate)
            if exact is not p:
                rounding.store(p, exact, f"{self.shard.name}/{self.step}", tile.position)


def _cut(run: Tensor, tile: Tile) -> Tensor:
    return run[tile.elements].view(tile.size)


def _exact(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor

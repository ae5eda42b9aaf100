"""Faster bfloat16 matrix products on CPUs that have no bfloat16."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_TILE = 2048
_WORTH_WIDENING = 8  # Rows. With fewer, reading the weights takes longer than multiplying.


@contextmanager
def widened_bfloat16() -> Iterator[None]:
    """While this is open, a CPU multiplies bfloat16 matrices in float32, tile by tile.

    torch emulates them where the CPU has no bfloat16, at a fifth of this speed. Both sum in float32 and round once.
    """
    # Kept, since fresh pages would cost as much as the product.
    total_buffer, left_buffer, right_buffer = torch.empty(3, _TILE**2)

    def product(
        left: Tensor, right: Tensor, out: Tensor, added: Tensor | None, beta: Any = 1, alpha: Any = 1
    ) -> Tensor:
        """`out = beta * added + alpha * left @ right`"""
        if not _is_worth_widening(left, right):
            if added is None:
                return torch.mm(left, right, out=out)
            return torch.addmm(added, left, right, beta=beta, alpha=alpha, out=out)
        out.resize_(len(left), right.shape[1])
        for rows, columns in itertools.product(_tiles(len(left)), _tiles(right.shape[1])):
            tile = out[rows, columns]
            total = total_buffer[: tile.numel()].view(tile.shape)
            if added is not None:
                total.copy_(added.expand_as(out)[rows, columns])
            total_scale = 0 if added is None else beta
            for inner in _tiles(len(right)):
                left_tile = _widened(left[rows, inner], left_buffer)
                right_tile = _widened(right[inner, columns], right_buffer)
                torch.addmm(total, left_tile, right_tile, beta=total_scale, alpha=alpha, out=total)
                total_scale = 1
            tile.copy_(total)
        return out

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns that its own kernels are replaced.
            library.impl("mm", lambda a, b: product(a, b, a.new_empty(0), None), "CPU")
            library.impl("addmm", lambda c, a, b, **scales: product(a, b, a.new_empty(0), c, **scales), "CPU")
            library.impl("addmm_", lambda c, a, b, **scales: product(a, b, c, c, **scales), "CPU")
        yield


def _is_worth_widening(left: Tensor, right: Tensor) -> bool:
    if not (left.dtype == right.dtype == torch.bfloat16 and left.ndim == right.ndim == 2):
        return False
    return left.shape[1] == len(right) > 0 and len(left) >= _WORTH_WIDENING


def _tiles(size: int) -> list[slice]:
    return [slice(start, start + _TILE) for start in range(0, size, _TILE)]


def _widened(tile: Tensor, buffer: Tensor) -> Tensor:
    if tile.stride(0) < tile.stride(1):  # Transposed, and copied fastest if it stays so.
        return _widened(tile.T, buffer).T
    return buffer[: tile.numel()].view(tile.shape).copy_(tile)

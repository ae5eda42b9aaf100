"""Adam-mini on a GPU, in two launches for any number of weights. It is the arithmetic of `update`, fused.

A program takes this rank's part of one block, so no sum depends on the order in which they run. Weights are found by
their addresses, in a table. bfloat16 is handled as the upper half of a float32, which any card can do.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from composer_ext.tensors import rounding

_AT_ONCE = 1024  # Elements.


class Work(NamedTuple):
    """Elements `start:` of a weight that has one entry in `squares` for each `width`. All four are contiguous."""

    values: Tensor
    gradient: Tensor
    momentum: Tensor
    squares: Tensor
    start: int
    width: int
    values_noise: int = 0  # Where `rounding.noise` begins for the whole weight.
    momentum_noise: int = 0
    one_minus_beta1: float = 0.0
    decay: float = 1.0
    step_size: float = 0.0

    @property
    def blocks(self) -> int:
        return -(-(self.start + len(self.values)) // self.width) - self.start // self.width


@triton.jit
def _own_block(table: tl.tensor, owners: tl.tensor) -> tuple:
    """Return this program's weight, its row of the table, its entry in `squares`, and its span within the shard."""
    weight = tl.load(owners + tl.program_id(0))
    row = table + 10 * weight
    start, count, width = tl.load(row + 4), tl.load(row + 5), tl.load(row + 6)
    block = start // width + tl.program_id(0) - tl.load(row + 7)
    squares = tl.load(row + 3).to(tl.pointer_type(tl.float32)) + block
    return weight, row, squares, tl.maximum(block * width - start, 0), tl.minimum((block + 1) * width - start, count)


@triton.jit
def _read(address: tl.tensor, places: tl.tensor, mask: tl.tensor, IS_HALF: tl.constexpr) -> tl.tensor:
    if IS_HALF:
        bits = tl.load(address.to(tl.pointer_type(tl.int16)) + places, mask, other=0).to(tl.int32)
        values = (bits << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(address.to(tl.pointer_type(tl.float32)) + places, mask, other=0.0)
    return values


@triton.jit
def _write(
    address: tl.tensor, places: tl.tensor, mask: tl.tensor, values: tl.tensor, noise: tl.tensor, IS_HALF: tl.constexpr
) -> tl.tensor:
    """Return the values as they were stored."""
    if IS_HALF:
        bits = (tl.minimum(values.to(tl.int32, bitcast=True), 0x7FC00000) + tl.load(noise)) >> 16
        tl.store(address.to(tl.pointer_type(tl.int16)) + places, bits.to(tl.int16), mask)
        values = (bits << 16).to(tl.float32, bitcast=True)
    else:
        tl.store(address.to(tl.pointer_type(tl.float32)) + places, values, mask)
    return values


@triton.jit
def _sum_squares(table: tl.tensor, owners: tl.tensor, HALF_VALUES: tl.constexpr, AT_ONCE: tl.constexpr) -> None:
    _, row, squares, position, stop = _own_block(table, owners)
    total = tl.zeros([AT_ONCE], tl.float32)
    while position < stop:
        places = position + tl.arange(0, AT_ONCE)
        gradient = _read(tl.load(row + 1), places, places < stop, HALF_VALUES)
        total += gradient * gradient
        position += AT_ONCE
    tl.store(squares, tl.sum(total))


@triton.jit
def _update(
    table: tl.tensor,
    owners: tl.tensor,
    scalars: tl.tensor,
    noise: tl.tensor,
    HALF_VALUES: tl.constexpr,
    HALF_MOMENTUM: tl.constexpr,
    PERIOD: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    weight, row, squares, position, stop = _own_block(table, owners)
    values_at, gradient_at, momentum_at = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    one_minus_beta1, decay = tl.load(scalars + 3 * weight), tl.load(scalars + 3 * weight + 1)
    step_size, scale = tl.load(scalars + 3 * weight + 2), tl.load(squares)
    offsets = tl.arange(0, AT_ONCE)
    while position < stop:
        places = position + offsets
        mask = places < stop
        momentum = _read(momentum_at, places, mask, HALF_MOMENTUM)
        momentum += one_minus_beta1 * (_read(gradient_at, places, mask, HALF_VALUES) - momentum)
        own_noise = noise + (tl.load(row + 9) + position) % PERIOD + offsets
        momentum = _write(momentum_at, places, mask, momentum, own_noise, HALF_MOMENTUM)
        values = decay * _read(values_at, places, mask, HALF_VALUES) - step_size * momentum * scale
        _write(values_at, places, mask, values, noise + (tl.load(row + 8) + position) % PERIOD + offsets, HALF_VALUES)
        position += AT_ONCE


def sum_squares(works: Sequence[Work]) -> None:
    """Put each block's sum of squared gradients in `squares`. All `works` have the same dtypes."""
    table, owners = _tables(works)
    _sum_squares[(len(owners),)](table, owners, works[0].values.dtype == torch.bfloat16, _AT_ONCE)


def update(works: Sequence[Work]) -> None:
    """Update the momentum and the values, given each block's scale in `squares`."""
    table, owners = _tables(works)
    scalars = _sent([[work.one_minus_beta1, work.decay, work.step_size] for work in works], torch.float32, table)
    are_half = [tensor.dtype == torch.bfloat16 for tensor in (works[0].values, works[0].momentum)]
    _update[(len(owners),)](table, owners, scalars, rounding.noise(table.device), *are_half, rounding.PERIOD, _AT_ONCE)


def _tables(works: Sequence[Work]) -> tuple[Tensor, Tensor]:
    """Return a row for each weight, and the weight of each program."""
    rows, programs = [], 0
    for work in works:
        addresses = [tensor.data_ptr() for tensor in (work.values, work.gradient, work.momentum, work.squares)]
        noise = [work.values_noise + work.start, work.momentum_noise + work.start]
        rows.append([*addresses, work.start, len(work.values), work.width, programs, *noise])
        programs += work.blocks
    blocks = _sent([work.blocks for work in works], torch.int32, works[0].values)
    return _sent(rows, torch.int64, blocks), torch.repeat_interleave(blocks, output_size=programs)


def _sent(numbers: list[Any], dtype: torch.dtype, beside: Tensor) -> Tensor:
    return torch.tensor(numbers, dtype=dtype, pin_memory=beside.is_cuda).to(beside.device, non_blocking=True)


def try_out(device: torch.device, values_dtype: torch.dtype, momentum_dtype: torch.dtype) -> None:
    """Raise unless both kernels compile here, and take a known step."""
    values, squares = torch.ones(4, dtype=values_dtype, device=device), torch.zeros(1, device=device)
    momentum = torch.zeros_like(values, dtype=momentum_dtype)
    work = Work(values, 2 * values, momentum, squares, start=0, width=4, one_minus_beta1=0.5, decay=0.5, step_size=0.25)
    sum_squares([work])
    update([work])
    if values.tolist() != [0.5 - 0.25 * 16] * 4:
        raise ArithmeticError("a known step came out wrong")

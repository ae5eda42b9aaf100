"""Stochastic rounding to bfloat16, so that an update too small for the format still counts on average."""

import functools

import torch
import xxhash
from torch import Tensor

LONGEST = 1 << 22  # The most elements that one call may round.
PERIOD = LONGEST + 15  # A prime, so that the noise lines up with no row length.
_NAN = 0x7FC00000
_BFLOAT16_BITS = -1 << 16  # 0xFFFF0000 as an int32: the half of a float32 that bfloat16 keeps.


@functools.cache
def noise(device: torch.device) -> Tensor:
    table = torch.randint(1 << 16, (PERIOD,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    return torch.cat([table, table[:LONGEST]]).to(device)


def start_of(key: str) -> int:
    return xxhash.xxh3_64_intdigest(key.encode()) % PERIOD


def store(target: Tensor, exact: Tensor, key: str, position: int) -> None:
    """Copy the float32 `exact` into `target`, overwriting `exact` on the way.

    The noise is a slice of a fixed table, chosen by `key` and by the `position` of the first element in its whole
    weight. That is faster than drawing it, and the same after a resume and under any sharding.
    """
    if target.dtype == torch.bfloat16:
        start = (start_of(key) + position) % PERIOD
        bits = exact.view(-1).view(torch.int32)
        bits.clamp_(max=_NAN)  # Or a NaN could carry into the sign bit and become zero.
        bits.add_(noise(exact.device)[start : start + len(bits)]).bitwise_and_(_BFLOAT16_BITS)
    target.copy_(exact)

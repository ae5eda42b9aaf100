"""The values that a quantised weight can take: small codes, times one scale for each block of a row.

Shapes: R rows, C columns, B blocks in a row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_AT_ONCE = 1 << 19  # Elements, which on a CPU stay in cache while their scales are sought.
_AT_ONCE_ON_GPU = 1 << 25
_STRETCHES = (-0.6, -0.2, 0.2, 0.6, 1.1, 1.7)  # How far beyond an end of the grid a block's peak is tried, in steps.


class Rounded(NamedTuple):
    codes: Tensor  # [..., R, C]: int8, or float8.
    scales: Tensor  # [..., R, B]

    def values(self) -> Tensor:
        blocks = self.codes.float().unflatten(-1, (self.scales.shape[-1], -1))
        return (blocks * self.scales.float()[..., None]).flatten(-2)


class Grid(NamedTuple):
    lowest: int
    highest: int
    block: int | None  # None for a whole row.
    scale_dtype: torch.dtype
    has_signed_scales: bool = False
    code_dtype: torch.dtype = torch.int8

    @property
    def is_coarse(self) -> bool:
        """A finer one loses next to nothing by plain rounding."""
        return self.highest < 16

    def nearest(self, steps: Tensor) -> Tensor:
        """Return the codes for values that are already divided by their scales, as floats."""
        clamped = steps.clamp(self.lowest, self.highest)
        return clamped.round_() if self.code_dtype == torch.int8 else clamped.to(self.code_dtype).float()

    def scales(self, weight: Tensor, importance: Tensor | None = None) -> Tensor:
        """Return the scales that leave the least squared error, in which each column has an `importance`."""
        block = self.block or weight.shape[-1]
        weights = None if importance is None else importance.view(-1, block)
        found = [self._scales(part.float().unflatten(-1, (-1, block)), weights) for part in _in_parts(weight)]
        scales = torch.cat(found).to(self.scale_dtype)
        return scales.masked_fill_(scales == 0, torch.finfo(self.scale_dtype).tiny)

    def _scales(self, blocks: Tensor, importance: Tensor | None) -> Tensor:
        peak = blocks.abs().amax(-1)
        if not self.is_coarse:
            return peak / self.highest
        if self.has_signed_scales:  # The peak goes to the longer end, or to the shorter.
            peak = peak.where(blocks.amax(-1) == peak, -peak)
            ends = [*(self.lowest - each for each in _STRETCHES), *(self.highest + each for each in _STRETCHES[1:4])]
        else:
            ends = [self.highest + each for each in _STRETCHES]
        relative = blocks / peak.where(peak != 0, 1)[..., None]
        best, most = torch.zeros_like(peak), torch.zeros_like(peak)
        for end in ends:
            codes = self.nearest(relative * end)
            weighted = codes if importance is None else codes * importance
            cross = torch.linalg.vecdot(weighted, relative)
            scale = cross / torch.linalg.vecdot(weighted, codes).clamp_min(1e-20)  # By least squares.
            best, most = scale.where(scale * cross > most, best), most.maximum(scale * cross)
        return best * peak

    def round(self, weight: Tensor, importance: Tensor | None = None) -> Rounded:
        """Take each weight to its nearest value."""
        codes, scales = torch.empty_like(weight, dtype=self.code_dtype), []
        for part, own_codes in zip(_in_parts(weight), _in_parts(codes), strict=True):
            scales.append(self.scales(part, importance))
            steps = part.float().unflatten(-1, (scales[-1].shape[-1], -1)) / scales[-1].float()[..., None]
            own_codes.copy_(self.nearest(steps).flatten(-2))
        return Rounded(codes, torch.cat(scales).view(*weight.shape[:-1], -1))


def _in_parts(weight: Tensor) -> tuple[Tensor, ...]:
    at_once = _AT_ONCE if weight.is_cpu else _AT_ONCE_ON_GPU
    return weight.flatten(0, -2).split(max(1, at_once // weight.shape[-1]))


Q4_0 = Grid(-8, 7, 32, torch.float16, has_signed_scales=True)
Q8_0 = Grid(-127, 127, 32, torch.float16)
FP8 = Grid(-448, 448, None, torch.bfloat16, code_dtype=torch.float8_e4m3fn)


def int4(group: int) -> Grid:
    return Grid(-8, 7, group, torch.bfloat16)

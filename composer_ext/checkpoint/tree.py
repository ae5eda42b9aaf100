"""A checkpoint is Composer's nested state dict, with stand-ins where the large tensors would be."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Slot:
    """While saving: a tensor whose elements are spread over the ranks. Tied weights share one slot."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Stored:
    """While loading: a tensor still on disk. `read(start, stop)` returns those elements of it, flattened."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[int, int], Tensor]

    def whole(self) -> Tensor:
        return self.flat().view(self.shape).clone()

    def flat(self) -> Tensor:
        count = math.prod(self.shape)
        return self.read(0, count) if count else torch.empty(0, dtype=self.dtype)


def replace(tree: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Return a copy of `tree` in which `function` has replaced each leaf of the given kind."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        result = tree.copy()
        for key, value in tree.items():
            result[key] = replace(value, kind, function)
        return result
    if type(tree) in (list, tuple):
        return type(tree)(replace(value, kind, function) for value in tree)
    return tree


def materialize(tree: Any) -> Any:
    return replace(tree, Stored, Stored.whole)

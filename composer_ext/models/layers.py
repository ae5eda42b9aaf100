"""How a model's layers differ, and which kinds of them a shallower model has. It imports no torch."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple


class Kind(NamedTuple):
    """All layers of a kind have the same weights, so a shape's size does not depend on which of them stay."""

    name: str
    has_heads: bool = True  # That can be cut.
    ffn_widths: int = 1  # Its FFN is so many times `intermediate_size`. 0 if it has none that can be cut.
    other_parameters: int = 0
    is_needed: bool = False  # The model must keep one.


@dataclass(frozen=True)
class Layers:
    """What a survey finds. Without one, there are no `kinds`, and all layers have the same weights."""

    kinds: tuple[Kind, ...] = ()
    outside: int = 0  # The language model's parameters that are in no layer.
    towers: int = 0  # A wrapper's that are not in its language model.
    expert_groups: int = 1
    shared_experts: int = 0  # A shared expert that narrows with the others is as wide as so many of them.

    @property
    def ffn_widths(self) -> int:
        return max((kind.ffn_widths for kind in self.kinds), default=1)

    @property
    def fewest(self) -> int:
        return max(1, len({kind for kind in self.kinds if kind.is_needed}))


@cache
def kept_kinds(kinds: tuple[Kind, ...], depth: int, period: int) -> Counter[Kind]:
    """With a `period`, layers keep places of their kind. Otherwise each kind keeps its share, to the nearest."""
    if period > 1:
        return Counter(kinds[:depth])
    seats = [
        (0.0 if kind.is_needed and seat == 0 else (seat + 0.5) / count, order, kind)
        for order, (kind, count) in enumerate(Counter(kinds).items())
        for seat in range(count)
    ]
    return Counter(kind for *_, kind in sorted(seats)[:depth])

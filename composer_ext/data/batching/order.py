"""The order of training samples. It depends on the seed and the domain weights, and on nothing else."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

log = logging.getLogger(__name__)


class Stretch(NamedTuple):
    """Some batches of the order that a seed gives."""

    seed: int | str
    batches: range


def shuffled(index: int, size: int, key: str) -> int:
    """Return where `index` lands in the permutation of `range(size)` named by `key`, in constant memory.

    This is a Feistel network over the next even power of two, repeated until the result is in range.
    """
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_ in range(4):
            left, right = right, left ^ (xxhash.xxh3_64_intdigest(f"{key}/{round_}/{right}".encode()) & mask)
        index = left << half | right
        if index < size:
            return index


class SampleOrder:
    """An endless sequence of samples, mixing domains by weight and reshuffling each when it runs out."""

    def __init__(
        self, domains: Mapping[str, Any], weights: Mapping[str, float], seed: int | str, may_be_foreign: bool = True
    ) -> None:
        """Unless a saved position `may_be_foreign`, other domains in it are those that an earlier release found."""
        self.may_be_foreign = may_be_foreign
        self.domains = dict(domains)
        self.seed = seed
        total = sum(weights.values())
        self.initial = {name: weights[name] / total for name in domains}
        self.weights = dict(self.initial)
        self.drawn = dict.fromkeys(domains, 0)
        # The domain that is owed most goes next, so proportions hold in every short stretch.
        self.owed = dict.fromkeys(domains, 0.0)

    def draw(self, quietly: bool = False) -> tuple[str, int]:
        """Return the next sample's domain and window, without reading it."""
        for name, weight in self.weights.items():
            self.owed[name] += weight
        name = max(self.owed, key=self.owed.__getitem__)
        self.owed[name] -= 1
        size = len(self.domains[name])
        epoch, index = divmod(self.drawn[name], size)
        if epoch == 1 and index == 0 and not quietly:
            log.info("Domain %s has run out after %d sequences; it repeats in a new order.", name, size)
        self.drawn[name] += 1
        return name, shuffled(index, size, f"{self.seed}/{name}/{epoch}")

    def take(self, count: int) -> np.ndarray:
        """Read the next `count` samples."""
        drawn = [self.draw() for _ in range(count)]
        return np.stack([self.domains[name][index] for name, index in drawn])

    def state_dict(self) -> dict[str, Any]:
        return {
            "initial": dict(self.initial),
            "weights": dict(self.weights),
            "drawn": dict(self.drawn),
            "owed": dict(self.owed),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position. The saved weights are taken only if they began from the same proportions."""
        if state["initial"] == self.initial:
            self.drawn, self.weights, self.owed = (
                {name: state[key][name] for name in self.domains} for key in ("drawn", "weights", "owed")
            )
        elif self.may_be_foreign:
            self.drawn = {name: state["drawn"][name] for name in self.domains}
        else:  # To where today's order would have come, which is what a stored teacher expects.
            for _ in range(sum(state["drawn"].values()) - sum(self.drawn.values())):
                self.draw(quietly=True)

"""What a domain offers to train on."""

import math
from typing import Any, Protocol

import numpy as np

from composer_ext.data.tokenizing.token_file import TokenFile

_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 2000


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...


class StoredSamples(Samples, Protocol):
    """Those of one token file."""

    file: TokenFile

    def documents(self) -> np.ndarray: ...


def drawn_to_hold_out(records: int, seed: int) -> np.ndarray:
    """It depends on nothing else, so that no later run or `eval` scores what an earlier run trained on."""
    drawn = np.random.default_rng(seed).choice(records, min(records - 1, _MOST_HELD_OUT), replace=False)
    return drawn[: math.ceil(_HELD_OUT_SHARE * records)]

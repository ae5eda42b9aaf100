"""What a domain offers to train on."""

from typing import Any, Protocol

import numpy as np

from composer_ext.data.tokenizing.token_file import TokenFile

HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT_DOCUMENTS = 2000


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...


class StoredSamples(Samples, Protocol):
    """Those of one token file."""

    file: TokenFile

    def documents(self) -> np.ndarray: ...


def held_out_candidates(file: TokenFile, seed: int) -> np.ndarray:
    count = min(file.documents - 1, _MOST_HELD_OUT_DOCUMENTS)
    return np.random.default_rng(seed).choice(file.documents, count, replace=False)

"""What a tokenized domain holds."""

import numpy as np

from composer_ext.data.tokenizing.domains import Joined
from composer_ext.data.tokenizing.samples import StoredSamples


def lengths(part: StoredSamples) -> np.ndarray:
    return np.diff(part.file.offsets())[part.documents()]


def sizes(samples: Joined) -> dict[str, int]:
    """Count the documents, their tokens and the sequences that they make. The rest are documents' lengths."""
    tokens = np.concatenate([lengths(part) for part in samples.parts])
    quantiles = np.quantile(tokens, [0, 0.5, 0.95, 1], method="nearest").tolist() if len(tokens) else [0] * 4
    counts = {"documents": len(tokens), "tokens": int(tokens.sum()), "sequences": len(samples)}
    return {**counts, **dict(zip(("shortest", "median", "95%", "longest"), quantiles, strict=True))}

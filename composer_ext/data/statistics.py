"""What a tokenized domain holds."""

import numpy as np
import xxhash

from composer_ext.data.tokens import Samples, TokenizedDomain


def sizes(samples: Samples) -> dict[str, int]:
    """Count the documents, their tokens and the sequences that they make. The rest are documents' lengths."""
    lengths = _lengths(samples)
    quantiles = np.quantile(lengths, [0, 0.5, 0.95, 1], method="nearest").tolist()
    counts = {"documents": len(lengths), "tokens": int(lengths.sum()), "sequences": len(samples)}
    return {**counts, **dict(zip(("shortest", "median", "95%", "longest"), quantiles, strict=True))}


def held_out_also_trained(domain: TokenizedDomain) -> int:
    """Return how many held-out documents have the very tokens of one that is trained on."""
    shared_lengths = np.intersect1d(_lengths(domain.train), _lengths(domain.held_out))  # No others need be read.
    trained = _digests(domain.train, shared_lengths)
    return int(np.isin(_digests(domain.held_out, shared_lengths), trained).sum())


def _lengths(samples: Samples) -> np.ndarray:
    return np.diff(samples.file.offsets())[samples.documents()]


def _digests(samples: Samples, of_lengths: np.ndarray) -> np.ndarray:
    lengths, starts = _lengths(samples), samples.file.offsets()[samples.documents()]
    wanted = np.isin(lengths, of_lengths)
    documents = (
        samples.file.read(start, length) for start, length in zip(starts[wanted], lengths[wanted], strict=True)
    )
    return np.fromiter((xxhash.xxh3_64_intdigest(ids.tobytes()) for ids in documents), np.uint64)

"""What a tokenized domain holds."""

import numpy as np
import xxhash

from composer_ext.data.tokenizing.domains import Joined, TokenizedDomain
from composer_ext.data.tokenizing.samples import StoredSamples


def sizes(samples: Joined) -> dict[str, int]:
    """Count the documents, their tokens and the sequences that they make. The rest are documents' lengths."""
    lengths = np.concatenate([_lengths(part) for part in samples.parts])
    quantiles = np.quantile(lengths, [0, 0.5, 0.95, 1], method="nearest").tolist()
    counts = {"documents": len(lengths), "tokens": int(lengths.sum()), "sequences": len(samples)}
    return {**counts, **dict(zip(("shortest", "median", "95%", "longest"), quantiles, strict=True))}


def held_out_also_trained(domain: TokenizedDomain) -> int:
    """Return how many held-out documents have the very tokens of one that is trained on."""
    return sum(_shared(train, held_out) for train in domain.train.parts for held_out in domain.held_out.parts)


def _shared(train: StoredSamples, held_out: StoredSamples) -> int:
    shared_lengths = np.intersect1d(_lengths(train), _lengths(held_out))  # No others need be read.
    return int(np.isin(_digests(held_out, shared_lengths), _digests(train, shared_lengths)).sum())


def _lengths(samples: StoredSamples) -> np.ndarray:
    return np.diff(samples.file.offsets())[samples.documents()]


def _digests(samples: StoredSamples, of_lengths: np.ndarray) -> np.ndarray:
    lengths, starts = _lengths(samples), samples.file.offsets()[samples.documents()]
    wanted = np.isin(lengths, of_lengths)
    documents = (
        samples.file.read(start, length) for start, length in zip(starts[wanted], lengths[wanted], strict=True)
    )
    return np.fromiter((xxhash.xxh3_64_intdigest(ids.tobytes()) for ids in documents), np.uint64)

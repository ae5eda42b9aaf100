"""What a tokenized domain holds."""

import numpy as np

from composer_ext.data.tokenizing.domains import Joined


def sizes(samples: Joined) -> dict[str, int]:
    """Count the documents, their tokens and the sequences that they make. The rest are documents' lengths."""
    lengths = np.concatenate([np.diff(part.file.offsets())[part.documents()] for part in samples.parts])
    quantiles = np.quantile(lengths, [0, 0.5, 0.95, 1], method="nearest").tolist() if len(lengths) else [0] * 4
    counts = {"documents": len(lengths), "tokens": int(lengths.sum()), "sequences": len(samples)}
    return {**counts, **dict(zip(("shortest", "median", "95%", "longest"), quantiles, strict=True))}

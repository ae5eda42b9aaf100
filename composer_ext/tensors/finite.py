"""Look for NaN and infinity without a temporary the size of the tensor."""

from collections.abc import Callable

from torch import Tensor

_CHUNK = 1 << 22  # Elements.


def is_finite(tensor: Tensor, after_chunk: Callable[[Tensor], None] = lambda chunk: None) -> bool:
    """`after_chunk` can drop the pages that were just read."""
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    for chunk in tensor.detach().reshape(-1).split(_CHUNK):
        lowest, highest = chunk.aminmax()  # Both are NaN if any element is.
        after_chunk(chunk)
        if not (lowest.isfinite() and highest.isfinite()):
            return False
    return True

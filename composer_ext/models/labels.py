"""Which tokens count towards the loss."""

import torch.nn.functional as F
from torch import Tensor

IGNORE = -100  # As in transformers, and the default `ignore_index` of torch's cross-entropy.


def next_tokens(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORE).flatten()


def predicting(labels: Tensor) -> Tensor:
    """Return the flattened positions whose next token has a label. On a GPU, this waits for all work so far."""
    return (next_tokens(labels) != IGNORE).nonzero()[:, 0]

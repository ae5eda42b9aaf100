"""Activation checkpointing that needs no FSDP."""

from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

from composer_ext.models import hub


def checkpoint_blocks(model: Any) -> None:
    """Have each block keep only its input, and run again during the backward pass."""
    for block in hub.blocks_of(model):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)

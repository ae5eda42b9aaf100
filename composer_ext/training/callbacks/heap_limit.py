"""Keep a CPU run within its plan."""

from typing import Any

from composer import Callback
from torch import nn

from composer_ext import machine, stack
from composer_ext.tensors import heap


class HeapLimit(Callback):
    """On a CPU, gives freed memory back to the system whenever more than `limit` is resident.

    glibc keeps what tensors free, often a gigabyte of it. Giving all of it back at once would slow training by half.
    """

    def __init__(self, blocks: list[nn.Module], limit: int) -> None:
        self.limit = limit
        for block in blocks:
            block.register_forward_hook(self._after_block)

    def _after_block(self, block: nn.Module, inputs: Any, outputs: Any) -> None:
        self._trim()
        hidden = stack.hidden_states(outputs)
        if hidden.requires_grad:
            hidden.register_hook(self._trim)

    def _trim(self, *_: Any) -> None:
        if machine.resident_memory() > self.limit:
            heap.trim()

    after_backward = batch_end = _trim

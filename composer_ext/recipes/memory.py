"""Connect the memory options to Composer's events."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from composer import Callback, State
from composer.algorithms.gradient_clipping.gradient_clipping import _apply_agc
from composer.loggers import Logger
from torch import Tensor, nn

from composer_ext import machine
from composer_ext.memory.offload import Offload
from composer_ext.recipes.callbacks import require_finite
from composer_ext.tensors import pages


class Offloading(Callback):
    """Steps the optimizer at the end of the batch. The Trainer's own step then finds no gradient, and does nothing.

    Composer's `gradient_clipping` cannot see offloaded gradients, so its arguments come here as `clipping`.
    """

    def __init__(self, folder: Path | None, clipping: Mapping[str, Any] | None) -> None:
        self.folder, self.clipping = folder, clipping

    def before_load(self, state: State, logger: Logger) -> None:
        """The weights are now where they will stay, and the optimizer's state is yet to be loaded."""
        optimizer = state.optimizers[0]
        self.offload = Offload(state.model, optimizer, self.folder, gradients=not state.fsdp_enabled)
        optimizer.offload_state = self.offload.offload_state

    def after_load(self, state: State, logger: Logger) -> None:
        self.offload.start_batch()

    before_train_batch = after_load

    def after_train_batch(self, state: State, logger: Logger) -> None:
        if not self.offload.moves_gradients:
            self.offload.step(lambda weights: None)
            return
        norm = self.offload.total_norm()
        require_finite("gradient", float(norm), int(state.timestamp.batch) + 1)
        self.offload.step(self._clip(norm))

    def _clip(self, norm: Tensor) -> Callable[[list[Tensor]], Any]:
        if self.clipping is None:
            return lambda weights: None
        limit = self.clipping["clipping_threshold"]
        return {
            "norm": lambda weights: torch.nn.utils.clip_grads_with_norm_(weights, limit, norm),
            "value": lambda weights: torch.nn.utils.clip_grad_value_(weights, limit),
            "adaptive": lambda weights: _apply_agc(weights, limit),
        }[self.clipping["clipping_type"]]


class PeakMemory(Callback):
    def __init__(self, predicted: int) -> None:
        self.predicted = predicted

    def fit_end(self, state: State, logger: Logger) -> None:
        measured = torch.cuda.max_memory_reserved() if state.device.name == "gpu" else machine.peak_memory()
        logger.log_metrics({"memory/predicted_peak_bytes": self.predicted, "memory/measured_peak_bytes": measured})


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
        hidden = outputs if isinstance(outputs, Tensor) else outputs[0]
        if hidden.requires_grad:
            hidden.register_hook(self._trim)

    def _trim(self, *_: Any) -> None:
        if machine.resident_memory() > self.limit:
            pages.trim_heap()

    after_backward = batch_end = _trim

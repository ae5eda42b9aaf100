"""Connect `memory.offload` to Composer's events."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from composer import Callback, State
from composer.loggers import Logger
from torch import Tensor

from composer_ext.memory.offload import Offload
from composer_ext.memory.weights import OffloadedWeights
from composer_ext.optim.adam_mini import stepping_in_parts
from composer_ext.parallel import compat
from composer_ext.training.callbacks.finite_guard import require_finite


class Offloading(Callback):
    """Steps the optimizer at the end of the batch. The Trainer's own step then finds no gradient, and does nothing.

    Composer's `gradient_clipping` cannot see offloaded gradients, so its arguments come here as `clipping`.
    """

    def __init__(
        self,
        folder: Path | None,
        clipping: Mapping[str, Any] | None,
        weights: OffloadedWeights | None,
        computed_in: Mapping[Tensor, torch.dtype],
    ) -> None:
        self.folder, self.clipping, self.weights, self.computed_in = folder, clipping, weights, computed_in

    def before_load(self, state: State, logger: Logger) -> None:
        """The weights are now where they will stay, and the optimizer's state is yet to be loaded."""
        self._release_weights()
        optimizer = state.optimizers[0]
        device = self.weights.device if self.weights else None
        self.offload = Offload(state.model, optimizer, self.folder, not state.fsdp_enabled, device, self.computed_in)
        if self.weights is not None:
            self.weights.add_gradient = self.offload.add_gradient
        optimizer.offload_state = self.offload.offload_state  # Loading a checkpoint calls it for each parameter.

    def after_load(self, state: State, logger: Logger) -> None:
        self.offload.start_batch()

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self.offload.start_batch()

    def after_train_batch(self, state: State, logger: Logger) -> None:
        if not self.offload.moves_gradients:  # FSDP has them, and Composer has clipped them.
            with stepping_in_parts(self.offload.optimizer):
                self.offload.step(clip=lambda parameters: None)
            return
        self._release_weights()
        norm = self.offload.total_norm()
        require_finite("The gradient", float(norm), int(state.timestamp.batch))
        norm = norm if self.weights else state.device.tensor_to_device(norm)  # Once, and not for each bucket.
        self.offload.step(clip=lambda parameters: self._clip(parameters, norm))

    def _release_weights(self) -> None:
        if self.weights is not None:
            self.weights.release()

    def free_memory(self) -> None:
        self._release_weights()
        del self.offload.optimizer.offload_state  # type: ignore[attr-defined]
        self.offload.store.clear()

    def _clip(self, parameters: list[Tensor], total_norm: Tensor) -> None:
        if self.clipping is None:
            return
        kind, threshold = self.clipping["clipping_type"], self.clipping["clipping_threshold"]
        if kind == "norm":
            torch.nn.utils.clip_grads_with_norm_(parameters, threshold, total_norm)
        elif kind == "value":
            torch.nn.utils.clip_grad_value_(parameters, threshold)
        else:
            compat.clip_adaptively(parameters, threshold)

"""Stop a run that has diverged, before its weights can replace a good checkpoint."""

import math

import torch
from composer import Callback, State
from composer.core import Precision
from composer.loggers import Logger
from torch import Tensor

from composer_ext.errors import DivergedError
from composer_ext.parallel import collectives, compat, layout

_PROBE_TOKENS = 16


class FiniteGuard(Callback):
    def __init__(self, max_seq_len: int, sharded: bool) -> None:
        self.probe_length = min(_PROBE_TOKENS, max_seq_len)
        self.sharded = sharded  # If not, all ranks have the same gradient.
        self.gradient_norm = torch.zeros(())

    def after_train_batch(self, state: State, logger: Logger) -> None:
        """Nothing waits for the norm. It has reached the host once the Trainer has read the losses."""
        if state.precision == Precision.AMP_FP16:  # There, overflow is routine, and the step is skipped.
            return
        gradients = [layout.local(weight.grad) for weight in state.model.parameters() if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).float()
        norm = state.device.tensor_to_device(norm)
        self.gradient_norm = (collectives.sum_over_ranks(norm) if self.sharded else norm).to("cpu", non_blocking=True)

    def batch_end(self, state: State, logger: Logger) -> None:
        updates = int(state.timestamp.batch) - 1  # Both are of the weights before this batch's update.
        require_finite("The gradient", float(self.gradient_norm), updates)
        require_finite("The loss", state.total_loss_dict["loss/train/total"], updates)

    @torch.no_grad()
    def before_save(self, state: State) -> None:
        """Run a few tokens through the new weights. They can be finite, and yet so large that the model overflows."""
        ids = torch.arange(2 * self.probe_length, device=compat.torch_device(state.device)).view(2, -1)
        was_training = state.model.training
        outputs = state.model.eval()({"input_ids": ids, "labels": ids})
        state.model.train(was_training)
        values = outputs if isinstance(outputs, Tensor) else outputs["logits"]  # llm-foundry's models give logits.
        largest = collectives.sum_over_ranks(values.abs().max().double().cpu())
        require_finite("The model's output", float(largest), int(state.timestamp.batch))


def require_finite(what: str, value: float, updates: int) -> None:
    if not math.isfinite(value):
        raise DivergedError.at(what, updates)

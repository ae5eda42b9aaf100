"""Stop a run that has diverged."""

import math

import torch
from composer import Callback, State
from composer.loggers import Logger

from composer_ext.errors import ComposerExtError
from composer_ext.parallel import collectives, layout


class FiniteGuard(Callback):
    """Stops a diverged run before its weights can replace a good checkpoint."""

    def after_train_batch(self, state: State, logger: Logger) -> None:
        if state.precision == "amp_fp16":  # There, overflow is routine, and the step is skipped.
            return
        gradients = [layout.local(weight.grad) for weight in state.model.parameters() if weight.grad is not None]
        total = torch.nn.utils.get_total_norm(gradients).float().cpu()
        require_finite("gradient", float(collectives.sum_over_ranks(total)), int(state.timestamp.batch) + 1)

    def batch_end(self, state: State, logger: Logger) -> None:
        require_finite("loss", state.total_loss_dict["loss/train/total"], int(state.timestamp.batch))


def require_finite(what: str, value: float, batch: int) -> None:
    if not math.isfinite(value):
        raise ComposerExtError(
            f"The {what} is not finite at batch {batch}, so the run stops. Its checkpoints are kept.\n"
            "Try a lower optimizer.lr in a new save_folder, with load_path and load_weights_only=true."
        )

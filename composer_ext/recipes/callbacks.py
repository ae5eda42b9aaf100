"""What every recipe's Trainer does besides training."""

import logging
import math
from collections.abc import Mapping

import torch
from composer import Callback, Evaluator, State
from composer.loggers import Logger

from composer_ext.config.schema import Mixture
from composer_ext.data import mixture
from composer_ext.data.order import SampleOrder
from composer_ext.errors import ComposerExtError
from composer_ext.parallel import collectives, layout
from composer_ext.recipes.model import LanguageCrossEntropy

log = logging.getLogger(__name__)


class HeldOutLoss(Callback):
    """Remembers the latest held-out loss of each domain, and the batch at which it was measured."""

    def __init__(self, evaluators: Mapping[str, Evaluator]) -> None:
        self.labels = {name: evaluator.label for name, evaluator in evaluators.items()}
        self.losses: dict[str, float] = {}
        self.batch: int | None = None

    def eval_after_all(self, state: State, logger: Logger) -> None:
        metrics = {
            name: state.eval_metrics[label][LanguageCrossEntropy.__name__] for name, label in self.labels.items()
        }
        self.losses = {name: float(metric.compute()) for name, metric in metrics.items()}
        self.batch = int(state.timestamp.batch)
        if self.losses:
            by_domain = ", ".join(f"{name} {loss:.3f}" for name, loss in self.losses.items())
            log.info("Held-out loss at batch %d: %s", self.batch, by_domain)

    eval_standalone_end = eval_after_all


class DynamicLoading(Callback):
    """Reweighs the domains after each evaluation. The weights are saved with the data's position."""

    def __init__(
        self, order: SampleOrder, held_out: HeldOutLoss, reference: Mapping[str, float], settings: Mixture
    ) -> None:
        self.order, self.held_out, self.reference, self.settings = order, held_out, reference, settings

    def fit_start(self, state: State, logger: Logger) -> None:
        logger.log_metrics({f"mixture/{name}": weight for name, weight in self.order.weights.items()})

    def eval_after_all(self, state: State, logger: Logger) -> None:
        raised = mixture.reweigh(self.order.weights, self.held_out.losses, self.reference, self.settings.eta)
        self.order.weights = mixture.bounded(raised, self.order.initial, self.settings.floor, self.settings.cap)
        self.fit_start(state, logger)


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

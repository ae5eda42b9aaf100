"""Read each domain's held-out loss from Composer's metrics."""

import logging
from collections.abc import Mapping

from composer import Callback, Evaluator, State
from composer.loggers import Logger

from composer_ext.objectives.causal_lm import LanguageCrossEntropy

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

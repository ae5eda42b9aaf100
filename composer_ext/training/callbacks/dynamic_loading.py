"""Connect dynamic batch loading to the evaluations."""

from collections.abc import Mapping

from composer import Callback, State
from composer.loggers import Logger

from composer_ext.config.schema import Mixture
from composer_ext.data.batching import mixture
from composer_ext.data.batching.order import SampleOrder
from composer_ext.training.callbacks.held_out_loss import HeldOutLoss


class DynamicLoading(Callback):
    """Reweighs the domains after each evaluation. The weights are saved with the data's position."""

    def __init__(
        self, order: SampleOrder, held_out: HeldOutLoss, reference: Mapping[str, float], settings: Mixture
    ) -> None:
        self.order, self.held_out, self.reference, self.settings = order, held_out, reference, settings

    def fit_start(self, state: State, logger: Logger) -> None:
        self._log_weights(logger)

    def _log_weights(self, logger: Logger) -> None:
        logger.log_metrics({f"mixture/{name}": weight for name, weight in self.order.weights.items()})

    def eval_after_all(self, state: State, logger: Logger) -> None:
        raised = mixture.reweigh(self.order.weights, self.held_out.losses, self.reference, self.settings.eta)
        self.order.weights = mixture.bounded(raised, self.order.initial, self.settings.floor, self.settings.cap)
        self._log_weights(logger)

"""Stop a run whose loss has run away, long before it is infinite or the run ends."""

from composer import Callback, State
from composer.loggers import Logger

from composer_ext.errors import DivergedError

_MARGIN = 2.0  # In nats. Batches of different domains differ by less.
_PATIENCE = 8  # Batches in a row. A spike that heals is shorter.


class DivergenceGuard(Callback):
    """`start` is the worst held-out loss before training, if that is known. The first batch's loss counts as well."""

    def __init__(self, start: float, advice: str) -> None:
        self.start, self.advice = start, advice
        self.batches_above: int | None = None

    def batch_end(self, state: State, logger: Logger) -> None:
        losses = state.total_loss_dict
        loss = losses.get("loss/train/cross_entropy", losses["loss/train/total"])
        if self.batches_above is None:
            self.start, self.batches_above = max(self.start, loss), 0
        self.batches_above = self.batches_above + 1 if loss > self.start + _MARGIN else 0
        if self.batches_above == _PATIENCE:
            raise DivergedError(
                f"The run has diverged, and stops at batch {int(state.timestamp.batch)}: the loss is {loss:.2f}, and "
                f"has been far above the {self.start:.2f} that it began at for {_PATIENCE} batches.\n{self.advice}"
            )

"""Clipping by value that means the same with FSDP and without."""

from composer import Algorithm, Event, State
from composer.loggers import Logger

from composer_ext.parallel import layout


class ValueClipping(Algorithm):
    """Clamps each gradient. Composer does that without FSDP, but with it rescales all by the largest."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def match(self, event: Event, state: State) -> bool:
        return event == Event.AFTER_TRAIN_BATCH

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        for weight in state.model.parameters():
            if weight.grad is not None:
                layout.local(weight.grad).clamp_(-self.threshold, self.threshold)

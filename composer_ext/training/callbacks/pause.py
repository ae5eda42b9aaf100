"""End a Trainer's fit at a batch, with a checkpoint from which the next one goes on."""

from composer import Callback, State
from composer.loggers import Logger


class Pause(Callback):
    def __init__(self, batch: int) -> None:
        self.batch = batch

    def batch_end(self, state: State, logger: Logger) -> None:
        if int(state.timestamp.batch) == self.batch:
            state.stop_training()

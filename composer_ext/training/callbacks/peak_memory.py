"""Log the predicted peak of memory beside the measured one."""

import torch
from composer import Callback, State
from composer.loggers import Logger

from composer_ext import machine


class PeakMemory(Callback):
    def __init__(self, predicted: int) -> None:
        self.predicted = predicted

    def fit_end(self, state: State, logger: Logger) -> None:
        measured = torch.cuda.max_memory_reserved() if state.device.name == "gpu" else machine.peak_memory()
        logger.log_metrics({"memory/predicted_peak_bytes": self.predicted, "memory/measured_peak_bytes": measured})

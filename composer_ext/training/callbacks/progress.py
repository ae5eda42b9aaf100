"""Show training's progress."""

import math
import time

from composer import Callback, Event, State
from composer.loggers import Logger
from composer.utils import create_interval_scheduler
from tqdm import tqdm

from composer_ext import progress
from composer_ext.parallel import compat


class Progress(Callback):
    """Where there is no bar, it logs `lines`: the first, the last, and one at each `interval` or every few seconds."""

    def __init__(self, lines: bool = True, interval: str | None = None) -> None:
        self.bar: tqdm | None = None
        self.is_shown = lines or progress.shows_bars()
        self.is_due = interval and create_interval_scheduler(
            interval, include_end_of_training=False, checkpoint_events=False
        )

    def fit_start(self, state: State, logger: Logger) -> None:
        self.started, self.start = time.monotonic(), state.timestamp
        if self.is_shown:
            seconds = math.inf if self.is_due else None
            self.bar = progress.reporting("", seconds=seconds, total=1, initial=compat.elapsed(state), smoothing=0)

    def batch_end(self, state: State, logger: Logger) -> None:
        if self.bar is None:
            return
        now, done, loss = state.timestamp, min(1, compat.elapsed(state)), state.total_loss_dict["loss/train/total"]
        speed = int(now.token - self.start.token) / (time.monotonic() - self.started)
        self.bar.desc = f"batch {int(now.batch)}, loss {loss:.3f}, {speed:,.0f} tokens/s"
        is_due = self.is_due(state, Event.BATCH_END) if self.is_due else now.batch == self.start.batch + 1
        if not self.bar.update(done - self.bar.n) and (is_due or done == 1):
            self.bar.refresh()

    def close(self, state: State, logger: Logger) -> None:
        if self.bar is not None:
            self.bar.close()

    fit_end = close

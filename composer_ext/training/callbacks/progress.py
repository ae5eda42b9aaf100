"""Show training's progress: a bar on a terminal, and a line now and then in a log."""

import logging
import sys
import time

from composer import Callback, Event, State
from composer.loggers import Logger
from composer.utils import create_interval_scheduler
from tqdm import tqdm

from composer_ext.parallel import compat

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 15


class Progress(Callback):
    """`interval` is the time between lines. By default there is one every few seconds."""

    def __init__(self, bar: bool = True, lines: bool = True, interval: str | None = None) -> None:
        self.bar: tqdm | None = None
        self.wants_bar, self.wants_lines = bar, lines
        self.is_due = create_interval_scheduler(interval, include_end_of_training=False) if interval else None

    def fit_start(self, state: State, logger: Logger) -> None:
        self.started = time.monotonic()
        self.last_line = 0.0
        self.done_at_start = compat.elapsed(state)
        self.tokens_at_start = int(state.timestamp.token)
        if self.wants_bar and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            self.bar = tqdm(total=1, initial=self.done_at_start, bar_format="{percentage:3.0f}% |{bar:20}| {desc}")

    def batch_end(self, state: State, logger: Logger) -> None:
        now = time.monotonic()
        done = compat.elapsed(state)  # As a fraction of the run.
        seconds = now - self.started
        seconds_left = seconds * (1 - done) / max(done - self.done_at_start, 1e-9)
        tokens_per_second = (int(state.timestamp.token) - self.tokens_at_start) / seconds
        text = (
            f"batch {int(state.timestamp.batch)}, loss {state.total_loss_dict['loss/train/total']:.3f}, "
            f"{tokens_per_second:,.0f} tokens/s, {tqdm.format_interval(seconds_left)} left"
        )
        if self.bar is not None:
            self.bar.n = done
            self.bar.set_description_str(text)
            return
        due = self.is_due(state, Event.BATCH_END) if self.is_due else now - self.last_line >= _SECONDS_BETWEEN_LINES
        if self.wants_lines and (due or done == 1):
            log.info("%3.0f%%  %s", 100 * done, text)
            self.last_line = now

    def close(self, state: State, logger: Logger) -> None:
        if self.bar is not None:
            self.bar.close()

    fit_end = close

"""A `max_duration` that is a time: some steps on a model that is then dropped show how many batches fit into it."""

import bisect
import logging
import re
import statistics
import time
from collections.abc import Callable

import numpy as np
from composer import Callback, DataSpec, State
from composer.loggers import Logger
from composer.models import HuggingFaceModel

from composer_ext.parallel import collectives
from composer_ext.parallel.runtime import Runtime
from composer_ext.planning import timing
from composer_ext.planning.plan import Plan
from composer_ext.runs.folder import RunFolder
from composer_ext.training import learning_rate
from composer_ext.training.trainer import run_trial

log = logging.getLogger(__name__)

_SHARE = 0.05  # Of the time, which the trial may take.
_FEWEST_STEPS = 3  # The first is not timed, since it allocates and compiles.
_MOST_SECONDS, MOST_STEPS = 120, 1000


class _Stopwatch(Callback):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.ends: list[float] = []
        self.tokens: list[int] = []

    def fit_start(self, state: State, logger: Logger) -> None:
        self.started = collectives.on_first_rank(time.monotonic)

    def batch_end(self, state: State, logger: Logger) -> None:
        self.ends.append(collectives.on_first_rank(time.monotonic))
        self.tokens.append(int(state.timestamp.token))
        if len(self.ends) >= _FEWEST_STEPS and self.ends[-1] - self.ends[0] >= self.seconds:
            state.stop_training()


class Pace:
    """The time counts from when this is made. All ranks must call each method, and get the same results."""

    def __init__(self, plan: Plan, seconds: float) -> None:
        self.plan, self.seconds = plan, seconds
        self.started = collectives.on_first_rank(time.monotonic)
        self.each_batch = self._saving()  # A caller adds whatever else each batch will cost.
        self.each_trainer = timing.saving_seconds(plan.estimate.work)

    def time_steps(
        self,
        runtime: Runtime,
        folder: RunFolder,
        model: HuggingFaceModel,
        batches: DataSpec,
        batch_tokens: float | None = None,
        most_steps: int = MOST_STEPS,
    ) -> None:
        """This spoils the model. Where batches differ in size, `batch_tokens` is their mean."""
        log.info("Timing some steps.")
        began = collectives.on_first_rank(time.monotonic)
        watch = _Stopwatch(min(_SHARE * self.seconds, _MOST_SECONDS))
        run_trial(self.plan, runtime, folder, model, batches, learning_rate.RATES[0], watch, most_steps)
        seconds = np.diff(watch.ends) * (batch_tokens / np.diff(watch.tokens) if batch_tokens else 1)
        self.each_batch += statistics.median_low(seconds.tolist())  # A step may compile again, for a new shape.
        self.each_trainer += watch.started - began  # A real one takes as long to start.

    def spent(self) -> float:
        return collectives.on_first_rank(time.monotonic) - self.started

    def batches(self, trainers: int = 1, besides: Callable[[int], float] = lambda batches: 0) -> int:
        """`besides` gives the seconds of any other work that so many batches need."""
        spent = self.spent()
        left = self.seconds - spent - trainers * self.each_trainer
        counts = range(1, int(left / self.each_batch) + 1)
        batches = bisect.bisect(counts, left, key=lambda count: count * self.each_batch + besides(count))
        if batches < 1:
            log.warning("max_duration: getting ready took %.0f s, which leaves no time. One batch is trained.", spent)
        return max(1, batches)

    def _saving(self) -> float:
        """Return the seconds of a save, shared among the batches between two."""
        interval = re.fullmatch(r"(\d+)ba", self.plan.job.config.save_interval)
        return timing.saving_seconds(self.plan.estimate.work) / int(interval[1]) if interval else 0.0

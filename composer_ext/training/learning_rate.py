"""`optimizer.lr: auto`: a range test (after Smith, arXiv 1506.01186) on a copy of the model, which is then dropped."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from composer import Callback, DataSpec, State
from composer.loggers import Logger
from composer.models import HuggingFaceModel

from composer_ext.data.batching.order import Stretch
from composer_ext.loading.data import Data
from composer_ext.models.labels import predicting
from composer_ext.parallel import collectives
from composer_ext.parallel.runtime import Runtime
from composer_ext.planning.plan import Plan
from composer_ext.runs.folder import RunFolder
from composer_ext.training.trainer import run_trial

log = logging.getLogger(__name__)

RATES = tuple(float(f"{first}e{power}") for power in range(-6, 0) for first in (1, 3))
_TOLERANCE = 0.01  # A step does harm if it leaves the loss this share above the lowest so far.
_NOISE = 0.003  # In nats. Rounding to 16 bits alone can move a loss by more than that share of a small one.
_SHORT_RUN, _MOST_TIMES = 50, 8  # In batches; and of the rate that was found.


def chosen_rate(losses: Sequence[float]) -> float:
    """Return the last rate that did no harm. `losses` are from the start, and after a step at each rate in turn."""
    harmless = next((step for step in range(len(losses) - 1) if did_harm(losses[: step + 2])), len(losses) - 1)
    return RATES[max(harmless - 1, 0)]


def for_recovery(rate: float, batches: float) -> float:
    """One step shows what does no harm at once. A cut model has far to go, and a longer run has time to settle."""
    return float(f"{rate * min(max(1, batches / _SHORT_RUN), _MOST_TIMES):.1e}")


def did_harm(losses: Sequence[float]) -> bool:
    lowest = min(losses[:-1])
    return not losses[-1] <= lowest + max(_TOLERANCE * lowest, _NOISE)


class LearningRateFinder(Callback):
    """Takes one step at each rate, and after each measures the loss on a training batch that it never trains on."""

    def __init__(self, batches: DataSpec, microbatch_size: int) -> None:
        batch = next(iter(batches.dataloader))
        self.microbatches = batches.split_batch(batch, microbatch_size)
        self.losses: list[float] = []

    def fit_start(self, state: State, logger: Logger) -> None:
        # A group of `optimizer.param_groups` that has a rate of its own keeps it.
        self.groups = [group for group in state.optimizers[0].param_groups if group["lr"] == RATES[0]]
        self.losses.append(self._loss(state))

    def batch_start(self, state: State, logger: Logger) -> None:
        for group in self.groups:
            group["lr"] = group["initial_lr"] = RATES[len(self.losses) - 1]

    def batch_end(self, state: State, logger: Logger) -> None:
        self.losses.append(self._loss(state))
        log.info("After a step at %.0e, the loss is %.3f.", RATES[len(self.losses) - 2], self.losses[-1])
        if did_harm(self.losses):
            state.stop_training()

    @torch.no_grad()
    def _loss(self, state: State) -> float:
        model = next(module for module in state.model.modules() if isinstance(module, HuggingFaceModel))
        sums = torch.zeros(2, dtype=torch.float64)
        state.model.eval()
        for microbatch in self.microbatches:
            batch: Any = state.device.batch_to_device({**microbatch, "with_teacher": True})
            loss, tokens = model.loss(state.model(batch), batch), len(predicting(batch["labels"]))
            if tokens:
                sums += torch.tensor([float(loss["total"] if isinstance(loss, dict) else loss) * tokens, tokens])
        state.model.train()
        total, count = collectives.sum_over_ranks(sums).tolist()
        return round(total / count, 4) if math.isfinite(total) else math.inf


def stretches(seed: int) -> tuple[Stretch, Stretch]:
    """Return the batch that judges the steps, and those to take them on."""
    return Stretch(f"judging/{seed}", range(1)), Stretch(f"probing/{seed}", range(len(RATES)))


def find(plan: Plan, runtime: Runtime, folder: RunFolder, data: Data, model: HuggingFaceModel) -> float:
    """This spoils the model. All ranks must call it, and the result does not depend on their number."""
    log.info("Finding a learning rate.")
    judging, stepping = (data.training(plan.microbatch_size, each.seed) for each in stretches(data.config.seed))
    finder = LearningRateFinder(judging, plan.microbatch_size)
    run_trial(plan, runtime, folder, model, stepping, RATES[0], finder, len(RATES))
    return chosen_rate(finder.losses)

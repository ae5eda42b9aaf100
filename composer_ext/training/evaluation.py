"""Held-out loss of a model outside any Trainer."""

import itertools
import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from composer import Evaluator
from transformers import PreTrainedModel

from composer_ext.config.job import Job
from composer_ext.errors import DivergedError
from composer_ext.parallel import collectives
from composer_ext.training.frozen import FrozenModels
from composer_ext.training.model import summed_losses
from composer_ext.training.record import MeasuredModel
from composer_ext.training.run_data import Data
from composer_ext.training.runtime import Runtime


class _Totals(NamedTuple):
    loss: dict[str, float]  # By domain.
    tokens: int


def measure(
    model: PreTrainedModel, evaluators: Mapping[str, Evaluator], runtime: Runtime, most_batches: int = -1
) -> MeasuredModel:
    """Return the model's size and its loss by domain, over `most_batches` of each domain or all of them."""
    return MeasuredModel(
        parameters=model.num_parameters(), loss=_evaluate(model, evaluators, runtime, most_batches).loss
    )


def require_finite_losses(model: str, losses: Mapping[str, float]) -> None:
    for domain, loss in losses.items():
        if not math.isfinite(loss):
            raise DivergedError(
                f"{model} is broken, or overflows in this precision: its loss on {domain} is not finite."
            )


def measure_job(job: Job) -> dict[str, Any]:
    """Measure the job's model on the job's held-out data, and time it."""
    runtime = Runtime.start(job.precision, job.config.dist_timeout)
    evaluators = Data(job).held_out
    model = FrozenModels(job, runtime).load(job.config.source)
    first_domain = dict(itertools.islice(evaluators.items(), 1))
    _evaluate(model, first_domain, runtime, most_batches=1)  # The first call pays for warming up.
    started = time.perf_counter()
    totals = _evaluate(model, evaluators, runtime, most_batches=-1)
    speed = totals.tokens / (time.perf_counter() - started)
    return {"parameters": model.num_parameters(), "loss": totals.loss, "tokens_per_second": round(speed, 1)}


@torch.no_grad()
def _evaluate(
    model: PreTrainedModel, evaluators: Mapping[str, Evaluator], runtime: Runtime, most_batches: int
) -> _Totals:
    losses, all_tokens = {}, 0
    for domain, evaluator in evaluators.items():
        sums = torch.zeros(3, dtype=torch.float64)
        for batch in itertools.islice(evaluator.dataloader.dataloader, None if most_batches < 0 else most_batches):
            microbatches = batch if isinstance(batch, list) else [batch]  # Examples come already divided.
            for microbatch in microbatches:
                with runtime.autocast():
                    sums += summed_losses(model, runtime.composer_device.batch_to_device(microbatch)).cpu()
        _, cross_entropy, tokens = collectives.sum_over_ranks(sums).tolist()
        losses[domain] = cross_entropy / tokens
        all_tokens += int(tokens)
    return _Totals(losses, all_tokens)

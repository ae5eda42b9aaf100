"""Held-out loss of a model outside any Trainer."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

import torch
from composer import Evaluator
from transformers import PreTrainedModel

from composer_ext.config.checks import Job
from composer_ext.parallel import collectives
from composer_ext.recipes.data import Data
from composer_ext.recipes.model import summed_losses
from composer_ext.recipes.runtime import Runtime


@torch.no_grad()
def measure(
    model: PreTrainedModel, evaluators: Mapping[str, Evaluator], runtime: Runtime, most_batches: int = -1
) -> dict[str, Any]:
    """Return the model's `parameters`, its `loss` by domain, and the `tokens_per_second` that it took."""
    losses, tokens, started = {}, 0.0, time.perf_counter()
    for name, evaluator in evaluators.items():
        totals = torch.zeros(3, dtype=torch.float64)
        for batch in itertools.islice(evaluator.dataloader.dataloader, None if most_batches < 0 else most_batches):
            for part in batch if isinstance(batch, list) else [batch]:
                with runtime.autocast():
                    totals += summed_losses(model, runtime.composer_device.batch_to_device(part)).cpu()
        _, loss, count = collectives.sum_over_ranks(totals).tolist()
        losses[name], tokens = loss / count, tokens + count
    speed = tokens / (time.perf_counter() - started)
    return {"parameters": model.num_parameters(), "loss": losses, "tokens_per_second": round(speed, 1)}


def measure_job(job: Job) -> dict[str, Any]:
    """Measure the job's model on the job's held-out data."""
    config = job.config
    runtime = Runtime.start(job.precision, config.dist_timeout)
    evaluators = Data(job).held_out()
    model = runtime.load_frozen(config.source, config.model, sharded=False)
    measure(model, dict(list(evaluators.items())[:1]), runtime, most_batches=1)  # The first call pays for warming up.
    return measure(model, evaluators, runtime)

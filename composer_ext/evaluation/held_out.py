"""Held-out loss of a model outside any Trainer."""

import itertools
import math
from collections.abc import Mapping

import torch
from composer import Evaluator
from transformers import PreTrainedModel

from composer_ext.errors import DivergedError
from composer_ext.models import wrappers
from composer_ext.objectives.causal_lm import summed_losses
from composer_ext.parallel import collectives
from composer_ext.parallel.runtime import Runtime
from composer_ext.progress import reporting
from composer_ext.runs.record import MeasuredModel


def measure(
    model: PreTrainedModel, evaluators: Mapping[str, Evaluator], runtime: Runtime, most_batches: int = -1
) -> MeasuredModel:
    """Return the model's size and its loss by domain, over `most_batches` of each domain or all of them."""
    return MeasuredModel(**wrappers.sizes(model), loss=_evaluate(model, evaluators, runtime, most_batches))


def require_finite_losses(model: str, losses: Mapping[str, float]) -> None:
    for domain, loss in losses.items():
        if not math.isfinite(loss):
            raise DivergedError(
                f"{model} is broken, or overflows in this precision: its loss on {domain} is not finite."
            )


@torch.no_grad()
def _evaluate(
    model: PreTrainedModel, evaluators: Mapping[str, Evaluator], runtime: Runtime, most_batches: int
) -> dict[str, float]:
    losses = {}
    for domain, evaluator in reporting("measuring", evaluators.items()):
        sums = torch.zeros(3, dtype=torch.float64)
        for batch in itertools.islice(evaluator.dataloader.dataloader, None if most_batches < 0 else most_batches):
            microbatches = batch if isinstance(batch, list) else [batch]  # Examples come already divided.
            for microbatch in microbatches:
                with runtime.autocast():
                    sums += summed_losses(model, runtime.composer_device.batch_to_device(microbatch)).cpu()
        _, cross_entropy, tokens = collectives.sum_over_ranks(sums).tolist()
        losses[domain] = cross_entropy / tokens
    return losses

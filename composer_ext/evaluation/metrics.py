"""How closely models follow the first of them on held-out data, and how fast each reads it."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from composer import Evaluator
from torch import Tensor
from transformers import PreTrainedModel

from composer_ext.memory.head import logits_of
from composer_ext.memory.loss import Logits, chunks, log_probabilities
from composer_ext.models.labels import next_tokens, predicting
from composer_ext.objectives.causal_lm import inputs_of
from composer_ext.parallel import collectives
from composer_ext.parallel.runtime import Runtime
from composer_ext.progress import reporting

_MOST_BYTES = 1 << 30  # Of the first model's outputs, on each rank. Batches beyond them are not compared.


class HeldOutMetrics(NamedTuple):
    loss: dict[str, float]  # By domain.
    tokens_per_second: float  # Of the fastest batch, on one rank.
    # Against the first model, as means over the domains.
    kl: float | None = None
    agreement: float | None = None
    loss_gap_error: float | None = None  # The standard error of the difference in loss.


class _Batch(NamedTuple):
    """What one model made of one batch. The last two have a number for each row."""

    logits: Logits | None  # Of the labelled tokens.
    losses: Tensor
    tokens: Tensor


class HeldOutComparison:
    """Only the first model's last hidden states and its output layer are kept, so no two models are held at once."""

    def __init__(self, evaluators: Mapping[str, Evaluator], runtime: Runtime, most_batches: int = -1) -> None:
        self.evaluators, self.runtime = evaluators, runtime
        self.most_batches = None if most_batches < 0 else most_batches
        self.first: dict[str, list[_Batch]] | None = None
        self.takes_first = True
        self._kept_bytes = 0
        self._head: Logits | None = None  # An offloaded model has a new copy of it for each batch.

    @torch.no_grad()
    def add(self, model: PreTrainedModel) -> HeldOutMetrics:
        """All ranks must call this."""
        first, is_first = self.first, self.first is None and self.takes_first
        seen: dict[str, list[_Batch]] = {}
        losses, against_first, speeds = {}, [], []
        for domain, evaluator in reporting("measuring", self.evaluators.items()):
            seen[domain], sums = [], torch.zeros(3, dtype=torch.float64)
            for number, batch in enumerate(self.microbatches(evaluator)):
                started = time.perf_counter()
                result = self._run(model, batch)
                speeds.append(batch["input_ids"].numel() / (time.perf_counter() - started))
                if first is not None:
                    sums += self._divergence(result.logits, first[domain][number].logits)
                seen[domain].append(result._replace(logits=self._to_keep(result.logits) if is_first else None))
            totals = torch.tensor([[float(batch.losses.sum()), float(batch.tokens.sum())] for batch in seen[domain]])
            loss, tokens = collectives.sum_over_ranks(totals.double().view(-1, 2).sum(0))
            losses[domain] = float(loss / tokens)
            if first is not None:
                kl, agreeing, compared = collectives.sum_over_ranks(sums)
                against_first.append([kl / compared, agreeing / compared, _gap_variance(seen[domain], first[domain])])

        speed = max(speeds, default=0.0)  # The others paid for warming up, or for a busy machine.
        if is_first:
            self.first = seen
        if not against_first:
            return HeldOutMetrics(losses, speed)
        kl, agreement, variance = torch.tensor(against_first).mean(0).tolist()
        figures = (kl, agreement, math.sqrt(variance / len(against_first)))
        return HeldOutMetrics(losses, speed, *(figure if math.isfinite(figure) else None for figure in figures))

    def microbatches(self, evaluator: Evaluator) -> Iterator[dict[str, Any]]:
        for batch in itertools.islice(evaluator.dataloader.dataloader, self.most_batches):
            for microbatch in batch if isinstance(batch, list) else [batch]:  # Examples come already divided.
                yield self.runtime.composer_device.batch_to_device(microbatch)

    def _run(self, model: PreTrainedModel, batch: Mapping[str, Any]) -> _Batch:
        labels, labelled = next_tokens(batch["labels"]), predicting(batch["labels"])
        rows, width = batch["labels"].shape
        with self.runtime.autocast():
            logits = logits_of(model, inputs_of(model, batch))
            losses = -log_probabilities(logits, labels, labelled).view(rows, width).sum(1)
        tokens = torch.bincount(labelled // width, minlength=rows)
        return _Batch(logits._replace(hidden=logits.hidden[labelled]), losses.double().cpu(), tokens.double().cpu())

    def _to_keep(self, logits: Logits | None) -> Logits | None:
        assert logits is not None
        self._kept_bytes += logits.hidden.nbytes
        self._head = self._head or logits
        return self._head._replace(hidden=logits.hidden.cpu()) if self._kept_bytes <= _MOST_BYTES else None

    def _divergence(self, logits: Logits | None, first: Logits | None) -> Tensor:
        """Return the summed KL from the first model, the tokens on whose successor both agree, and all tokens."""
        sums = torch.zeros(3, device=self.runtime.device)
        if logits is not None and first is not None:
            first = first._replace(hidden=first.hidden.to(self.runtime.device))
            shared = min(logits.vocabulary, first.vocabulary)
            for rows in chunks(logits, torch.arange(len(logits.hidden), device=self.runtime.device)):
                with self.runtime.autocast():
                    log_p, log_q = (each.rows(rows)[:, :shared].float().log_softmax(-1) for each in (logits, first))
                sums[0] += (log_q.exp() * (log_q - log_p)).sum()
                sums[1] += (log_p.argmax(1) == log_q.argmax(1)).sum()
                sums[2] += len(rows)
        return sums.double().cpu()


def _gap_variance(batches: list[_Batch], first: list[_Batch]) -> float:
    """Return the variance of the difference in mean loss, with sequences as the independent draws."""
    own = [(batch.losses - other.losses, batch.tokens) for batch, other in zip(batches, first, strict=True)]
    gaps, tokens = (torch.cat(column) for column in zip(*itertools.chain(*collectives.gather(own)), strict=True))
    count = (tokens > 0).sum()
    residuals = gaps - tokens * gaps.sum() / tokens.sum()
    return float(residuals.square().sum() / tokens.sum() ** 2 * count / (count - 1))

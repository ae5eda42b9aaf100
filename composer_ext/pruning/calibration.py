"""Sample text for ranking and refitting, and a way to run it through a model one layer at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from composer_ext.errors import DataError
from composer_ext.parallel import collectives
from composer_ext.pruning.parts import Parts

_BATCH_TOKENS = 1024


class WeightedBatch(NamedTuple):
    ids: Tensor
    weight: float


@dataclass(frozen=True)
class Calibration:
    """Rows of token ids, in batches that do not depend on the number of ranks, so that no result does either."""

    batches: list[Tensor]
    shared: bool  # Whether the ranks divide the batches between them.

    @classmethod
    def of(cls, samples: Tensor | Iterable[Tensor | Mapping[str, Tensor]], shared: bool = False) -> "Calibration":
        """Take batches of token ids, alone or as `input_ids`, and pack them into full rows without padding."""
        runs, length = [], 0
        batches = [samples] if isinstance(samples, Tensor | Mapping) else samples
        for sample in batches:
            ids = sample if isinstance(sample, Tensor) else sample["input_ids"]
            mask = None if isinstance(sample, Tensor) else sample.get("attention_mask")
            runs.append((ids if mask is None else ids[mask.bool()]).flatten().cpu())
            length = max(length, ids.shape[-1])
        tokens = torch.cat(runs) if runs else torch.empty(0)
        length = min(length, len(tokens))
        if length < 2:
            raise DataError("calibration: it needs sequences of at least two tokens.")
        rows = tokens[: len(tokens) // length * length].view(-1, length).long()
        return cls(list(rows.split(max(1, _BATCH_TOKENS // length))), shared)

    # Ranking and comparing settle on a small part of the text. Only the refit gains from all of it.
    def for_ranking(self) -> "Calibration":
        return self._first(len(self.batches) // 4)

    def for_measuring(self) -> "Calibration":
        return self._first(len(self.batches) // 24)

    def _first(self, batches: int) -> "Calibration":
        return Calibration(self.batches[: max(1, batches)], self.shared)

    def on_this_rank(self, device: torch.device) -> list[WeightedBatch]:
        """Return this rank's batches. A sharded model needs as many calls on every rank, so a rank that is one short
        repeats a row, with weight 0."""
        rank, ranks = (collectives.rank(), collectives.world_size()) if self.shared else (0, 1)
        batches = [WeightedBatch(ids.to(device), 1.0) for ids in self.batches[rank::ranks]]
        if len(batches) < math.ceil(len(self.batches) / ranks):
            batches.append(WeightedBatch(self.batches[0][:1].to(device), 0.0))
        return batches

    def total(self, tensor: Tensor) -> Tensor:
        return collectives.sum_over_ranks(tensor) if self.shared else tensor


def layer_arguments(parts: Parts, ids: Tensor) -> list[dict[str, Any]]:
    """Return what the model passes to each layer besides the hidden states, in a form that fits any batch size.

    Layers that differ in their window get different masks.
    """
    arguments: list[dict[str, Any]] = []
    with ExitStack() as hooks:
        for layer in parts.layers:
            hook = layer.module.register_forward_pre_hook(
                lambda _, __, given: arguments.append(given), with_kwargs=True
            )
            hooks.enter_context(hook)
        parts.model.base_model(ids[:1], use_cache=False)
    return arguments


@contextmanager
def recording(*modules: nn.Module) -> Iterator[dict[nn.Module, Tensor]]:
    """Yield a dict that holds each module's latest output."""
    outputs: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda m, _, output: outputs.update({m: output})))
        yield outputs

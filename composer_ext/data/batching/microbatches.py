"""Lay examples of unequal lengths out in microbatches. The layout changes the speed, and never the gradient."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from composer import DataSpec
from torch import Tensor
from torch.utils.data import DataLoader

from composer_ext.data.batching.loaders import Batch, HeldOutRows, TrainingRows
from composer_ext.data.batching.order import SampleOrder
from composer_ext.data.tokenizing.examples import Example
from composer_ext.models.labels import IGNORE, predicting
from composer_ext.parallel import collectives

_MOST_PADDING = 0.15  # Of a microbatch's tokens, when it is filled by tokens and not by rows.
_MOST_IN_ATTENTION = 1.5  # Times the tokens of a packed microbatch. Only attention pads its examples.
# On a GPU, one more microbatch costs about as much as this many tokens, in launches and in passes over the weights.
FREE_PADDING_ON_GPU = 1024


@dataclass(frozen=True)
class Layout:
    """A microbatch holds `rows` rows of up to `length` tokens; or, if `flexible`, as many tokens in shorter rows.

    With `packing`, it holds as many tokens in one row.
    """

    length: int
    rows: int
    flexible: bool = False
    packing: bool = False
    free_padding: int = 0  # Tokens of padding that a flexible microbatch may have, whatever share they are.

    def divide(self, lengths: Sequence[int]) -> list[list[list[int]]]:
        """Return microbatches of rows of positions in `lengths`, which is sorted with the longest first."""
        microbatches: list[list[list[int]]] = []
        first = 0  # The position at which the last microbatch begins.
        for position in range(len(lengths)):
            if not microbatches or not self._fits(lengths[first : position + 1]):
                microbatches.append([])
                first = position
            microbatches[-1].append([position])
        if self.packing:
            return [[[position for (position,) in rows]] for rows in microbatches]
        return microbatches

    def _fits(self, lengths: Sequence[int]) -> bool:
        if self.packing:
            tokens = self.rows * self.length
            return sum(lengths) <= tokens and len(lengths) * lengths[0] <= _MOST_IN_ATTENTION * tokens
        if not self.flexible:
            return len(lengths) <= self.rows
        padded = len(lengths) * lengths[0]
        is_dense = sum(lengths) >= (1 - _MOST_PADDING) * padded or padded - sum(lengths) <= self.free_padding
        return padded <= self.rows * self.length and is_dense


def collate(samples: Sequence[Sequence[Example | np.ndarray]]) -> Batch:
    """Pad on the right, where a causal model cannot see it, so that no mask is needed.

    The batch's `lengths` lists the lengths of each row's examples, padded with zeros. Given no rows, the batch has one
    row without labels, which adds nothing to the loss. If any example has them, `is_own` marks the
    student's own tokens, and `avoided` has those to make less likely, laid out as the labels are.
    """
    rows = [[Example.from_sample(sample) for sample in row] for row in samples]
    width = max((sum(len(example.ids) for example in row) for row in rows), default=0) or 2
    ids = torch.zeros(max(1, len(rows)), width, dtype=torch.long)
    labels = torch.full_like(ids, IGNORE)
    lengths = torch.zeros(len(ids), max(map(len, rows), default=1), dtype=torch.long)
    is_own, avoided = torch.zeros_like(ids, dtype=torch.bool), labels.clone()
    for number, row in enumerate(rows):
        start = 0
        for place, example in enumerate(row):
            stop = start + len(example.ids)
            ids[number, start:stop] = torch.from_numpy(example.ids)
            labels[number, start:stop] = ids[number, start:stop].where(torch.from_numpy(example.is_answer), IGNORE)
            lengths[number, place] = len(example.ids)
            if example.own or example.avoided:
                is_own[number, stop - example.own : stop] = True
                avoided[number, start:][list(example.avoided)] = torch.tensor([*example.avoided.values()]).long()
            start = stop
    counts = {"samples": sum(map(len, rows)), "tokens": int(lengths.sum())}
    batch = {"input_ids": ids, "labels": labels, "lengths": lengths, "predicting": predicting(labels), **counts}
    if any(example.own or example.avoided for row in rows for example in row):
        batch |= {"is_own": is_own, "avoided": avoided}
    return {**batch, **_places(lengths[0])} if lengths.shape[1] > 1 else batch


def _places(lengths: Tensor) -> dict[str, Tensor]:
    """Say where the examples of a packed row are.

    `by_example` picks its tokens as [examples, longest], in which each example's last token repeats to pad it.
    `in_row` picks the row back from that, flattened.
    """
    positions = torch.arange(int(lengths.max()))
    is_token = positions < lengths[:, None]
    return {
        "position_ids": positions.expand_as(is_token)[is_token][None],
        "by_example": (lengths.cumsum(0) - lengths)[:, None] + positions.minimum(lengths[:, None] - 1),
        "in_row": is_token.flatten().nonzero()[:, 0],
    }


class TrainingExamples(TrainingRows):
    """Yields each batch as this rank's list of microbatches. All ranks get as many, which FSDP needs."""

    def __init__(
        self,
        order: SampleOrder,
        batch_size: int,
        layout: Layout,
        length_of: Callable[[Any], int] = lambda sample: len(Example.from_sample(sample).ids),
        join: Callable[[Sequence[list[Any]]], Batch] = collate,
    ) -> None:
        super().__init__(order, batch_size, whole_batches=False)
        self.layout = layout
        self.length_of = length_of
        self.join = join

    def __len__(self) -> int:
        return self.batches_per_epoch

    def __iter__(self) -> Iterator[Any]:
        rank, world_size = collectives.rank(), collectives.world_size()
        for drawn in self.global_batches():
            examples = sorted((rows[index] for rows, index in drawn), key=self.length_of, reverse=True)
            lengths = [self.length_of(example) for example in examples]
            layouts = [self.layout.divide(lengths[other::world_size]) for other in range(world_size)]
            local_examples = examples[rank::world_size]
            microbatches = []
            for microbatch in layouts[rank]:
                rows = [[local_examples[position] for position in row] for row in microbatch]
                microbatches.append(self.join(rows))
            most_microbatches = max(len(layout) for layout in layouts)
            while len(microbatches) < most_microbatches:
                microbatches.append(self.join([]))
            yield microbatches


class HeldOutExamples(HeldOutRows):
    def __len__(self) -> int:
        return math.ceil(super().__len__() / self.device_batch_size)

    def __iter__(self) -> Iterator[Any]:
        local_samples = self.samples[collectives.rank() :: collectives.world_size()]
        examples = [Example.from_sample(rows[index]) for rows, index in local_samples]
        examples.sort(key=lambda example: len(example.ids), reverse=True)
        size = self.device_batch_size
        for number in range(len(self)):
            rows = [[example] for example in examples[number * size : (number + 1) * size]]
            yield [collate(rows)]


def data_spec(batches: TrainingExamples | HeldOutExamples, paired: bool = False) -> DataSpec:
    """If `paired`, two rows make one sample, and Composer weighs microbatches by those and not by their tokens."""

    def total(batch: Batch | list[Batch], count: Callable[[Batch], int]) -> int:
        return sum(map(count, batch if isinstance(batch, list) else [batch]))

    def samples(batch: Batch | list[Batch]) -> int:
        examples = total(batch, lambda part: part["samples"])
        return examples // 2 if paired else examples

    def tokens(batch: Batch | list[Batch]) -> dict[str, int]:
        weight = samples(batch) if paired else total(batch, lambda part: len(part["predicting"]))
        return {"total": total(batch, lambda part: part["tokens"]), "loss_generating": weight}

    return DataSpec(
        DataLoader(batches, batch_size=None, generator=torch.Generator()),
        split_batch=lambda batch, size: batch,
        get_num_samples_in_batch=samples,
        get_num_tokens_in_batch=tokens,
    )

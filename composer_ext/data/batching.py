"""Lay examples of unequal lengths out in microbatches. The layout changes the speed, and never the gradient."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from composer import DataSpec
from torch import Tensor
from torch.utils.data import DataLoader

from composer_ext.data.examples import Example
from composer_ext.data.loaders import Batch, HeldOutRows, TrainingRows
from composer_ext.data.order import SampleOrder
from composer_ext.models.labels import IGNORE
from composer_ext.parallel import collectives

Row = list[Example]
_MOST_PADDING = 0.15  # Of a microbatch's tokens, when it is filled by tokens and not by rows.


@dataclass(frozen=True)
class Layout:
    """A microbatch holds `rows` rows of up to `length` tokens; or, if `flexible`, as many tokens in shorter rows."""

    length: int
    rows: int
    flexible: bool = False
    packing: bool = False

    def divide(self, lengths: Sequence[int]) -> list[list[list[int]]]:
        """Return microbatches of rows of positions in `lengths`, which is sorted with the longest first."""
        if self.packing:
            rows: list[list[int]] = []
            room: list[int] = []
            for position, length in enumerate(lengths):
                row = next((row for row, left in enumerate(room) if length <= left), len(room))
                if row == len(room):
                    rows.append([])
                    room.append(self.length)
                rows[row].append(position)
                room[row] -= length
            return [rows[first : first + self.rows] for first in range(0, len(rows), self.rows)]
        microbatches: list[list[list[int]]] = []
        for position in range(len(lengths)):
            if not microbatches or not self._fits(lengths[position - len(microbatches[-1]) : position + 1]):
                microbatches.append([])
            microbatches[-1].append([position])
        return microbatches

    def _fits(self, lengths: Sequence[int]) -> bool:
        if not self.flexible:
            return len(lengths) <= self.rows
        padded = len(lengths) * lengths[0]
        return padded <= self.rows * self.length and sum(lengths) >= (1 - _MOST_PADDING) * padded


def collate(rows: Sequence[Row]) -> Batch:
    """Pad on the right, where a causal model cannot see it, so that no mask is needed.

    `lengths` has those of the examples in each row, and zeros after them. With no rows, return one that weighs nothing.
    """
    width = max((sum(len(example.ids) for example in row) for row in rows), default=2)
    ids = torch.zeros(max(1, len(rows)), width, dtype=torch.long)
    labels = torch.full_like(ids, IGNORE)
    lengths = torch.zeros(len(ids), max(map(len, rows), default=1), dtype=torch.long)
    for number, row in enumerate(rows):
        start = 0
        for place, example in enumerate(row):
            span = slice(start, start := start + len(example.ids))
            ids[number, span], lengths[number, place] = torch.from_numpy(example.ids), len(example.ids)
            labels[number, span] = ids[number, span].where(torch.from_numpy(example.is_answer), IGNORE)
    return {"input_ids": ids, "labels": labels, "lengths": lengths}


def packed_inputs(lengths: Tensor, width: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the mask and the positions with which each example of a packed row sees only itself."""
    places = torch.arange(width, device=lengths.device)
    ends = lengths.cumsum(1)[:, None, :]
    starts = (ends * (ends <= places[:, None])).amax(2)  # [rows, width]: where each token's example begins.
    sees = (places <= places[:, None]) & (places >= starts[:, :, None])
    mask = torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)
    return {"attention_mask": mask[:, None], "position_ids": places - starts}


class TrainingExamples(TrainingRows):
    """Yields each batch as this rank's list of microbatches. All ranks get as many, which FSDP needs."""

    def __init__(
        self,
        order: SampleOrder,
        batch_size: int,
        layout: Layout,
        length_of: Callable[[Any], int] = lambda example: len(example.ids),
        join: Callable[[Sequence[list[Any]]], Batch] = collate,
    ) -> None:
        super().__init__(order, batch_size, whole_batches=False)
        self.layout, self.length_of, self.join = layout, length_of, join

    def __len__(self) -> int:
        return self.batches_per_epoch

    def __iter__(self) -> Iterator[Any]:
        ranks = collectives.world_size()
        for drawn in self.global_batches():
            items = sorted((rows[index] for rows, index in drawn), key=self.length_of, reverse=True)
            layouts = [self.layout.divide(list(map(self.length_of, items[rank::ranks]))) for rank in range(ranks)]
            mine, own = items[collectives.rank() :: ranks], layouts[collectives.rank()]
            own += [[]] * (max(map(len, layouts)) - len(own))
            yield [self.join([[mine[position] for position in row] for row in rows]) for rows in own]


class HeldOutExamples(HeldOutRows):
    def __len__(self) -> int:
        return -(-super().__len__() // self.device_batch_size)

    def __iter__(self) -> Iterator[Any]:
        mine = [rows[index] for rows, index in self.samples[collectives.rank() :: collectives.world_size()]]
        mine.sort(key=lambda example: len(example.ids), reverse=True)
        size = self.device_batch_size
        for number in range(len(self)):
            yield [collate([[example] for example in mine[number * size : (number + 1) * size]])]


def data_spec(batches: TrainingExamples | HeldOutExamples, paired: bool = False) -> DataSpec:
    """If `paired`, two rows make one sample, and Composer weighs microbatches by those and not by their tokens."""

    def total(batch: Batch | list[Batch], count: Callable[[Batch], Tensor]) -> int:
        return sum(int(count(part).sum()) for part in (batch if isinstance(batch, list) else [batch]))

    def samples(batch: Batch | list[Batch]) -> int:
        return total(batch, lambda part: part["lengths"] > 0) // (1 + paired)

    def tokens(batch: Batch | list[Batch]) -> dict[str, int]:
        weight = samples(batch) if paired else total(batch, lambda part: part["labels"][:, 1:] != IGNORE)
        return {"total": total(batch, lambda part: part["lengths"]), "loss_generating": weight}

    return DataSpec(
        DataLoader(batches, batch_size=None, generator=torch.Generator()),
        split_batch=lambda batch, size: batch,
        get_num_samples_in_batch=samples,
        get_num_tokens_in_batch=tokens,
    )

"""Batches for Composer. Where the ranks do not divide a batch evenly, rows without labels fill it up."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from composer import DataSpec
from torch.utils.data import DataLoader, IterableDataset

from composer_ext.data.batching.order import SampleOrder
from composer_ext.data.tokenizing.samples import Samples
from composer_ext.errors import CheckpointError
from composer_ext.models.labels import IGNORE, predicting
from composer_ext.parallel import collectives

# Besides its tensors, a microbatch has what the host has worked out: `samples`, `tokens` and the positions that are
# `predicting` a label. To count them on a GPU, the host would have to wait for it.
Batch = dict[str, Any]
_VERSION = 1


class _Rows(IterableDataset[Batch]):
    device_batch_size: int

    def _local_rows(self, samples: list[tuple[Samples, int]]) -> Iterator[Batch]:
        """Yield this rank's rows of one global batch."""
        for position in range(collectives.rank(), self._padded(len(samples)), collectives.world_size()):
            rows, index = samples[position % len(samples)]
            ids = torch.from_numpy(rows[index])
            is_padding = position >= len(samples)
            yield {"input_ids": ids, "labels": torch.full_like(ids, IGNORE) if is_padding else ids}

    def _padded(self, count: int) -> int:
        """Round `count` up to a multiple of the number of ranks."""
        world_size = collectives.world_size()
        return math.ceil(count / world_size) * world_size


class TrainingRows(_Rows):
    """Reads in the training process, with nothing ahead, so that its state is exact at every batch boundary."""

    def __init__(self, order: SampleOrder, batch_size: int, whole_batches: bool = True) -> None:
        self.order = order
        self.batch_size = batch_size
        self.device_batch_size = self._padded(batch_size) // collectives.world_size()
        # An epoch draws as many samples as the domains in use hold, rounded down to whole batches, or else up.
        samples = sum(len(rows) for name, rows in order.domains.items() if order.initial[name])
        batches = samples // batch_size if whole_batches else math.ceil(samples / batch_size)
        self.batches_per_epoch = max(1, batches)
        self._done_in_epoch = 0

    def limited_to(self, batches: int) -> Self:
        """End each epoch after so many, unless that is -1. Composer's own count starts again when a run resumes."""
        if batches > 0:
            self.batches_per_epoch = min(self.batches_per_epoch, batches)
        return self

    def __len__(self) -> int:
        return self.batches_per_epoch * self.device_batch_size

    def __iter__(self) -> Iterator[Batch]:
        for samples in self.global_batches():
            yield from self._local_rows(samples)

    def global_batches(self) -> Iterator[list[tuple[Samples, int]]]:
        done = self._done_in_epoch
        self._done_in_epoch = 0  # Only the epoch that was resumed starts part of the way through.
        for _ in range(done, self.batches_per_epoch):
            drawn = [self.order.draw() for _ in range(self.batch_size)]
            yield [(self.order.domains[name], index) for name, index in drawn]

    def state_dict(self, num_samples: int, from_beginning: bool) -> dict[str, Any]:
        return {"version": _VERSION, "done_in_epoch": num_samples // self.batch_size, **self.order.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        is_ours = state is not None and state.get("version") == _VERSION
        if not (state and is_ours) or (
            self.order.may_be_foreign and state["drawn"].keys() != self.order.domains.keys()
        ):
            raise CheckpointError(
                "it was trained on other data.\nSet load_weights_only=true, or load_ignore_keys=[state/dataset_state]."
            )
        self._done_in_epoch = state["done_in_epoch"]
        self.order.load_state_dict(state)


def evenly_spaced(size: int, most: int) -> list[int]:
    count = min(most, size)
    return [number * size // count for number in range(count)]


class HeldOutRows(_Rows):
    """The same evenly spaced sequences of a domain every time, whatever the number of ranks."""

    def __init__(self, rows: Samples, sequences: int, device_batch_size: int) -> None:
        self.samples = [(rows, index) for index in evenly_spaced(len(rows), sequences)]
        self.device_batch_size = device_batch_size

    def __len__(self) -> int:
        return self._padded(len(self.samples)) // collectives.world_size()

    def __iter__(self) -> Iterator[Batch]:
        return self._local_rows(self.samples)


def data_spec(rows: _Rows) -> DataSpec:
    def counted(batch: Batch) -> Batch:
        if "predicting" in batch:
            return batch
        labels = batch["labels"]
        samples = int((labels != IGNORE).any(1).sum())
        return {**batch, "predicting": predicting(labels), "samples": samples, "tokens": samples * labels.shape[1]}

    def split(batch: Batch, size: int) -> list[Batch]:
        parts = zip(batch["input_ids"].split(size), batch["labels"].split(size), strict=True)
        return [counted({"input_ids": ids, "labels": labels}) for ids, labels in parts]

    def tokens(batch: Batch) -> dict[str, int]:
        batch = counted(batch)
        return {"total": batch["tokens"], "loss_generating": len(batch["predicting"])}

    # With no generator of its own, a loader draws from the global one, and evaluating would change dropout.
    loader = DataLoader(rows, rows.device_batch_size, generator=torch.Generator())
    return DataSpec(
        loader,
        split_batch=split,
        get_num_samples_in_batch=lambda batch: counted(batch)["samples"],
        get_num_tokens_in_batch=tokens,
    )

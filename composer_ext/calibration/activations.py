"""Activations of all calibration batches at one point of a model, kept off the device if they do not fit there."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from torch import Tensor

from composer_ext.tensors import pages

Place = Literal["device", "host"] | Path  # A path is a folder for scratch files.


class ActivationCache:
    """A list of [rows, length, width] tensors, each of which is on the device when it is read.

    `tokens` has the number of tokens in each batch that is to come.
    """

    def __init__(self, place: Place, tokens: list[int]) -> None:
        self._place, self._tokens = place, tokens
        self._batches: list[Tensor] = []
        self._scratch: list[Tensor] = []
        self._channels: Tensor | None = None

    def append(self, batch: Tensor) -> None:
        self.device, self.dtype = batch.device, batch.dtype
        if not isinstance(self._place, Path):
            self._batches.append(batch if self._place == "device" else batch.cpu())
            return
        if not self._scratch:
            self._scratch = pages.scratch_tensors([n * batch.shape[-1] for n in self._tokens], batch.dtype, self._place)
        kept = self._scratch[len(self._batches)].view(batch.shape)
        pages.prepare_to_write(kept)
        self._batches.append(kept.copy_(batch))
        pages.release(kept)

    def narrowed(self, channels: Tensor) -> "ActivationCache":
        """Return a view that has only those channels."""
        view = copy.copy(self)
        view._channels = channels.to(self.device) if len(channels) < self._batches[0].shape[-1] else None  # noqa: SLF001
        return view

    def __iter__(self) -> Iterator[Tensor]:
        return (self[number] for number in range(len(self._batches)))

    def __getitem__(self, number: int) -> Tensor:
        kept = self._batches[number]
        pages.prepare_to_read(kept)
        return self._fetched(kept.to(self.device, non_blocking=True, copy=bool(self._scratch)), kept)

    def rows(self, number: int, tokens: Tensor) -> Tensor:
        """Return some tokens of a batch, as [tokens, width]."""
        kept = self._batches[number]
        rows = kept.flatten(0, 1).index_select(0, tokens.to(kept.device))  # Ten times as fast as `[tokens]` on a CPU.
        return self._fetched(rows.to(self.device, non_blocking=True), kept)

    def add_to_rows(self, number: int, tokens: Tensor, values: Tensor) -> None:
        kept = self._batches[number]
        kept.view(-1, kept.shape[-1]).index_add_(0, tokens.to(kept.device), values.to(kept))
        pages.release(kept)

    def _fetched(self, values: Tensor, kept: Tensor) -> Tensor:
        pages.release(kept)
        return values if self._channels is None else values[..., self._channels]

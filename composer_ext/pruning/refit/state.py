"""What a cut has finished. Kept in files, it lets a cut that was killed go on at its layer."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from composer_ext.parallel import collectives
from composer_ext.pruning.selection import Selection
from composer_ext.pruning.slices import Producer
from composer_ext.resumable.tensor_store import TensorStore

log = logging.getLogger(__name__)


class PruningState:
    """With a `store`, all ranks must call each method, and only rank 0 reads and writes. Without, it is in memory."""

    def __init__(self, store: TensorStore | None = None) -> None:
        self._store = store
        self._entries: TensorStore | dict[str, Mapping[str, Tensor]] = {} if store is None else store
        self._in_use: set[str] = set()

    def _once(self, work: Callable[[], Any]) -> Any:
        return work() if self._store is None else collectives.on_first_rank(work)

    def _has(self, entry: str) -> bool:
        is_there = bool(self._once(lambda: entry in self._entries))
        if not is_there and self._store is not None:  # Those that follow were fitted to weights that are lost.
            self._once(partial(self._store.keep_only, self._in_use))
        self._in_use.add(entry)
        return is_there

    def selection(self, choose: Callable[[], Selection]) -> Selection:
        if self._has("selection"):
            log.info("Going on with the cut that an earlier start began.")
            return Selection(
                **self._once(lambda: {axis: kept.clone() for axis, kept in self._entries["selection"].items()})
            )
        selection = choose()
        self.save("selection", vars(selection))
        return selection

    def save(self, entry: str, tensors: Mapping[str, Tensor]) -> None:
        self._once(
            lambda: self._entries.__setitem__(entry, {name: each.detach().cpu() for name, each in tensors.items()})
        )

    def restore(self, entry: str, tensors: Mapping[str, Tensor]) -> bool:
        """Give the tensors the values that were saved. Return whether there were any."""
        if not self._has(entry):
            return False

        def read() -> None:
            for name, saved in self._entries[entry].items():
                tensors[name].copy_(saved)

        self._once(read)
        for tensor in () if self._store is None else tensors.values():
            collectives.broadcast(tensor)
        return True

    def producer(self, entry: str, name: str) -> Producer:
        return partial(self._read, entry, name)

    def _read(self, entry: str, name: str, dtype: torch.dtype) -> Tensor:
        return self._entries[entry][name].to(dtype)

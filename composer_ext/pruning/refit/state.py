"""What a cut has finished. Kept in files, it lets a cut that was killed go on at its layer."""

import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from composer_ext.parallel import collectives
from composer_ext.pruning.selection import Selection
from composer_ext.pruning.slices import Producer

log = logging.getLogger(__name__)


class Entries(Protocol):
    """Named tensors by entry. A damaged entry is not in it."""

    def __contains__(self, entry: str, /) -> bool: ...
    def __getitem__(self, entry: str, /) -> Mapping[str, Tensor]: ...
    def __setitem__(self, entry: str, tensors: Mapping[str, Tensor], /) -> None: ...
    def keep_only(self, entries: Collection[str]) -> None: ...


class _InMemory(dict[str, Mapping[str, Tensor]]):
    def keep_only(self, entries: Collection[str]) -> None:
        for entry in self.keys() - entries:
            del self[entry]


class PruningState:
    """If the ranks share the work, all must call each method, and only rank 0 has the entries."""

    def __init__(self, entries: Entries | None = None, shared: bool = False) -> None:
        self._entries: Entries = _InMemory() if entries is None else entries
        self._shared = shared
        self._in_use: set[str] = set()

    def _once(self, work: Callable[[], Any]) -> Any:
        return collectives.on_first_rank(work) if self._shared else work()

    def _has(self, entry: str) -> bool:
        is_there = bool(self._once(lambda: entry in self._entries))
        if not is_there:  # Those that follow were fitted to weights that are lost.
            self._once(lambda: self._entries.keep_only(self._in_use))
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
        for tensor in tensors.values() if self._shared else ():
            collectives.broadcast(tensor)
        return True

    def producer(self, entry: str, name: str) -> Producer:
        return partial(self._read, entry, name)

    def _read(self, entry: str, name: str, dtype: torch.dtype) -> Tensor:
        return self._entries[entry][name].to(dtype)

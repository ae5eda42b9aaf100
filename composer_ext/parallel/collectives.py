"""Collectives that work on one process or many, and whether or not the default group has a CPU backend."""

import datetime
import pickle
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from composer_ext.errors import ComposerExtError, first_line

T = TypeVar("T")

# Ranks wait here while one of them writes or uploads a model. A dead peer closes its sockets and is noticed at once.
_TIMEOUT = datetime.timedelta(hours=6)
_host_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, dist.ProcessGroup]] = weakref.WeakKeyDictionary()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def host_group(channel: str = "main") -> dist.ProcessGroup | None:
    """Return a gloo group of all ranks, or None on one rank. The first call for a channel is a collective.

    Collectives are matched by their order within a group, so each thread needs a channel of its own.
    """
    if world_size() == 1:
        return None
    assert dist.group.WORLD is not None
    groups = _host_groups.setdefault(dist.group.WORLD, {})
    if channel not in groups:
        groups[channel] = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    return groups[channel]


def sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    """Add `tensor` up across all ranks, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor, group=host_group() if tensor.is_cpu else None)
    return tensor


def gather(value: T, channel: str = "main") -> list[T]:
    """Return every rank's `value`, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=host_group(channel))
    return values


def together(work: Callable[[], T], channel: str = "main") -> list[T]:
    """Run `work` on every rank and return all results. If it fails on any rank, it fails on all."""
    result, failure = None, None
    try:
        result = work()
    except Exception as error:
        failure = error
    sent_failure = None if failure is None else _picklable(failure)
    outcomes: list[tuple[Any, Exception | None]] = gather((result, sent_failure), channel)
    if failure is not None:
        raise failure
    for _, other_failure in outcomes:
        if other_failure is not None:
            raise other_failure
    return [result for result, _ in outcomes]


def on_first_rank(work: Callable[[], T], channel: str = "main") -> T:
    """Run `work` on rank 0 while the others wait. All ranks get its result, or its error."""
    results: list[Any] = together(lambda: work() if rank() == 0 else None, channel)
    return results[0]


def _picklable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return ComposerExtError(f"Rank {rank()} failed: {first_line(error)}")

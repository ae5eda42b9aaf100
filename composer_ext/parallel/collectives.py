"""Collectives that work on one process or many, and whether or not the default group has a CPU backend."""

import datetime
import pickle
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from composer_ext import machine
from composer_ext.errors import ComposerExtError, disk_problem, first_line

T = TypeVar("T")

_timeout: datetime.timedelta | None = None
# For each default group, by channel and timeout.
_host_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[Any, dist.ProcessGroup]] = weakref.WeakKeyDictionary()


class _Outcome(NamedTuple):
    result: Any
    failure: Exception | None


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
    key = channel, timeout()
    if key not in groups:
        groups[key] = dist.new_group(backend="gloo", timeout=timeout())
    return groups[key]


def set_timeout(seconds: float) -> None:
    global _timeout
    _timeout = datetime.timedelta(seconds=seconds)


def timeout() -> datetime.timedelta:
    """Return how long a rank waits for a silent peer. Unless set, that is the default group's `dist_timeout`."""
    if _timeout is not None:
        return _timeout
    world: Any = dist.group.WORLD
    with suppress(AttributeError, IndexError, RuntimeError):  # torch has no public way to ask.
        return world._get_backend(world._device_types[0]).options._timeout
    return dist.constants.default_pg_timeout


@contextmanager
def _explaining_silence() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise ComposerExtError(
            f"Another rank has died, or was silent for the {timeout().total_seconds():g} s of dist_timeout. "
            f"Run the same command again to resume.\n{first_line(error)}"
        ) from error


def sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    """Add `tensor` up across all ranks, in place."""
    if world_size() > 1:
        with _explaining_silence():
            dist.all_reduce(tensor, group=host_group() if tensor.is_cpu else None)
    return tensor


def broadcast(tensor: torch.Tensor) -> torch.Tensor:
    """Give `tensor` the values that it has on rank 0, in place."""
    if world_size() > 1:
        with _explaining_silence():
            dist.broadcast(tensor, 0, group=host_group() if tensor.is_cpu else None)
    return tensor


def gather(value: T, channel: str = "main") -> list[T]:
    """Return every rank's `value`, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    with _explaining_silence():
        dist.all_gather_object(values, value, group=host_group(channel))
    return values


def together(work: Callable[[], T], channel: str = "main") -> list[T]:
    """Run `work` on every rank and return all results. If it fails on any rank, it fails on all.

    The work may take longer than the timeout, as a download or an export does: a thread tells the other ranks
    meanwhile that this one is alive. So `work` must make no collective on `channel`.
    """
    if world_size() == 1:
        return [work()]
    host_group(channel)
    own: Future[_Outcome] = Future()
    everyones: Future[list[_Outcome]] = Future()
    threading.Thread(target=_exchange, args=(own, everyones, channel), daemon=True).start()
    try:
        own.set_result(_Outcome(work(), None))
    except Exception as error:
        own.set_result(_Outcome(None, _picklable(error)))
        everyones.exception()  # Waits until the others know.
        raise
    finally:
        own.cancel()  # If a signal ended the work, the thread must not go on vouching for it.
    outcomes = everyones.result()
    for outcome in outcomes:
        if outcome.failure is not None:
            raise outcome.failure
    return [outcome.result for outcome in outcomes]


def _exchange(own: "Future[_Outcome]", everyones: "Future[list[_Outcome]]", channel: str) -> None:
    """Gather the ranks' outcomes, with None for one still at work, again and again until all are there."""
    interval = timeout().total_seconds() / 4
    try:
        while True:
            outcome = None
            with suppress(TimeoutError):
                outcome = own.result(interval)
            outcomes = [found for found in gather(outcome, channel) if found is not None]
            if len(outcomes) == world_size():
                everyones.set_result(outcomes)
                return
    except BaseException as error:
        everyones.set_exception(error)


def once_per_machine(work: Callable[[], T], inputs: Any = None) -> T:
    """Run `work` on one rank of each machine, whose other ranks get its result. They must have equal `inputs`."""
    place = socket.gethostname(), machine.first_rank_here(), inputs
    leader = gather(place).index(place)
    results: list[Any] = together(lambda: work() if rank() == leader else None)
    return results[leader]


def on_first_rank(work: Callable[[], T], channel: str = "main") -> T:
    """Run `work` on rank 0 while the others wait. All ranks get its result, or its error."""
    results: list[Any] = together(lambda: work() if rank() == 0 else None, channel)
    return results[0]


def _picklable(error: Exception) -> Exception:
    if not isinstance(error, ComposerExtError) and (problem := disk_problem(error)):  # Pickling drops the causes.
        return ComposerExtError(problem)
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return ComposerExtError(f"Rank {rank()} failed: {first_line(error)}")

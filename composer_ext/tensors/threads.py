"""Threads that work on tensors beside the one that trains.

Each thread that computes gets OpenMP threads of its own, which last as long as it does. Once there are more of those
than cores, they all sleep between operations instead of spinning, which can slow a CPU's steps by a quarter.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


def worker_thread(name: str, device: torch.device | None) -> ThreadPoolExecutor:
    """A new thread's current GPU is the first, where it would open a context of half a gigabyte from every rank."""
    if device is None or device.type != "cuda":
        return ThreadPoolExecutor(1, name)
    return ThreadPoolExecutor(1, name, initializer=torch.cuda.set_device, initargs=(device,))


def in_background(name: str, device: torch.device | None, work: Callable[[], T]) -> Future[T]:
    """Start `work` on a thread that ends with it."""
    thread = worker_thread(name, device)
    future = thread.submit(work)
    thread.shutdown(wait=False)
    return future

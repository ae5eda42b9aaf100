"""Threads that touch a GPU's tensors."""

from concurrent.futures import ThreadPoolExecutor

import torch


def worker_thread(name: str, device: torch.device | None) -> ThreadPoolExecutor:
    """A new thread's current GPU is the first, where it would open a context of half a gigabyte from every rank."""
    if device is None or device.type != "cuda":
        return ThreadPoolExecutor(1, name)
    return ThreadPoolExecutor(1, name, initializer=torch.cuda.set_device, initargs=(device,))

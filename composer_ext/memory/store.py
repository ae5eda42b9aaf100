"""Offloaded copies of weights, gradients and optimizer state, and a thread that moves tensors there and back."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from composer_ext import machine
from composer_ext.errors import ComposerExtError
from composer_ext.tensors import pages
from composer_ext.tensors.threads import worker_thread

RUN = 1 << 24  # Bytes that move at a time.
IN_FLIGHT = 1 << 26  # Bytes that may wait on the device to be moved. One larger tensor may wait alone.


class _Transfer(NamedTuple):
    future: Future[None]
    nbytes: int  # Device memory that stays in use until it is done.


class Store:
    """Keeps, for each weight, one tensor of each kind: in host memory, or in scratch files in `folder`."""

    def __init__(self, weights: list[Tensor], folder: Path | None, device: torch.device | None = None) -> None:
        """`device` is the one that tensors move to and from, if not that of the weights."""
        self.weights = [weight for weight in weights if weight.numel()]
        self.folder = folder
        self._copies: dict[tuple[str, torch.dtype], dict[Tensor, Tensor]] = {}
        self._pending: deque[_Transfer] = deque()
        devices = [weight.device for weight in weights] if device is None else [device]
        gpu = next((each for each in devices if each.type == "cuda"), None)
        # A CPU that computes on several threads does its own transfers: `tensors.threads` says why.
        self._thread = worker_thread("offload", gpu) if gpu or torch.get_num_threads() == 1 else None
        self._stream = torch.cuda.Stream(gpu) if gpu else None
        # Only this buffer is pinned. Pinned memory cannot be swapped or reclaimed, so much of it gets a process killed.
        self._staging = torch.empty(RUN, dtype=torch.uint8, pin_memory=True) if gpu else None

    def offloaded_copy(self, kind: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the tensor that holds a weight's `kind`, such as its gradient. The first call allocates for all."""
        if (kind, dtype) not in self._copies:
            buffers = self._allocate([each.numel() for each in self.weights], dtype)
            self._copies[kind, dtype] = {
                each: buffer.view(each.shape) for each, buffer in zip(self.weights, buffers, strict=True)
            }
        return self._copies[kind, dtype][weight]

    def _allocate(self, counts: list[int], dtype: torch.dtype) -> list[Tensor]:
        if self.folder is None:
            return [torch.empty(count, dtype=dtype) for count in counts]
        try:
            return pages.scratch_tensors(counts, dtype, self.folder)
        except OSError as error:
            raise ComposerExtError(
                f"memory.offload_folder: {machine.gibibytes(sum(counts) * dtype.itemsize)} cannot be reserved in "
                f"{self.folder}: {error.strerror}.\nFree some space, or name another folder. Checkpoints are whole."
            ) from error

    def put(self, tensor: Tensor, offloaded: Tensor, add: bool = False) -> None:
        """Start to copy or add `tensor` to its offloaded copy. The caller must not change it afterwards."""
        waiting = [tensor.detach()]  # Emptied by the thread, so that the memory is free as soon as it is read.

        def work() -> None:
            for source, target in self._chunks(waiting.pop().contiguous(), offloaded, writing=True):
                if add:
                    target.add_(self._on_host(source))
                else:
                    target.copy_(self._on_host(source))
                pages.release(source)

        self._submit(work, tensor.nbytes)
        while len(self._pending) > 1 and sum(transfer.nbytes for transfer in self._pending) > IN_FLIGHT:
            self._wait_for_oldest()

    def get(
        self, offloaded: Tensor, device: torch.device, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Future[None]]:
        """Start to copy an offloaded tensor to `device`. The result may be used once the future is done."""
        tensor = torch.empty(offloaded.shape, device=device, dtype=dtype or offloaded.dtype)

        def work() -> None:
            for target, source in self._chunks(tensor, offloaded, writing=False):
                target.copy_(self._pinned_copy(source) if target.is_cuda else source)

        return tensor, self._submit(work, 0)

    def clear(self) -> None:
        self.wait()
        self._copies.clear()

    def wait(self) -> None:
        while self._pending:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        self._pending.popleft().future.result()

    @contextmanager
    def resident(self, offloaded: Tensor, writing: bool = False) -> Iterator[None]:
        """Wrap each use of an offloaded copy, so that one in a file leaves resident memory afterwards."""
        if writing:
            pages.prepare_to_write(offloaded)
        else:
            pages.prepare_to_read(offloaded)
        yield
        pages.release(offloaded)

    def _chunks(self, tensor: Tensor, offloaded: Tensor, writing: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield matching chunks of a tensor and of its offloaded copy, of which one at a time is resident."""
        count = RUN // offloaded.itemsize
        for chunk, offloaded_chunk in zip(
            tensor.view(-1).split(count), offloaded.reshape(-1).split(count), strict=True
        ):
            with self.resident(offloaded_chunk, writing):
                yield chunk, offloaded_chunk

    def _pinned_copy(self, chunk: Tensor) -> Tensor:
        """Copy a chunk into the staging buffer. The next call overwrites it."""
        assert self._staging is not None
        return self._staging[: chunk.nbytes].view(chunk.dtype).copy_(chunk)

    def _on_host(self, chunk: Tensor) -> Tensor:
        return self._pinned_copy(chunk) if chunk.is_cuda else chunk

    def _submit(self, work: Callable[[], None], nbytes: int) -> Future[None]:
        if self._thread is None:
            work()
            done: Future[None] = Future()
            done.set_result(None)
            return done
        # Copies block the thread, on a stream of its own. They wait for what has been computed so far, and no more.
        computed = None
        if self._stream is not None:
            computed = torch.cuda.current_stream(self._stream.device).record_event()

        def run() -> None:
            if self._stream is None or computed is None:
                return work()
            with torch.cuda.stream(self._stream):
                self._stream.wait_event(computed)
                work()

        future = self._thread.submit(run)
        self._pending.append(_Transfer(future, nbytes))
        return future

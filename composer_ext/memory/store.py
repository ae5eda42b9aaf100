"""Offloaded copies of weights, gradients and optimizer state, and a thread that moves tensors there and back."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from composer_ext import machine
from composer_ext.errors import ComposerExtError
from composer_ext.tensors import pages
from composer_ext.tensors.threads import worker_thread

RUN = 1 << 24  # Bytes that move at a time.
_RUN_LENGTH = RUN // 4  # In elements, of which none is wider than a float32.
IN_FLIGHT = 1 << 26  # Bytes that may wait on the device to be moved. One larger tensor may wait alone.


class _Transfer(NamedTuple):
    future: Future[None]
    nbytes: int  # Device memory that stays in use until it is done.


class _Staging:
    """Two pinned buffers: the host fills or empties one while the other crosses the bus, on the current stream.

    Nothing else is pinned. Pinned memory cannot be swapped or reclaimed, so much of it gets a process killed.
    """

    def __init__(self) -> None:
        self._buffers = [(torch.empty(RUN, dtype=torch.uint8, pin_memory=True), torch.cuda.Event()) for _ in range(2)]

    def _next(self, like: Tensor) -> tuple[Tensor, Any]:
        self._buffers.reverse()
        buffer, crossed = self._buffers[0]
        crossed.synchronize()
        return buffer[: like.nbytes].view(like.dtype), crossed

    def send(self, chunks: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Copy each pair's second chunk to its first, on the device. It is converted before it crosses."""
        for target, source in chunks:
            buffer, crossed = self._next(target)
            target.copy_(buffer.copy_(source), non_blocking=True)
            crossed.record()
        self._buffers[0][1].synchronize()

    def receive(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield each chunk on the host, where it lasts until the next is asked for."""
        arriving: deque[tuple[Tensor, Any]] = deque()
        for chunk in itertools.chain(chunks, [None]):
            if chunk is not None:
                buffer, crossed = self._next(chunk)
                buffer.copy_(chunk, non_blocking=True)
                crossed.record()
                arriving.append((buffer, crossed))
            if len(arriving) > (chunk is not None):
                buffer, crossed = arriving.popleft()
                crossed.synchronize()
                yield buffer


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
        self._staging = _Staging() if gpu else None
        self.has_gpu = gpu is not None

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
            flat = waiting.pop().reshape(-1)
            sources: Iterable[Tensor] = flat.split(_RUN_LENGTH)
            if self._staging and flat.is_cuda:
                sources = self._staging.receive(sources)
            for source, target in zip(sources, self._chunks(offloaded, writing=True), strict=True):
                (target.add_ if add else target.copy_)(source)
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
            chunks = zip(tensor.view(-1).split(_RUN_LENGTH), self._chunks(offloaded, writing=False), strict=True)
            if self._staging and tensor.is_cuda:
                return self._staging.send(chunks)
            for target, source in chunks:
                target.copy_(source)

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

    def _chunks(self, offloaded: Tensor, writing: bool) -> Iterator[Tensor]:
        """Yield the chunks of an offloaded copy, of which one at a time is resident."""
        for chunk in offloaded.reshape(-1).split(_RUN_LENGTH):
            with self.resident(chunk, writing):
                yield chunk

    def _submit(self, work: Callable[[], None], nbytes: int) -> Future[None]:
        if self._thread is None:
            work()
            done: Future[None] = Future()
            done.set_result(None)
            return done
        # Copies have a stream of their own. They wait for what has been computed so far, and no more.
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

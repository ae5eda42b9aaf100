"""Homes off the device for gradients and optimizer state, and a thread that moves tensors there and back."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from composer_ext import machine
from composer_ext.errors import ComposerExtError
from composer_ext.tensors import pages

RUN = 1 << 24  # Bytes that move at a time.
IN_FLIGHT = 1 << 26  # Bytes that may wait on the device to be moved. One larger tensor may wait alone.


class Store:
    """Keeps, for each weight, one tensor of each kind: in host memory, or in scratch files in `folder`."""

    def __init__(self, weights: list[Tensor], folder: Path | None) -> None:
        self.weights, self.folder = [weight for weight in weights if weight.numel()], folder
        self._homes: dict[tuple[str, torch.dtype], dict[Tensor, Tensor]] = {}
        self._thread = ThreadPoolExecutor(1, "offload")
        self._pending: deque[tuple[Future[None], int]] = deque()
        gpu = next((weight.device for weight in weights if weight.is_cuda), None)
        self._stream = torch.cuda.Stream(gpu) if gpu else None
        # Only this buffer is pinned. Pinned memory cannot be swapped or reclaimed, so much of it gets a process killed.
        self._staging = torch.empty(RUN, dtype=torch.uint8, pin_memory=True) if gpu else None

    def home(self, kind: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if (kind, dtype) not in self._homes:
            flat = self._allocate([weight.numel() for weight in self.weights], dtype)
            self._homes[kind, dtype] = {w: home.view(w.shape) for w, home in zip(self.weights, flat, strict=True)}
        return self._homes[kind, dtype][weight]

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

    def put(self, tensor: Tensor, home: Tensor, add: bool = False) -> None:
        """Start to copy or add `tensor` to its home. The caller must not change it afterwards."""
        waiting = [tensor.detach()]  # Emptied by the thread, so that the memory is free as soon as it is read.

        def work() -> None:
            for source, target in self._runs(waiting.pop().contiguous(), home, writing=True):
                (target.add_ if add else target.copy_)(self._on_host(source))

        self._submit(work, tensor.nbytes)
        while len(self._pending) > 1 and sum(size for _, size in self._pending) > IN_FLIGHT:
            self._pending.popleft()[0].result()

    def get(self, home: Tensor, device: torch.device) -> tuple[Tensor, Future[None]]:
        """Start to copy a tensor from its home. The copy may be used once the future is done."""
        tensor = torch.empty_like(home, device=device)

        def work() -> None:
            for target, source in self._runs(tensor, home, writing=False):
                target.copy_(self._staged(source).copy_(source) if target.is_cuda else source)

        return tensor, self._submit(work, 0)

    def clear(self) -> None:
        self.wait()
        self._homes.clear()

    def wait(self) -> None:
        while self._pending:
            self._pending.popleft()[0].result()

    @contextmanager
    def resident(self, home: Tensor, writing: bool = False) -> Iterator[Tensor]:
        if self.folder is not None and writing:
            pages.prepare_to_write(home)
        yield home
        if self.folder is not None:
            pages.drop(home)

    def _runs(self, tensor: Tensor, home: Tensor, writing: bool) -> Iterator[tuple[Tensor, Tensor]]:
        count = RUN // home.itemsize
        for there, here in zip(tensor.view(-1).split(count), home.view(-1).split(count), strict=True):
            with self.resident(here, writing):
                yield there, here

    def _staged(self, like: Tensor) -> Tensor:
        assert self._staging is not None
        return self._staging[: like.nbytes].view(like.dtype)

    def _on_host(self, run: Tensor) -> Tensor:
        return self._staged(run).copy_(run) if run.is_cuda else run

    def _submit(self, work: Callable[[], None], size: int) -> Future[None]:
        # Copies block the thread, on a stream of its own. They wait for what has been computed so far, and no more.
        computed = self._stream and torch.cuda.current_stream(self._stream.device).record_event()

        def run() -> None:
            if self._stream is None:
                return work()
            with torch.cuda.stream(self._stream):
                self._stream.wait_event(computed)
                work()

        self._pending.append((self._thread.submit(run), size))
        return self._pending[-1][0]

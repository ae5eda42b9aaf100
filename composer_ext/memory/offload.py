"""Train with gradients and optimizer state off the device, to the same weights as with them on it.

Each gradient is added to its offloaded copy as the backward pass produces it. Once the last microbatch is in, the
copies hold what `.grad` would have held, so they are averaged over the ranks and clipped as usual. The optimizer then
steps a bucket of weights at a time, which changes nothing for an optimizer that treats each weight by itself.
"""

import itertools
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from composer_ext.memory.store import RUN, Store
from composer_ext.parallel import collectives, layout
from composer_ext.tensors import pages

BUCKET = 1 << 24  # Weights that step together. Three buckets are on the device: coming, stepping and leaving.
_GRADIENT = "gradient"


class _Prefetch(NamedTuple):
    """A bucket's gradients and optimizer state on their way to the device."""

    tensors: dict[Tensor, dict[str, Tensor]]  # By weight, then by kind. Usable once the transfers are done.
    transfers: list[Future[None]]


class Offload:
    """With `gradients` false, only the optimizer's state moves: FSDP owns the gradients, and has sharded them."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        folder: Path | None,
        gradients: bool,
        device: torch.device | None = None,
        computed_in: Mapping[Tensor, torch.dtype] | None = None,
    ):
        """`device` is where the model computes, and `computed_in` has the weights that autocast rounds there."""
        self.optimizer, self._computed_in = optimizer, computed_in or {}
        self.moves_gradients, self._lock = gradients, threading.Lock()
        trained = {weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad}
        shards_of = {
            parameter: shards
            for parameter, shards in layout.by_parameter(layout.shards(model)).items()
            if parameter in trained
        }
        self.store = Store(list(shards_of), folder, device)
        self._gradients: dict[Tensor, Tensor] = {}  # The offloaded gradient of each weight that has one in this batch.
        # By the sizes of whole weights, so that ranks with different shards step the same weights together.
        self._buckets: list[list[Tensor]] = [[]]
        size = 0
        for parameter, shards in shards_of.items():
            if size >= BUCKET:
                self._buckets.append([])
                size = 0
            self._buckets[-1].append(parameter)
            size += sum(math.prod(shard.shape) for shard in shards)
            if gradients:
                parameter.register_post_accumulate_grad_hook(self._offload_gradient)

    def start_batch(self) -> None:
        self.store.wait()
        self._gradients.clear()

    def _offload_gradient(self, weight: Tensor) -> None:
        if weight.grad is not None:
            self.add_gradient(weight, weight.grad.to(self._computed_in.get(weight, weight.dtype)))
            weight.grad = None

    def add_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        with self._lock:  # autograd has a thread for the GPU, and another for a table on the host.
            offloaded = self.store.offloaded_copy(_GRADIENT, weight, weight.dtype)
            self.store.put(gradient, offloaded, add=weight in self._gradients)
            self._gradients[weight] = offloaded

    def total_norm(self) -> Tensor:
        """Average the batch's gradients over the ranks, and return their norm."""
        self.store.wait()
        world_size = collectives.world_size()
        has_gradient = torch.tensor([int(weight in self._gradients) for weight in self.store.weights])
        ranks_with_gradient = collectives.sum_over_ranks(has_gradient).tolist()
        norms = []
        for weight, ranks in zip(self.store.weights, ranks_with_gradient, strict=True):
            if ranks == 0:
                continue
            gradient = self.store.offloaded_copy(_GRADIENT, weight, weight.dtype)
            with self.store.resident(gradient, writing=world_size > 1):
                if weight not in self._gradients:
                    self._gradients[weight] = gradient.zero_()
                if world_size > 1:
                    for chunk in gradient.view(-1).split(RUN // gradient.itemsize):
                        chunk.copy_(collectives.sum_over_ranks(chunk.to(weight.device).div_(world_size)))
                norms.append(_norm_as_on_a_gpu(gradient) if self.store.has_gpu else torch.linalg.vector_norm(gradient))
        return torch.nn.utils.get_total_norm(norms)

    def step(self, clip: Callable[[list[Tensor]], Any]) -> None:
        """Update all weights, and leave no gradient. `clip` may change the gradients of the weights it is given."""
        # Gradients that were not offloaded are set aside, so that each `optimizer.step()` sees only one bucket's.
        on_device = {}
        for bucket in self._buckets:
            for weight in bucket:
                if weight.grad is not None:
                    on_device[weight] = weight.grad
                    weight.grad = None
        upcoming = self._prefetch(self._buckets[0])
        for bucket, next_bucket in itertools.pairwise([*self._buckets, []]):
            fetched, transfers = upcoming
            upcoming = self._prefetch(next_bucket)
            for transfer in transfers:
                transfer.result()
            for weight in bucket:
                pages.prepare_to_write(weight)
                weight.grad = fetched[weight].pop(_GRADIENT, on_device.pop(weight, None))
                if fetched[weight]:
                    self.optimizer.state[weight].update(fetched.pop(weight))
            with_gradient = [weight for weight in bucket if weight.grad is not None]
            if with_gradient:
                clip(with_gradient)
            self.optimizer.step()
            for weight in bucket:
                weight.grad = None
                self.offload_state(weight, self.optimizer.state.get(weight, {}))
            pages.release(*bucket)
        self.start_batch()

    def _prefetch(self, bucket: list[Tensor]) -> _Prefetch:
        fetched: dict[Tensor, dict[str, Tensor]] = {weight: {} for weight in bucket}
        transfers = []
        for weight in bucket:
            offloaded = _per_element_state(weight, self.optimizer.state.get(weight, {}))
            if weight in self._gradients:
                offloaded[_GRADIENT] = self._gradients[weight]
            for kind, tensor in offloaded.items():
                fetched[weight][kind], transfer = self.store.get(tensor, weight.device)
                transfers.append(transfer)
        return _Prefetch(fetched, transfers)

    def offload_state(self, weight: Tensor, state: dict[str, Any]) -> None:
        """Move a weight's optimizer state off the device, replacing the entries of `state` by offloaded copies."""
        for kind, tensor in _per_element_state(weight, state).items():
            state[kind] = self.store.offloaded_copy(kind, weight, tensor.dtype)
            self.store.put(tensor, state[kind])


def _norm_as_on_a_gpu(gradient: Tensor) -> Tensor:
    """Row by row, since a CPU loses digits over a long sum in float32."""
    rows = torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.float32) if gradient.ndim > 1 else gradient
    return torch.linalg.vector_norm(rows, dtype=torch.float64).to(gradient.dtype)


def _per_element_state(weight: Tensor, state: dict[str, Any]) -> dict[str, Tensor]:
    """Return the entries that have the weight's shape, such as Adam's moments."""
    return {
        kind: value
        for kind, value in state.items()
        if isinstance(value, Tensor) and value.ndim and value.numel() and value.shape == weight.shape
    }

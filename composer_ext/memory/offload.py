"""Train with gradients and optimizer state off the device, to the same weights as with them on it.

Each gradient is added to its home as the backward pass produces it. Once the last microbatch is in, the homes hold
what `.grad` would have held, so they are averaged over the ranks and clipped as usual. The optimizer then steps a few
weights at a time, which changes nothing for an optimizer that treats each weight by itself.
"""

import math
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.memory.store import RUN, Store
from composer_ext.parallel import collectives, layout

BUCKET = 1 << 24  # Weights that step together. Three buckets are on the device: coming, stepping and leaving.
_GRADIENT = "gradient"

Fetched = tuple[dict[Tensor, dict[str, Tensor]], list[Future[None]]]


class Offload:
    """With `gradients` false, only the optimizer's state moves: FSDP owns the gradients, and has sharded them."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path | None, gradients: bool):
        self.optimizer, self.moves_gradients = optimizer, gradients
        trained = {weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad}
        held = {
            parameter: found
            for parameter, found in layout.by_parameter(layout.shards(model)).items()
            if parameter in trained
        }
        self.store = Store(list(held), folder)
        self._arrived: dict[Tensor, Tensor] = {}
        # By the sizes of whole weights, so that ranks with different shards step the same weights together.
        self._buckets: list[list[Tensor]] = [[]]
        size = 0
        for parameter, shards in held.items():
            if size >= BUCKET:
                self._buckets.append([])
                size = 0
            self._buckets[-1].append(parameter)
            size += sum(math.prod(shard.shape) for shard in shards)
            if gradients:
                parameter.register_post_accumulate_grad_hook(self._take)

    def start_batch(self) -> None:
        self.store.wait()
        self._arrived.clear()

    def _take(self, weight: Tensor) -> None:
        assert weight.grad is not None
        home = self.store.home(_GRADIENT, weight, weight.dtype)
        self.store.put(weight.grad, home, add=weight in self._arrived)
        self._arrived[weight], weight.grad = home, None

    def total_norm(self) -> Tensor:
        """Average the batch's gradients over the ranks, and return their norm."""
        self.store.wait()
        weights, ranks = self.store.weights, collectives.world_size()
        anywhere = collectives.sum_over_ranks(torch.tensor([int(weight in self._arrived) for weight in weights]))
        norms = []
        for weight in (weight for weight, count in zip(weights, anywhere.tolist(), strict=True) if count):
            with self.store.resident(self.store.home(_GRADIENT, weight, weight.dtype), writing=ranks > 1) as home:
                if weight not in self._arrived:
                    self._arrived[weight] = home.zero_()
                for run in home.view(-1).split(RUN // home.itemsize) if ranks > 1 else ():
                    run.copy_(collectives.sum_over_ranks(run.to(weight.device).div_(ranks)))
                norms.append(torch.linalg.vector_norm(home.to(weight.device)))  # A CPU would sum it less exactly.
        return torch.nn.utils.get_total_norm(norms)

    def step(self, clip: Callable[[list[Tensor]], Any]) -> None:
        """Update all weights, and leave no gradient. `clip` may change the gradients of the weights it is given."""
        on_device = {}
        for weight in (weight for bucket in self._buckets for weight in bucket if weight.grad is not None):
            on_device[weight], weight.grad = weight.grad, None
        coming = self._fetch(self._buckets[0])
        for bucket, following in zip(self._buckets, [*self._buckets[1:], []], strict=True):
            (fetched, transfers), coming = coming, self._fetch(following)
            for transfer in transfers:
                transfer.result()
            for weight in bucket:
                weight.grad = fetched[weight].pop(_GRADIENT, on_device.pop(weight, None))
                if fetched[weight]:
                    self.optimizer.state[weight].update(fetched.pop(weight))
            if stepping := [weight for weight in bucket if weight.grad is not None]:
                clip(stepping)
            self.optimizer.step()
            for weight in bucket:
                weight.grad = None
                self.offload_state(weight, self.optimizer.state.get(weight, {}))
        self.start_batch()

    def _fetch(self, bucket: list[Tensor]) -> Fetched:
        fetched: dict[Tensor, dict[str, Tensor]] = {weight: {} for weight in bucket}
        transfers = []
        for weight in bucket:
            homes = _per_weight(weight, self.optimizer.state.get(weight, {}))
            if weight in self._arrived:
                homes[_GRADIENT] = self._arrived[weight]
            for kind, home in homes.items():
                fetched[weight][kind], transfer = self.store.get(home, weight.device)
                transfers.append(transfer)
        return fetched, transfers

    def offload_state(self, weight: Tensor, state: dict[str, Any]) -> None:
        """Move a weight's optimizer state off the device, replacing the entries of `state` by their homes."""
        for kind, tensor in _per_weight(weight, state).items():
            state[kind] = self.store.home(kind, weight, tensor.dtype)
            self.store.put(tensor, state[kind])


def _per_weight(weight: Tensor, state: dict[str, Any]) -> dict[str, Tensor]:
    return {
        kind: value
        for kind, value in state.items()
        if isinstance(value, Tensor) and value.ndim and value.numel() and value.shape == weight.shape
    }

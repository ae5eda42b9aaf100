"""Collect what this rank contributes to a checkpoint, with no collective and no FSDP state-dict hook."""

import copy
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from composer import State
from torch import Tensor, nn

from composer_ext.checkpoint import tree
from composer_ext.checkpoint.tree import Slot
from composer_ext.errors import SaveError
from composer_ext.parallel import collectives, compat, layout
from composer_ext.tensors import pages
from composer_ext.tensors.finite import is_finite

CHANNEL = "checkpoint"  # The writer has a thread of its own, so it has a process group of its own.
TRANSFER_CHANNEL = "checkpoint transfers"  # For the tensors that it sends while it waits on the first.


class Piece(NamedTuple):
    """This rank's shard of a tensor: its flattened elements from `start` on."""

    slot: Slot
    start: int
    data: Tensor  # Flat.


@dataclass
class Snapshot:
    tree: dict[str, Any]
    pieces: list[Piece] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(piece.data.nbytes for piece in self.pieces)

    def add(self, key: str, shard: layout.Shard, tensor: Tensor) -> Slot:
        slot = Slot(key, shard.shape, tensor.dtype)
        if shard.primary and (shard.stop > shard.start or not slot.numel):
            self.pieces.append(Piece(slot, shard.start, shard.of(tensor)))
        return slot

    def complete(self) -> None:
        """Add to the tree what only other ranks know: their random state, and the optimizer state of their shards."""
        optimizers = self.tree["state"]["optimizers"]
        local_states = {name: optimizer["state"] for name, optimizer in optimizers.items()}
        (local_rng,) = self.tree["rng"]
        gathered = collectives.gather((local_states, local_rng), CHANNEL)
        self.tree["rng"] = [rng for _, rng in gathered]
        for name, optimizer in optimizers.items():
            optimizer["state"] = {}
            for rank_states, _ in gathered:
                optimizer["state"].update(rank_states[name])

    def non_finite_weights(self) -> set[str]:
        """Return the names of the weights whose pieces on this rank hold a NaN or an infinity."""
        return {
            piece.slot.key.removeprefix("model/")
            for piece in self.pieces
            if piece.slot.key.startswith("model/") and not is_finite(piece.data, after_chunk=pages.release)
        }

    def sample(self) -> "Snapshot":
        """Return a snapshot with only the smallest weight, for a trial save."""
        slots = {name: slot for name, slot in self.tree["state"]["model"].items() if isinstance(slot, Slot)}
        model = {}
        if slots:
            smallest = min(slots, key=lambda name: slots[name].numel)
            model[smallest] = slots[smallest]
        optimizers = {name: {**value, "state": {}} for name, value in self.tree["state"]["optimizers"].items()}
        state = {**self.tree["state"], "model": model, "optimizers": optimizers, "integrations": {}}
        pieces = [piece for piece in self.pieces if piece.slot in model.values()]
        return Snapshot({**self.tree, "state": state}, pieces)


class HostCopy:
    """Host memory for a snapshot's pieces. It is kept between saves: new pages cost more than the copy itself.

    It is not pinned. torch rounds each pinned allocation up to a power of two, and never gives one back.
    """

    def __init__(self) -> None:
        self.buffers: dict[tuple[Slot, int], Tensor] = {}

    def growth(self, snapshot: Snapshot) -> int:
        """Return how many bytes a copy of `snapshot` needs beyond the buffers that are already held."""
        return snapshot.nbytes - sum(buffer.nbytes for buffer in self.buffers.values())

    def detach(self, snapshot: Snapshot) -> None:
        """Copy the pieces, so that training may go on changing the originals."""
        keys = [(piece.slot, len(piece.data)) for piece in snapshot.pieces]
        self.buffers = {key: self.buffers[key] for key in keys if key in self.buffers}
        for key, (_, _, data) in zip(keys, snapshot.pieces, strict=True):
            if key not in self.buffers:
                self.buffers[key] = torch.empty(len(data), dtype=data.dtype)
            self.buffers[key].copy_(data)
            pages.release(data)
        snapshot.pieces = [
            piece._replace(data=self.buffers[key]) for key, piece in zip(keys, snapshot.pieces, strict=True)
        ]


def take(state: State, integrations: dict[str, Any]) -> Snapshot:
    """Return a snapshot whose pieces are views of the live tensors. All else in it is a copy."""
    small = _copy(compat.state_without_weights(state, {}))
    snapshot = Snapshot({"state": {**small, "integrations": integrations}, "rng": [_random_state()]})
    shards = layout.shards(state.model)

    model: dict[str, Any] = {}
    for shard in shards:
        slot = snapshot.add(f"model/{shard.name}", shard, shard.parameter)
        model.update(dict.fromkeys((shard.name, *shard.aliases), slot))
    model.update({name: _copy(buffer) for name, buffer in buffers(state.model)})
    model.update({name: _copy(module.get_extra_state()) for name, module in modules_with_extra_state(state.model)})
    snapshot.tree["state"]["model"] = model
    snapshot.tree["state"]["optimizers"] = {
        type(optimizer).__qualname__: _optimizer_state(optimizer, shards, snapshot) for optimizer in state.optimizers
    }
    return snapshot


def buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in layout.named_modules(model):
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield prefix + name, buffer


def modules_with_extra_state(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for prefix, module in layout.named_modules(model):
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield f"{prefix}_extra_state", module


def _optimizer_state(
    optimizer: torch.optim.Optimizer, shards: list[layout.Shard], snapshot: Snapshot
) -> dict[str, Any]:
    """Return the optimizer's state dict keyed by weight names, as Composer stores it."""
    shards_of = layout.by_parameter(shards)
    state_dict = optimizer.state_dict()
    states = {}
    groups = []
    for group, saved_group in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        names = []
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            if parameter not in shards_of:
                raise SaveError("The optimizer has a parameter that is not part of the model, so it cannot be saved.")
            entries = state_dict["state"].get(index)
            for shard in shards_of[parameter]:
                names.append(shard.name)
                if entries and shard.primary and shard.stop > shard.start:
                    states[shard.name] = {
                        key: _state_entry(key, value, shard, snapshot) for key, value in entries.items()
                    }
        groups.append({**_copy(saved_group), "params": names})
    return {"state": states, "param_groups": groups}


def _state_entry(key: str, value: Any, shard: layout.Shard, snapshot: Snapshot) -> Any:
    if isinstance(value, Tensor) and value.ndim:
        if value.shape == shard.parameter.shape:
            return snapshot.add(f"optimizer/{shard.name}/{key}", shard, value)
        if shard.sharded:
            raise SaveError(
                f"The optimizer's {key} for {shard.name} has not one value per weight, so no other "
                "sharding could load it. Use this optimizer without FSDP."
            )
    return _copy(value)


def _copy(value: Any) -> Any:
    on_host = tree.replace(value, Tensor, lambda tensor: tensor.detach().cpu())
    return copy.deepcopy(on_host)


def _random_state() -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state

"""Load a checkpoint's tree into a Trainer's state. Each rank reads only the elements that it holds."""

from collections.abc import Collection
from typing import Any

import torch
from composer import State
from composer.loggers import Logger
from torch import Tensor, nn

from composer_ext.checkpoint import snapshot
from composer_ext.checkpoint.tree import Stored, materialize
from composer_ext.errors import CheckpointError
from composer_ext.parallel import compat, layout


@torch.no_grad()
def restore(tree: dict[str, Any], state: State, logger: Logger, weights_only: bool, strict: bool) -> Any:
    """Load `tree` and return its random states, which the Trainer applies later."""
    saved = tree.get("state", {})
    shards = layout.shards(state.model)
    if "model" in saved:
        _load_model(saved["model"], state.model, shards, strict)
    if weights_only:
        return None
    for optimizer in state.optimizers if "optimizers" in saved else ():
        name = type(optimizer).__qualname__
        if name not in saved["optimizers"]:
            raise CheckpointError(
                f"it holds the state of {', '.join(saved['optimizers'])}, but the optimizer is {name}.\n"
                "Set load_weights_only=true to start a new optimizer from these weights."
            )
        _load_optimizer(saved["optimizers"][name], optimizer, shards)

    small = materialize({key: value for key, value in saved.items() if key not in ("model", "optimizers")})
    current = compat.state_without_weights(state, {})
    if not any(small.get("scaler", {}).values()):  # It is off on a CPU, and one that is on refuses that empty state.
        small.pop("scaler", None)
    state.load_state_dict({key: _like(current.get(key), value) for key, value in small.items()}, logger)
    return materialize(tree.get("rng"))


def _like(current: Any, saved: Any) -> Any:
    """Undo what Composer's sharded format does to dicts: it drops the empty ones and turns keys into strings."""
    if not (isinstance(current, dict) and isinstance(saved, dict)):
        return saved
    keys = {str(key): key for key in current}
    result = saved.copy()
    result.clear()
    for key, value in saved.items():
        key = keys.get(key, key)
        result[key] = _like(current.get(key), value)
    for key, value in current.items():
        if isinstance(value, dict) and not value:
            result.setdefault(key, {})
    return result


def _load_model(saved: dict[str, Any], model: nn.Module, shards: list[layout.Shard], strict: bool) -> None:
    buffers, extras = dict(snapshot.buffers(model)), dict(snapshot.modules_with_extra_state(model))
    names = {shard: next((name for name in (shard.name, *shard.aliases) if name in saved), None) for shard in shards}
    if strict:
        aliases = {alias for shard in shards for alias in (shard.name, *shard.aliases)}
        _require_same(
            "weights",
            {*(names[shard] or shard.name for shard in shards), *buffers, *extras},
            saved.keys() - (aliases - set(names.values())),
        )
    shapes = {name: shard.shape for shard, name in names.items() if name}
    shapes.update({name: tuple(buffer.shape) for name, buffer in buffers.items() if name in saved})
    for name, shape in shapes.items():
        if saved[name].shape != shape:
            raise CheckpointError(f"{name} has shape {list(saved[name].shape)} in it, but {list(shape)} in the model.")

    for shard, found in names.items():
        if found and shard.stop > shard.start:
            shard.write(shard.parameter, saved[found].read(shard.start, shard.stop))
    for name in buffers.keys() & saved.keys():
        buffers[name].copy_(saved[name].whole())
    for name in extras.keys() & saved.keys():
        extras[name].set_extra_state(materialize(saved[name]))


def _require_same(what: str, expected: Collection[str], found: Collection[str]) -> None:
    missing, extra = sorted(set(expected) - set(found)), sorted(set(found) - set(expected))
    if missing:
        raise CheckpointError(f"it lacks {len(missing)} of this run's {what}, such as {missing[0]}.")
    if extra:
        raise CheckpointError(f"it has {len(extra)} {what} that this run does not, such as {extra[0]}.")


def _load_optimizer(saved: dict[str, Any], optimizer: torch.optim.Optimizer, shards: list[layout.Shard]) -> None:
    if len(saved["param_groups"]) != len(optimizer.param_groups):
        counts = len(saved["param_groups"]), len(optimizer.param_groups)
        raise CheckpointError("its optimizer has {} parameter groups, but this run's has {}.".format(*counts))
    held = layout.by_parameter(shards)
    names = {alias: shard.name for shard in shards for alias in (shard.name, *shard.aliases)}
    frozen = {shard.name for shard in shards if not shard.parameter.requires_grad}
    saved_states = {names.get(name, name): entries for name, entries in saved.get("state", {}).items()}

    packed: dict[str, Any] = {"state": {}, "param_groups": []}
    park = getattr(optimizer, "offload_state", None)  # If its state lives off the device, each part moves at once.
    parked: dict[Tensor, dict[str, Any]] = {}
    first = 0
    for number, (group, saved_group) in enumerate(zip(optimizer.param_groups, saved["param_groups"], strict=True)):
        _require_same(
            f"weights in optimizer group {number}",
            {shard.name for parameter in group["params"] for shard in held[parameter]} - frozen,
            {names.get(name, name) for name in saved_group["params"]} - frozen,
        )
        for index, parameter in enumerate(group["params"], first):
            entries = _parameter_state(parameter, held[parameter], saved_states)
            if entries and park:
                park(parameter, parked.setdefault(parameter, entries))
            elif entries:
                packed["state"][index] = entries
        indices = list(range(first, first + len(group["params"])))
        packed["param_groups"].append({**materialize(saved_group), "params": indices})
        first += len(indices)
    optimizer.load_state_dict(packed)
    optimizer.state.update(parked)


def _parameter_state(parameter: Tensor, shards: list[layout.Shard], saved: dict[str, Any]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for shard in shards:
        for key, value in saved.get(shard.name, {}).items():
            if isinstance(value, Stored) and value.shape == shard.shape and value.shape:
                if key not in entries:
                    entries[key] = torch.zeros_like(parameter, dtype=value.dtype)
                if shard.stop > shard.start:
                    shard.write(entries[key], value.read(shard.start, shard.stop))
            elif key not in entries:
                entries[key] = materialize(value)
    return entries

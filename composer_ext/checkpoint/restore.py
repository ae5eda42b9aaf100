"""Load a checkpoint's tree into a Trainer's state. Each rank reads only the elements that it holds."""

from collections.abc import Collection
from typing import Any

import torch
from composer import State
from composer.loggers import Logger
from torch import Tensor, nn

from composer_ext.checkpoint import other_stack, snapshot
from composer_ext.checkpoint.tree import Stored, materialize
from composer_ext.errors import CheckpointError
from composer_ext.parallel import compat, layout
from composer_ext.tensors import pages


@torch.no_grad()
def restore(tree: dict[str, Any], state: State, logger: Logger, weights_only: bool, strict: bool) -> Any:
    """Load `tree` and return its random states, which the Trainer applies later."""
    shards = layout.shards(state.model)
    saved = other_stack.as_held(tree.get("state", {}), {shard.name: shard.shape for shard in shards})
    if "model" in saved:
        _load_model(saved["model"], state.model, shards, strict)
    if weights_only:
        return None
    if "optimizers" in saved:
        for optimizer in state.optimizers:
            name = type(optimizer).__qualname__
            if name not in saved["optimizers"]:
                raise CheckpointError(
                    f"it holds the state of {', '.join(saved['optimizers'])}, but the optimizer is {name}.\n"
                    "Set load_weights_only=true to start a new optimizer from these weights."
                )
            _load_optimizer(saved["optimizers"][name], optimizer, shards)

    small = materialize({key: value for key, value in saved.items() if key not in ("model", "optimizers")})
    current = compat.state_without_weights(state, {})
    # A run on a CPU saves an empty state for the gradient scaler, which an enabled scaler refuses to load.
    if not any(small.get("scaler", {}).values()):
        small.pop("scaler", None)
    state.load_state_dict({key: _repair_dicts(current.get(key), value) for key, value in small.items()}, logger)
    return materialize(tree.get("rng"))


def _repair_dicts(current: Any, saved: Any) -> Any:
    """Undo what Composer's sharded format does to dicts: it drops the empty ones and turns keys into strings."""
    if not (isinstance(current, dict) and isinstance(saved, dict)):
        return saved
    original_keys = {str(key): key for key in current}
    result = saved.copy()  # Copied and emptied, to keep its type, such as Counter or defaultdict.
    result.clear()
    for saved_key, value in saved.items():
        key = original_keys.get(saved_key, saved_key)
        result[key] = _repair_dicts(current.get(key), value)
    for key, value in current.items():
        if isinstance(value, dict) and not value:
            result.setdefault(key, {})
    return result


def _load_model(saved: dict[str, Any], model: nn.Module, shards: list[layout.Shard], strict: bool) -> None:
    buffers = dict(snapshot.buffers(model))
    extras = dict(snapshot.modules_with_extra_state(model))
    saved_names = {shard: _saved_name(shard, saved) for shard in shards}
    if strict:
        expected = {*(saved_names[shard] or shard.name for shard in shards), *buffers, *extras}
        all_names = {name for shard in shards for name in (shard.name, *shard.aliases)}
        unused_aliases = all_names - set(saved_names.values())
        _require_same("weights", expected, saved.keys() - unused_aliases)
    shapes = {name: shard.shape for shard, name in saved_names.items() if name}
    shapes.update({name: tuple(buffer.shape) for name, buffer in buffers.items() if name in saved})
    for name, shape in shapes.items():
        if saved[name].shape != shape:
            raise CheckpointError(f"{name} has shape {list(saved[name].shape)} in it, but {list(shape)} in the model.")

    for shard, saved_name in saved_names.items():
        if saved_name and shard.stop > shard.start:
            shard.write(shard.parameter, saved[saved_name].read(shard.start, shard.stop))
            pages.release(shard.parameter)
    for name in buffers.keys() & saved.keys():
        buffers[name].copy_(saved[name].whole())
    for name in extras.keys() & saved.keys():
        extras[name].set_extra_state(materialize(saved[name]))


def _saved_name(shard: layout.Shard, saved: Collection[str]) -> str | None:
    """Return the name that a weight has in the checkpoint. A tied weight may be there under any of its names."""
    for name in (shard.name, *shard.aliases):
        if name in saved:
            return name
    return None


def _require_same(what: str, expected: Collection[str], found: Collection[str]) -> None:
    missing = sorted(set(expected) - set(found))
    extra = sorted(set(found) - set(expected))
    if missing:
        raise CheckpointError(f"it lacks {len(missing)} of this run's {what}, such as {missing[0]}.")
    if extra:
        raise CheckpointError(f"it has {len(extra)} {what} that this run does not, such as {extra[0]}.")


def _load_optimizer(saved: dict[str, Any], optimizer: torch.optim.Optimizer, shards: list[layout.Shard]) -> None:
    if len(saved["param_groups"]) != len(optimizer.param_groups):
        raise CheckpointError(
            f"its optimizer has {len(saved['param_groups'])} parameter groups, "
            f"but this run's has {len(optimizer.param_groups)}."
        )
    shards_of = layout.by_parameter(shards)
    main_name = {alias: shard.name for shard in shards for alias in (shard.name, *shard.aliases)}
    frozen = {shard.name for shard in shards if not shard.parameter.requires_grad}
    saved_states = {main_name.get(name, name): entries for name, entries in saved.get("state", {}).items()}

    state_dict: dict[str, Any] = {"state": {}, "param_groups": []}
    # Offloaded state leaves the device as soon as it is read. It bypasses `load_state_dict`, which would move it back.
    offload_state = getattr(optimizer, "offload_state", None)
    offloaded: dict[Tensor, dict[str, Any]] = {}
    first_index = 0
    for number, (group, saved_group) in enumerate(zip(optimizer.param_groups, saved["param_groups"], strict=True)):
        expected = {shard.name for parameter in group["params"] for shard in shards_of[parameter]}
        found = {main_name.get(name, name) for name in saved_group["params"]}
        _require_same(f"weights in optimizer group {number}", expected - frozen, found - frozen)
        for index, parameter in enumerate(group["params"], first_index):
            entries = _parameter_state(parameter, shards_of[parameter], saved_states)
            if not entries:
                continue
            if offload_state is not None:
                offloaded.setdefault(parameter, entries)
                offload_state(parameter, offloaded[parameter])
            else:
                state_dict["state"][index] = entries
        indices = list(range(first_index, first_index + len(group["params"])))
        state_dict["param_groups"].append({**materialize(saved_group), "params": indices})
        first_index += len(indices)
    optimizer.load_state_dict(state_dict)
    optimizer.state.update(offloaded)


def _parameter_state(parameter: Tensor, shards: list[layout.Shard], saved: dict[str, Any]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for shard in shards:
        for key, value in saved.get(shard.name, {}).items():
            is_per_element = isinstance(value, Stored) and value.shape == shard.shape and len(value.shape) > 0
            if is_per_element:
                if key not in entries:
                    entries[key] = torch.zeros_like(parameter, dtype=value.dtype)
                if shard.stop > shard.start:
                    shard.write(entries[key], value.read(shard.start, shard.stop))
            elif key not in entries:
                entries[key] = materialize(value)
    return entries

"""Turn the `fsdp_config` that a user wrote into one that works on the ranks at hand."""

import copy
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from composer_ext.errors import ConfigError
from composer_ext.parallel import fsdp_keys

_SHARDS, _REPLICAS = fsdp_keys.DEGREES
_WITH_REPLICAS = {"FULL_SHARD": "HYBRID_SHARD", "SHARD_GRAD_OP": "_HYBRID_SHARD_ZERO2"}
_WITHOUT_REPLICAS = {hybrid: plain for plain, hybrid in _WITH_REPLICAS.items()}
_DEFAULTS = {"sharding_strategy": "FULL_SHARD", "state_dict_type": "full", "use_orig_params": True, _SHARDS: -1}


@dataclass(frozen=True)
class Change:
    """One key that the shim rewrote. A `new` of None means that the key was removed."""

    key: str
    old: Any
    new: Any
    reason: str

    def __str__(self) -> str:
        old = "unset" if self.old is None else self.old
        outcome = "removed" if self.new is None else f"{old} -> {self.new}"
        return f"fsdp_config.{self.key}: {outcome} ({self.reason})"


class Resolution(NamedTuple):
    config: dict[str, Any] | None
    changes: list[Change]


def resolve_fsdp_config(fsdp_config: Mapping[str, Any] | None, world_size: int) -> Resolution:
    """Return a config for `Trainer(parallelism_config={"fsdp": config})`, and the changes that led to it.

    The argument is left as it is, and nothing is logged. Resolving the result again changes nothing.

    Composer by itself cannot wrap a model on CPU ranks, or with `cpu_offload`. If it has been imported, it can from
    this call on.

    Raises:
        ValueError: for an unknown key or value, or for a conflict when `fallback` is `error`.
    """
    resolution = resolve(fsdp_config, world_size)
    if resolution.config is not None and "composer" in sys.modules:
        from composer_ext.parallel import compat

        compat.wrap_anywhere()
    return resolution


def resolve(fsdp_config: Mapping[str, Any] | None, world_size: int) -> Resolution:
    """Do the work of `resolve_fsdp_config`, for a Trainer that has our saver, which brings its own patches."""
    if world_size < 1:
        raise ConfigError(f"world size: {world_size} is not a number of ranks.")
    if fsdp_config is None:
        return Resolution(None, [])
    if not isinstance(fsdp_config, Mapping):
        raise ConfigError(f"fsdp_config: expected keys and values, or null for no FSDP; found {fsdp_config!r}.")

    draft = _Draft({key: value for key, value in fsdp_config.items() if value is not None})
    _translate_old_keys(draft)
    draft.config = {key: fsdp_keys.checked(key, value) for key, value in draft.config.items()}
    if "process_group" not in draft.config or world_size == 1:  # An explicit group overrides the degrees.
        _fit_to_ranks(draft, world_size)
    _choose_format(draft)
    if draft.get("activation_cpu_offload"):
        draft.set("use_orig_params", True, "activation_cpu_offload needs it")
    if draft.get("load_monolith_rank0_only"):
        draft.set("load_monolith_rank0_only", None, "each rank reads only its own part of any checkpoint")
    return Resolution(draft.config, list(draft.changes.values()))


def save_format(config: Mapping[str, Any] | None) -> str:
    """Return the checkpoint format that a resolved config asks for."""
    config = config or {}
    return str(config.get("save_format") or config.get("state_dict_type") or "full")


class _Draft:
    """A config that is being rewritten, with a record of each change and its reason."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self.changes: dict[str, Change] = {}

    def get(self, key: str) -> Any:
        return self.config.get(key, _DEFAULTS.get(key))

    def set(self, key: str, new: Any, reason: str) -> None:
        old = self.get(key)
        if new is None:
            self.config.pop(key, None)
        else:
            self.config[key] = new
        if old != self.get(key):
            original = self.changes[key].old if key in self.changes else copy.copy(old)
            self.changes[key] = Change(key, original, new, reason)


def _translate_old_keys(draft: _Draft) -> None:
    def move(old: str, new: str, value: Any) -> None:
        if draft.config.get(new, value) != value:
            raise ConfigError(f"fsdp_config.{old}: it is an old form of {new}, and they disagree. Remove {old}.")
        draft.set(new, value, f"from the old key {old}")

    for key, reason in fsdp_keys.RETIRED.items():
        draft.set(key, None, reason)
    for old, new in fsdp_keys.RENAMED.items():
        if old in draft.config:
            move(old, new, draft.config[old])
            draft.set(old, None, f"it is now {new}")
    mesh = draft.get("device_mesh")  # [shards], or [replicas, shards].
    if mesh is not None:
        if isinstance(mesh, str) or not hasattr(mesh, "__len__") or len(mesh) not in (1, 2):
            raise ConfigError(f"fsdp_config.device_mesh: replace this old key with {_SHARDS} and {_REPLICAS}.")
        for key, degree in zip((_SHARDS, _REPLICAS), reversed(mesh), strict=False):
            move("device_mesh", key, degree)
        draft.set("device_mesh", None, "Composer now takes the two degrees")


def _fit_to_ranks(draft: _Draft, world_size: int) -> None:
    strategy = draft.get("sharding_strategy")
    shards, replicas = draft.get(_SHARDS), draft.get(_REPLICAS)
    if shards != -1:
        effective = math.gcd(shards, world_size)
    elif replicas not in (None, -1):
        effective = world_size // math.gcd(replicas, world_size)
    else:
        effective = world_size

    reason = f"{world_size} ranks make {world_size // effective} replica(s) of {effective} shards"
    if world_size == 1:
        strategy = "NO_SHARD"
        reason = "there is one rank, so nothing can be sharded"
    elif effective == 1 or strategy == "NO_SHARD":
        strategy = "NO_SHARD"
        reason = "with nothing sharded, gradients are averaged only if all ranks are in one group"
    elif effective == world_size:
        strategy = _WITHOUT_REPLICAS.get(strategy, strategy)
    else:
        strategy = _WITH_REPLICAS.get(strategy, strategy)
    draft.set("sharding_strategy", strategy, reason)

    if strategy in _WITHOUT_REPLICAS:
        if shards != -1:
            draft.set(_SHARDS, effective, reason)
        if replicas != -1:
            draft.set(_REPLICAS, world_size // effective, reason)
    else:  # Any second mesh axis, even of size 1, changes which group FSDP uses.
        draft.set(_REPLICAS, None, reason)
        if shards != world_size:
            draft.set(_SHARDS, None, reason)


def _choose_format(draft: _Draft) -> None:
    offloads = draft.get("offload_to_cpu") is not False
    if draft.get("sharding_strategy") == "NO_SHARD" and offloads and save_format(draft.config) == "full":
        conflict = "offload_to_cpu with a full state dict conflicts with NO_SHARD"
        fallback = draft.get("fallback") or "sharded"
        if fallback == "error":
            cause = draft.changes.get("sharding_strategy")
            why = f" ({cause.reason})" if cause else ""
            raise ConfigError(
                f"fsdp_config.state_dict_type: {conflict}{why}.\n"
                "Set fsdp_config.fallback=sharded, fsdp_config.offload_to_cpu=false or fsdp_config=null."
            )
        if fallback == "local":
            draft.set("save_format", "local", conflict)
        draft.set("state_dict_type", "sharded", conflict)
    if draft.get("state_dict_type") == "local":
        draft.set("save_format", "local", "SafeCheckpointSaver writes this format")
        draft.set("state_dict_type", "sharded", "Composer refuses `local`, which save_format now carries")

"""Which part of each weight this rank holds.

Under DDP, FSDP and FSDP2 alike, a rank holds one range of consecutive elements of each flattened weight, possibly all
of them or none: its shard. The optimizer and the checkpoints work on shards, and so need no case for each wrapper.
"""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from composer_ext.errors import ComposerExtError
from composer_ext.parallel import collectives

_WRAPPER_NAMES = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's elements `start:stop` of the flattened weight `name`."""

    name: str
    shape: tuple[int, ...]  # Of the whole weight.
    start: int
    stop: int
    parameter: nn.Parameter  # What the optimizer sees: the weight, a slice of it, or a flat parameter of many.
    offset: int  # Where the elements lie within the parameter's local data.
    sharded: bool  # False if every rank holds all of the weight.
    primary: bool  # Among ranks that hold the same elements, exactly one is primary.
    module: nn.Module
    aliases: tuple[str, ...]  # The other names of a tied weight.

    def of(self, tensor: Tensor) -> Tensor:
        """Return these elements of a tensor that is laid out like the parameter: itself, its gradient or its state.

        The result is a view unless the tensor is not contiguous.
        """
        return local(tensor).reshape(-1)[self.offset : self.offset + self.stop - self.start]

    def write(self, tensor: Tensor, values: Tensor) -> None:
        """Set these elements of a tensor that is laid out like the parameter."""
        target = self.of(tensor) if local(tensor).is_contiguous() else local(tensor)
        target.copy_(values.view(target.shape))


def local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module with the prefix that its weights had before any wrapping, such as `model.norm.`."""
    while isinstance(model, DistributedDataParallel):
        model = model.module
    for path, module in model.named_modules(remove_duplicate=False):
        parts = [part for part in path.split(".") if part and part not in _WRAPPER_NAMES]
        prefix = "".join(f"{part}." for part in parts)
        yield prefix, module


def shards(model: nn.Module) -> list[Shard]:
    """List every weight once, with the same names in the same order on all ranks."""
    modules = list(named_modules(model))
    prefixes: dict[nn.Module, list[str]] = {}
    for prefix, module in modules:
        prefixes.setdefault(module, []).append(prefix)

    found: list[Shard] = []
    flattened: set[Tensor] = set()
    for module in prefixes:
        if isinstance(module, FullyShardedDataParallel) and module._handle is not None:
            found += _flat_shards(module, prefixes)
            flat = module._handle.flat_param
            flattened.update([flat, *(flat._params or ())])

    owners: dict[nn.Parameter, list[tuple[str, nn.Module]]] = {}
    for prefix, module in modules:
        for name, weight in module._parameters.items():
            if weight is not None and weight not in flattened:
                owners.setdefault(weight, []).append((prefix + name, module))
    if any(hasattr(weight, "_fsdp_flattened") for weight in owners):
        return shards(_wrapper_of(model))
    for weight, weight_owners in owners.items():
        name, module = weight_owners[0]
        placement = _placement(name, weight)
        found.append(
            Shard(
                name=name,
                shape=tuple(weight.shape),
                start=placement.start,
                stop=placement.start + local(weight).numel(),
                parameter=weight,
                offset=0,
                sharded=placement.sharded,
                primary=placement.primary,
                module=module,
                aliases=tuple(alias for alias, _ in weight_owners[1:]),
            )
        )
    return found


def _wrapper_of(model: nn.Module) -> FullyShardedDataParallel:
    """Find the FSDP wrapper around `model`. It alone knows where its shards lie, and the model has no link to it."""
    for candidate in gc.get_objects():
        if type(candidate) is FullyShardedDataParallel and candidate._modules.get("_fsdp_wrapped_module") is model:
            return candidate
    raise ComposerExtError("FSDP has sharded this module as part of a larger model. Pass the whole model.")


class _Placement(NamedTuple):
    """The fields of a `Shard` that say where a weight lies, unless it is in one of FSDP's flat parameters."""

    start: int
    sharded: bool
    primary: bool


def _placement(name: str, weight: Tensor) -> _Placement:
    if not isinstance(weight, DTensor):
        return _Placement(start=0, sharded=False, primary=collectives.rank() == 0)
    mesh = weight.device_mesh
    coordinates = list(mesh.get_coordinate() or [])
    sharded_axes = [axis for axis, placement in enumerate(weight.placements) if not placement.is_replicate()]
    if len(sharded_axes) != 1 or not weight.placements[sharded_axes[0]].is_shard(0):
        raise ComposerExtError(f"{name} is placed as {weight.placements}. Tensor parallelism is not supported.")
    (axis,) = sharded_axes
    shard_count = mesh.size(axis)
    rows_per_shard = (len(weight) + shard_count - 1) // shard_count
    first_row = min(len(weight), rows_per_shard * coordinates[axis])
    row_size = torch.Size(weight.shape[1:]).numel()
    replica_coordinates = coordinates[:axis] + coordinates[axis + 1 :]
    is_first_replica = all(coordinate == 0 for coordinate in replica_coordinates)
    return _Placement(start=first_row * row_size, sharded=shard_count > 1, primary=is_first_replica)


def _flat_shards(wrapper: FullyShardedDataParallel, prefixes: dict[nn.Module, list[str]]) -> Iterator[Shard]:
    handle = wrapper._handle
    assert handle is not None
    flat = handle.flat_param
    sharded = handle.uses_sharded_strategy
    # The replica that includes rank 0 is the primary one.
    replica_ranks = dist.get_process_group_ranks(handle.process_group) if sharded else [collectives.rank()]
    primary = 0 in replica_ranks
    members = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    for index, (info, shape, shard_info) in enumerate(members):
        names = [prefix + info.param_name for prefix in prefixes[info.module]]
        for tied in flat._shared_param_infos:
            if tied.prim_module is info.module and tied.prim_param_name == info.param_name:
                names += [prefix + tied.param_name for prefix in prefixes[tied.module]]
        name, *aliases = dict.fromkeys(names)
        if flat._params:  # With use_orig_params, each weight is still a parameter of its own.
            parameter, offset = flat._params[index], 0
        else:
            parameter, offset = flat, shard_info.offset_in_shard or 0
        start = shard_info.intra_param_start_idx or 0  # These fields are None if this rank has none of the weight.
        yield Shard(
            name=name,
            shape=tuple(shape),
            start=start,
            stop=start + (shard_info.numel_in_shard or 0),
            parameter=parameter,
            offset=offset,
            sharded=sharded,
            primary=primary,
            module=info.module,
            aliases=tuple(aliases),
        )


def by_parameter(found: list[Shard]) -> dict[Tensor, list[Shard]]:
    shards_of: dict[Tensor, list[Shard]] = {}
    for shard in found:
        shards_of.setdefault(shard.parameter, []).append(shard)
    return shards_of


def gather(shard: Shard) -> Tensor:
    """Return the whole weight, on the host of every rank. All ranks must call this."""
    if not shard.sharded:
        return shard.of(shard.parameter).cpu().view(shard.shape)
    whole = torch.zeros(shard.shape, dtype=shard.parameter.dtype)
    if shard.primary:
        whole.view(-1)[shard.start : shard.stop] = shard.of(shard.parameter)
    return collectives.sum_over_ranks(whole)

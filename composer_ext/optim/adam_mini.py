"""Adam-mini as a torch optimizer."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from composer_ext.errors import ConfigError, first_line
from composer_ext.optim.partition import STACKED_EXPERTS, partition
from composer_ext.optim.update import Weight
from composer_ext.parallel import collectives, layout
from composer_ext.tensors import rounding

log = logging.getLogger(__name__)

_VERSION = 1
# Second moments travel in the first parameter group. Under `state`, FSDP would slice them as if they had one value
# per weight, and torch would cast them to the weights' dtype.
_BLOCKS = "adam_mini"
_BUCKET = 1 << 20  # Elements. On an unsharded CPU model, this many are updated while their gradient is still in cache.
_WORTH_COMPILING = 1 << 24  # Elements. The kernel takes a second or two to compile.


class _Trained(NamedTuple):
    """A weight that is trained, and its parameter group."""

    weight: Weight
    group: dict[str, Any]

    @property
    def has_gradient(self) -> bool:
        return self.weight.shard.parameter.grad is not None


class AdamMini(torch.optim.Optimizer):
    """AdamW with one second moment for each block of weights, and so half its state.

    The update is the same in one process, under DDP, and under any FSDP or FSDP2 sharding or offload. Build the
    optimizer before or after wrapping the model.

    Args:
        model: The model, from which the blocks are found. `describe()` lists them.
        weight_decay: Multiplied by `lr`, as in torch's AdamW. Norms and biases never decay.
        params: Parameters or parameter groups of `model`. By default, all of them.
        momentum_dtype: `torch.float32` or `torch.bfloat16`. By default bfloat16 for bfloat16 weights, else float32.
            Whatever is stored in bfloat16, weight or momentum, is rounded stochastically.
    """

    moments_per_weight = 1
    needs_no_closure = True

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | None = None,
        momentum_dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError("AdamMini finds its blocks from the model: call AdamMini(model, lr=..., params=groups).")
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not value >= 0:
                raise ConfigError(f"{name}: {value} must not be negative.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ConfigError(f"betas: {betas} must be two numbers from 0 up to 1.")
        if momentum_dtype not in (None, torch.float32, torch.bfloat16):
            raise ConfigError(f"momentum_dtype: {momentum_dtype} is neither torch.float32 nor torch.bfloat16.")
        self._model = model
        self._momentum_dtype = momentum_dtype
        self._weights: dict[str, Weight] = {}
        self._bound_to: list[Any] | None = None
        self._scaled: set[Weight] | None = None  # Within `stepping_in_parts`: the weights whose scales are ready.
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        super().__init__(model.parameters() if params is None else params, defaults)

    def describe(self) -> str:
        """Return a table of the trained weights and their blocks."""
        rows = [("weight", "shape", "blocks", "one for each")]
        for weight, _ in self._trained_weights():
            shard = weight.shard
            rows.append((shard.name, str(list(shard.shape)), str(weight.partition.blocks), weight.partition.rule))
        return tabulate(rows, tablefmt="plain", disable_numparse=True)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        trained = self._trained_weights()
        if self._scaled is not None:
            part = [item for item in trained if item.has_gradient and item.weight in self._scaled]
            self._update_weights(part)
        elif _is_sharded(trained):
            self._sum_squares([item for item in trained if item.has_gradient])
            with_gradient = self._total_across_ranks(trained)
            self._update_scales(with_gradient)
            self._update_weights(with_gradient)
        else:
            with_gradient = [item for item in trained if item.has_gradient]
            remaining = self._step_with_kernel(with_gradient)
            for bucket in _buckets(remaining):
                self._sum_squares(bucket)
                self._update_scales(bucket)
                self._update_weights(bucket)
        return loss

    @contextmanager
    def _stepping_in_parts(self) -> Iterator[None]:
        """Open this while all gradients are in place. Within it, each `step` may see only some, and the ranks of a
        sharded model need no further collective. Offload steps so, with one part's momentum on the device."""
        trained = self._trained_weights()
        if _is_sharded(trained):
            with torch.no_grad():
                self._sum_squares([item for item in trained if item.has_gradient])
                with_gradient = self._total_across_ranks(trained)
                self._update_scales(with_gradient)
            self._scaled = {item.weight for item in with_gradient}
        try:
            yield
        finally:
            self._scaled = None

    def _momentum(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        if not state:
            dtype = self._momentum_dtype_for(parameter)
            state["exp_avg"] = torch.zeros_like(parameter, dtype=dtype, memory_format=torch.contiguous_format)
        return state["exp_avg"]

    def _step_with_kernel(self, trained: list[_Trained]) -> list[_Trained]:
        """Update the weights that the one-pass kernel can take, and return the others."""
        elements_on_cpu = sum(weight.shard.stop for weight, _ in trained if weight.shard.parameter.is_cpu)
        if elements_on_cpu < _WORTH_COMPILING:
            return trained
        supported: list[_Trained] = []
        others: list[_Trained] = []
        for item in trained:
            parameter, blocks = item.weight.shard.parameter, item.weight.partition
            tensors = (parameter, parameter.grad, self._momentum(parameter))
            if blocks.by_column or blocks.pooled or not all(map(_is_plain_float32, tensors)):
                others.append(item)
            else:
                supported.append(item)
        if supported:
            self._run_kernel(supported)
        return others

    def _run_kernel(self, trained: list[_Trained]) -> None:
        from composer_ext.optim import kernel

        buffers, scalars = [], []
        for weight, group in trained:
            weight.step += 1
            parameter = weight.shard.parameter
            assert parameter.grad is not None
            offset_bytes = weight.shard.offset * torch.float32.itemsize
            buffers.append(
                kernel.Buffers(
                    values=parameter.data_ptr() + offset_bytes,
                    gradient=parameter.grad.data_ptr() + offset_bytes,
                    momentum=self._momentum(parameter).data_ptr() + offset_bytes,
                    second_moment=weight.second_moment.data_ptr(),
                    rows=weight.partition.moments,
                    width=weight.partition.width,
                )
            )
            beta1, beta2 = group["betas"]
            scalars.append(kernel.Scalars(1 - beta1, 1 - beta2, *weight.coefficients(group)))
        kernel.update(buffers, scalars)
        # The kernel writes through raw pointers, which autograd cannot see.
        torch.autograd.graph.increment_version([weight.shard.parameter for weight, _ in trained])

    def _sum_squares(self, trained: list[_Trained]) -> None:
        """Leave each block's sum of squared gradients on this rank in `squares`."""
        if trained:
            torch._foreach_zero_([weight.squares for weight, _ in trained])
        for weight, _ in self._fused(trained, updates=False):
            assert weight.shard.parameter.grad is not None
            if weight.shard.parameter.grad.is_sparse:
                raise ConfigError(f"{weight.shard.name}: AdamMini does not take sparse gradients.")
            weight.add_squares(weight.shard.of(weight.shard.parameter.grad))

    def _fused(self, trained: list[_Trained], updates: bool) -> list[_Trained]:
        """Sum the squares of the weights that the GPU's kernels can take, or update them. Return the others."""
        others: list[_Trained] = []
        by_kind: dict[Any, list[_Trained]] = defaultdict(list)
        for item in trained:
            parameter = item.weight.shard.parameter
            kind = parameter.device, parameter.dtype, self._momentum_dtype_for(parameter)
            (by_kind[kind] if _suits_gpu_kernel(item.weight) and _has_gpu_kernel(*kind) else others).append(item)
        for items in by_kind.values():
            from composer_ext.optim import gpu_kernel

            works = [self._gpu_work(item, updates) for item in items]
            (gpu_kernel.update if updates else gpu_kernel.sum_squares)(works)
            if updates:
                torch.autograd.graph.increment_version([weight.shard.parameter for weight, _ in items])
        return others

    def _gpu_work(self, item: _Trained, updates: bool) -> Any:
        from composer_ext.optim.gpu_kernel import Work

        (weight, group), shard = item, item.weight.shard
        assert shard.parameter.grad is not None
        values, gradient = shard.of(shard.parameter), shard.of(shard.parameter.grad)
        if not updates:  # The momentum may be offloaded, and is not read.
            return Work(values, gradient, gradient, weight.squares, shard.start, weight.partition.width)
        tensors = values, gradient, shard.of(self._momentum(shard.parameter)), weight.squares
        values_noise, momentum_noise = map(rounding.start_of, weight.noise_keys)
        _, decay, step_size = weight.coefficients(group)
        scalars = 1 - group["betas"][0], decay, step_size
        return Work(*tensors, shard.start, weight.partition.width, values_noise, momentum_noise, *scalars)

    def _total_across_ranks(self, trained: list[_Trained]) -> list[_Trained]:
        """Total the squares, and return the weights that have a gradient on any rank."""
        # Without a gradient, the squares are left from the last step. On a replica, they would be counted twice.
        excluded = [item.weight.squares for item in trained if not (item.has_gradient and item.weight.shard.primary)]
        if excluded:
            torch._foreach_zero_(excluded)

        has_gradient = torch.tensor([float(item.has_gradient) for item in trained])
        for device in dict.fromkeys([*self._squares_by_device, has_gradient.device]):  # So no GPU is waited for.
            parts = [part for part in (*self._squares_by_device.values(), has_gradient) if part.device == device]
            totals = collectives.sum_over_ranks(torch.cat(parts)).split([len(part) for part in parts])
            torch._foreach_copy_(parts, totals)
        return [item for item, ranks in zip(trained, has_gradient.tolist(), strict=True) if ranks]

    def _update_scales(self, trained: list[_Trained]) -> None:
        """Update the second moments from `squares`, and leave each block's scale there."""
        if not trained:
            return
        weights = [item.weight for item in trained]
        for weight in weights:
            weight.step += 1
            weight.average_within_heads()

        second_moments = [weight.second_moment for weight in weights]
        squares = [weight.squares for weight in weights]
        beta2s = [group["betas"][1] for _, group in trained]
        torch._foreach_div_(squares, [weight.block_size for weight in weights])
        torch._foreach_lerp_(second_moments, squares, [1 - beta2 for beta2 in beta2s])

        scales = squares  # The squares are no longer needed, so their memory takes 1 / (sqrt(second moment) + eps).
        torch._foreach_copy_(scales, second_moments)
        torch._foreach_sqrt_(scales)
        torch._foreach_add_(scales, [weight.coefficients(group).eps for weight, group in trained])
        torch._foreach_reciprocal_(scales)

    def _update_weights(self, trained: list[_Trained]) -> None:
        for weight, group in self._fused([item for item in trained if item.has_gradient], updates=True):
            shard = weight.shard
            assert shard.parameter.grad is not None
            values = shard.of(shard.parameter)
            weight.update(values, shard.of(shard.parameter.grad), shard.of(self._momentum(shard.parameter)), group)
            if not shard.parameter.is_contiguous():  # Such as channels-last: `values` is then a copy.
                shard.write(shard.parameter, values)

    def _momentum_dtype_for(self, parameter: Tensor) -> torch.dtype:
        if parameter.dtype == torch.float64:
            return parameter.dtype
        if self._momentum_dtype is not None:
            return self._momentum_dtype
        return torch.bfloat16 if parameter.dtype == torch.bfloat16 else torch.float32

    def _trained_weights(self) -> list[_Trained]:
        """Pair each trained weight with its group. Wrapping or moving the model changes both, so look each time."""
        signature = [
            [(id(param), param.shape, param.device, param.requires_grad) for param in group["params"]]
            for group in self.param_groups
        ]
        if signature != self._bound_to:
            self._bind()
            self._bound_to = signature
        return [_Trained(weight, self.param_groups[number]) for weight, number in self._group_numbers.items()]

    def _bind(self) -> None:
        """Find the model's shards and their blocks. A weight seen before keeps its step and second moments."""
        shards = layout.shards(self._model)
        modules = dict(layout.named_modules(self._model))
        group_of = {
            parameter: number for number, group in enumerate(self.param_groups) for parameter in group["params"]
        }
        if group_of.keys() - {shard.parameter for shard in shards}:
            raise ConfigError("params: AdamMini was given a parameter that is not part of its model.")
        trained = [
            shard
            for shard in shards
            if shard.parameter in group_of and shard.parameter.requires_grad and 0 not in shard.shape
        ]
        partitions = {shard: partition(shard, modules) for shard in trained}

        self._squares_by_device: dict[torch.device, Tensor] = {}
        for device in dict.fromkeys(shard.parameter.device for shard in trained):
            on_device = [shard for shard in trained if shard.parameter.device == device]
            sizes = [partitions[shard].moments for shard in on_device]
            self._squares_by_device[device] = torch.zeros(sum(sizes), device=device)
            for shard, squares in zip(on_device, self._squares_by_device[device].split(sizes), strict=True):
                weight = Weight(shard, partitions[shard], torch.zeros_like(squares), squares)
                if earlier := self._weights.get(shard.name):
                    weight.step = earlier.step
                    weight.second_moment = earlier.second_moment.to(device)
                self._weights[shard.name] = weight
        self._group_numbers = {self._weights[shard.name]: group_of[shard.parameter] for shard in trained}

    def state_dict(self) -> dict[str, Any]:
        blocks = {
            weight.shard.name: {"step": weight.step, "second_moment": weight.second_moment}
            for weight, _ in self._trained_weights()
        }
        state_dict = super().state_dict()
        state_dict["param_groups"][0][_BLOCKS] = {"version": _VERSION, "weights": blocks}
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved_groups = [dict(group) for group in state_dict["param_groups"]]
        saved = saved_groups[0].pop(_BLOCKS, None)
        if saved is None or saved["version"] > _VERSION:
            raise ConfigError("optimizer: this state is not AdamMini's, or is from a newer composer-ext.")
        weights = [weight for weight, _ in self._trained_weights()]
        second_moments = [_saved_second_moment(saved["weights"], weight) for weight in weights]

        # torch would cast the momentum to its weight's dtype, so it is put in place here.
        super().load_state_dict({"state": {}, "param_groups": saved_groups})
        for group, saved_group in zip(self.param_groups, saved_groups, strict=True):
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                if entries := state_dict["state"].get(key):
                    if entries["exp_avg"].shape != parameter.shape:
                        raise ConfigError("optimizer: the saved momentum does not fit the shapes of these weights.")
                    dtype = self._momentum_dtype_for(parameter)
                    self.state[parameter] = {"exp_avg": entries["exp_avg"].to(parameter.device, dtype).contiguous()}
        for weight, second_moment in zip(weights, second_moments, strict=True):
            weight.step = int(saved["weights"][weight.shard.name]["step"])
            weight.second_moment.copy_(second_moment)


def _saved_second_moment(saved: dict[str, Any], weight: Weight) -> Tensor:
    name, shape = weight.shard.name, weight.shard.shape
    moments = saved[name]["second_moment"] if name in saved else torch.empty(0)
    if weight.partition.rule == STACKED_EXPERTS and len(moments) == shape[0]:
        moments = moments.repeat_interleave(shape[1])  # A migration: release 08af28f saved one for each expert.
    if moments.shape != weight.second_moment.shape:
        raise ConfigError(f"optimizer: the saved state does not fit the blocks of {name}.")
    return moments


def stepping_in_parts(optimizer: torch.optim.Optimizer) -> AbstractContextManager[None]:
    """Other optimizers treat each weight by itself, and need no warning."""
    return optimizer._stepping_in_parts() if isinstance(optimizer, AdamMini) else nullcontext()


def _is_sharded(trained: list[_Trained]) -> bool:
    return any(weight.shard.sharded for weight, _ in trained)


def _suits_gpu_kernel(weight: Weight) -> bool:
    parameter = weight.shard.parameter
    is_plain = parameter.grad is not None and not parameter.grad.is_sparse and parameter.grad.dtype == parameter.dtype
    has_rows = parameter.is_contiguous() and not weight.partition.by_column and weight.shard.stop > weight.shard.start
    return is_plain and has_rows and parameter.dtype in (torch.float32, torch.bfloat16)


@functools.cache
def _has_gpu_kernel(device: torch.device, values_dtype: torch.dtype, momentum_dtype: torch.dtype) -> bool:
    if device.type != "cuda":
        return False
    try:
        from composer_ext.optim import gpu_kernel

        gpu_kernel.try_out(device, values_dtype, momentum_dtype)
    except Exception as error:  # Triton needs a C compiler and a card that it knows, and says so in many ways.
        log.info("AdamMini steps weight by weight, since its kernel does not run here: %s", first_line(error))
        return False
    return True


def _is_plain_float32(tensor: Tensor | None) -> bool:
    if tensor is None or not tensor.is_cpu or tensor.is_sparse or isinstance(tensor, DTensor):
        return False
    return tensor.dtype == torch.float32 and tensor.is_contiguous()


def _buckets(trained: list[_Trained]) -> Iterator[list[_Trained]]:
    """Group CPU weights into buckets that fit in cache. On a GPU, all weights make one bucket."""
    bucket: list[_Trained] = []
    size = 0
    for item in trained:
        bucket.append(item)
        shard = item.weight.shard
        size += shard.stop - shard.start
        if size >= _BUCKET and shard.parameter.is_cpu:
            yield bucket
            bucket, size = [], 0
    yield bucket

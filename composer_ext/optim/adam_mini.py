"""Adam-mini as a torch optimizer."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from composer_ext.errors import ConfigError
from composer_ext.optim.partition import partition
from composer_ext.optim.update import Weight
from composer_ext.parallel import collectives, layout

_VERSION = 1
# Second moments travel in the first parameter group. Under `state`, FSDP would slice them as if they had one value
# per weight, and torch would cast them to the weights' dtype.
_BLOCKS = "adam_mini"
_WAVE = 1 << 20  # Elements. On an unsharded CPU model, this many are updated while their momentum is still in cache.
_WORTH_COMPILING = 1 << 24  # Elements. The kernel takes a second or two to compile.
_BATCHING_DEVICES = ("cuda",)

Work = tuple[Weight, dict[str, Any]]  # A weight and its parameter group.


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
        self._model, self._momentum_dtype = model, momentum_dtype
        self._weights: dict[str, Weight] = {}
        self._bound_to: list[Any] | None = None
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        super().__init__(model.parameters() if params is None else params, defaults)

    def describe(self) -> str:
        """Return a table of the trained weights and their blocks."""
        rows = [("weight", "shape", "blocks", "one for each")] + [
            (weight.shard.name, str(list(weight.shard.shape)), str(weight.partition.blocks), weight.partition.rule)
            for weight, _ in self._work()
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        work = self._work()
        if any(weight.shard.sharded for weight, _ in work):
            self._update(self._absorb_across_ranks(work))
        else:
            for wave in _waves(self._fused([item for item in work if item[0].shard.parameter.grad is not None])):
                self._absorb(wave)
                self._update(wave)
        return loss

    def _momentum(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        if not state:
            dtype = self._momentum_dtype_for(parameter)
            state["exp_avg"] = torch.zeros_like(parameter, dtype=dtype, memory_format=torch.contiguous_format)
        return state["exp_avg"]

    def _fused(self, work: list[Work]) -> list[Work]:
        """Update the weights that the one-pass kernel can take, and return the others."""
        if sum(weight.shard.stop for weight, _ in work if weight.shard.parameter.is_cpu) < _WORTH_COMPILING:
            return work
        places, numbers, parameters, others = [], [], [], []
        for weight, group in work:
            shard, blocks = weight.shard, weight.partition
            tensors = shard.parameter, shard.parameter.grad, self._momentum(shard.parameter)
            if blocks.by_column or blocks.pooled or not all(map(_is_plain_float32, tensors)):
                others.append((weight, group))
                continue
            weight.step += 1
            addresses = (tensor.data_ptr() + 4 * shard.offset for tensor in tensors if tensor is not None)
            places.append((*addresses, weight.second_moment.data_ptr(), blocks.moments, blocks.width))
            numbers.append((1 - group["betas"][0], 1 - group["betas"][1], *weight.coefficients(group)))
            parameters.append(shard.parameter)
        if parameters:
            from composer_ext.optim import kernel

            kernel.update(places, numbers)
            torch.autograd.graph.increment_version(parameters)
        return others

    def _absorb(self, work: list[Work]) -> None:
        if work:
            torch._foreach_zero_([weight.squares for weight, _ in work])
        batch = []
        for weight, group in work:
            shard = weight.shard
            gradient = shard.parameter.grad
            assert gradient is not None
            if gradient.is_sparse:
                raise ConfigError(f"{shard.name}: AdamMini does not take sparse gradients.")
            gradient, momentum, beta1 = shard.of(gradient), shard.of(self._momentum(shard.parameter)), group["betas"][0]
            batched = _is_batched(gradient) and _is_batched(momentum)
            weight.absorb(gradient, None if batched else momentum, beta1)
            if batched:
                batch.append((momentum, gradient, 1 - beta1))
        if batch:
            momenta, gradients, gains = zip(*batch, strict=True)
            torch._foreach_lerp_(momenta, gradients, gains)

    def _absorb_across_ranks(self, work: list[Work]) -> list[Work]:
        """Total the squares in the step's one collective, and return the weights that have a gradient on any rank."""
        here = [weight.shard.parameter.grad is not None for weight, _ in work]
        self._absorb([item for item, present in zip(work, here, strict=True) if present])
        silent = [w.squares for (w, _), present in zip(work, here, strict=True) if not (present and w.shard.primary)]
        if silent:
            torch._foreach_zero_(silent)
        parts = list(self._squares.values())
        device = parts[0].device
        packed = torch.cat([*(part.to(device) for part in parts), torch.tensor(here, device=device)])
        *totals, anywhere = collectives.sum_over_ranks(packed).split([*map(len, parts), len(here)])
        torch._foreach_copy_(parts, totals)
        return [item for item, present in zip(work, anywhere.tolist(), strict=True) if present]

    def _update(self, work: list[Work]) -> None:
        if not work:
            return
        for weight, _ in work:
            weight.step += 1
            weight.pool()
        moments, scales = [weight.second_moment for weight, _ in work], [weight.squares for weight, _ in work]
        coefficients = [weight.coefficients(group) for weight, group in work]
        torch._foreach_div_(scales, [weight.block_size for weight, _ in work])
        torch._foreach_lerp_(moments, scales, [1 - group["betas"][1] for _, group in work])
        torch._foreach_copy_(scales, moments)
        torch._foreach_sqrt_(scales)
        torch._foreach_add_(scales, [eps for eps, _, _ in coefficients])
        torch._foreach_reciprocal_(scales)
        decays = {
            weight: decay
            for (weight, _), (_, decay, _) in zip(work, coefficients, strict=True)
            if decay != 1 and _is_batched(weight.shard.parameter)
        }
        if decays:
            torch._foreach_mul_([weight.shard.of(weight.shard.parameter) for weight in decays], list(decays.values()))
        for (weight, _), (_, decay, rate) in zip(work, coefficients, strict=True):
            shard = weight.shard
            if shard.parameter.grad is None:
                continue
            values = shard.of(shard.parameter)
            weight.move(values, shard.of(self._momentum(shard.parameter)), 1 if weight in decays else decay, rate)
            if not shard.parameter.is_contiguous():  # Such as channels-last: `values` is then a copy.
                shard.write(shard.parameter, values)

    def _momentum_dtype_for(self, parameter: Tensor) -> torch.dtype:
        if parameter.dtype == torch.float64:
            return parameter.dtype
        return self._momentum_dtype or (parameter.dtype if parameter.dtype == torch.bfloat16 else torch.float32)

    def _work(self) -> list[Work]:
        """Pair each trained weight with its group. Wrapping or moving the model changes both, so look each time."""
        now = [[(id(p), p.shape, p.device, p.requires_grad) for p in group["params"]] for group in self.param_groups]
        if now != self._bound_to:
            self._bind()
            self._bound_to = now
        return [(weight, self.param_groups[number]) for weight, number in self._trained]

    def _bind(self) -> None:
        shards, modules = layout.shards(self._model), dict(layout.named_modules(self._model))
        group_of = {
            parameter: number for number, group in enumerate(self.param_groups) for parameter in group["params"]
        }
        if group_of.keys() - {shard.parameter for shard in shards}:
            raise ConfigError("params: AdamMini was given a parameter that is not part of its model.")
        trained = [s for s in shards if s.parameter in group_of and s.parameter.requires_grad and all(s.shape)]
        partitions = {shard: partition(shard, modules) for shard in trained}

        self._squares: dict[torch.device, Tensor] = {}
        for device in dict.fromkeys(shard.parameter.device for shard in trained):
            there = [shard for shard in trained if shard.parameter.device == device]
            sizes = [partitions[shard].moments for shard in there]
            self._squares[device] = torch.zeros(sum(sizes), device=device)
            for shard, squares in zip(there, self._squares[device].split(sizes), strict=True):
                weight = Weight(shard, partitions[shard], torch.zeros_like(squares), squares)
                if earlier := self._weights.get(shard.name):
                    weight.step, weight.second_moment = earlier.step, earlier.second_moment.to(device)
                self._weights[shard.name] = weight
        self._trained = [(self._weights[shard.name], group_of[shard.parameter]) for shard in trained]

    def state_dict(self) -> dict[str, Any]:
        blocks = {w.shard.name: {"step": w.step, "second_moment": w.second_moment} for w, _ in self._work()}
        packed = super().state_dict()
        packed["param_groups"][0][_BLOCKS] = {"version": _VERSION, "weights": blocks}
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        first, *others = (dict(group) for group in state_dict["param_groups"])
        saved = first.pop(_BLOCKS, None)
        if saved is None or saved["version"] > _VERSION:
            raise ConfigError("optimizer: this state is not AdamMini's, or is from a newer composer-ext.")
        weights = [weight for weight, _ in self._work()]
        for weight in weights:
            found = saved["weights"].get(weight.shard.name)
            if found is None or found["second_moment"].shape != weight.second_moment.shape:
                raise ConfigError(f"optimizer: the saved state does not fit the blocks of {weight.shard.name}.")

        # torch would cast the momentum to its weight's dtype, so it is put in place here.
        super().load_state_dict({"state": {}, "param_groups": [first, *others]})
        for group, saved_group in zip(self.param_groups, (first, *others), strict=True):
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                if entries := state_dict["state"].get(key):
                    if entries["exp_avg"].shape != parameter.shape:
                        raise ConfigError("optimizer: the saved momentum does not fit the shapes of these weights.")
                    dtype = self._momentum_dtype_for(parameter)
                    self.state[parameter] = {"exp_avg": entries["exp_avg"].to(parameter.device, dtype).contiguous()}
        for weight in weights:
            found = saved["weights"][weight.shard.name]
            weight.step = int(found["step"])
            weight.second_moment.copy_(found["second_moment"])


def _is_batched(tensor: Tensor) -> bool:
    """On a GPU, launches cost more than cache misses, so whatever needs no per-block scale is done for all at once."""
    return tensor.device.type in _BATCHING_DEVICES and tensor.dtype == torch.float32 and tensor.is_contiguous()


def _is_plain_float32(tensor: Tensor | None) -> bool:
    if tensor is None or not tensor.is_cpu or tensor.is_sparse or isinstance(tensor, DTensor):
        return False
    return tensor.dtype == torch.float32 and tensor.is_contiguous()


def _waves(work: list[Work]) -> Iterator[list[Work]]:
    wave: list[Work] = []
    size = 0
    for item in work:
        wave.append(item)
        shard = item[0].shard
        size += shard.stop - shard.start
        if size >= _WAVE and shard.parameter.is_cpu:
            yield wave
            wave, size = [], 0
    yield wave

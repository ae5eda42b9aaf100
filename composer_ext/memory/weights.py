"""Run a model whose weights stay on the host or in files, and come to the device a block ahead of their use.

While a module runs, copies on the device stand in for its parameters, and pass their gradients back to them. So the
parameters are always the real weights, and the optimizer and the checkpoints need not know. accelerate's hooks serve
only for inference, and FSDP's offload pins a whole copy of the weights and cannot leave them in files.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.memory.store import Store
from composer_ext.models import hub
from composer_ext.models.placement import Placement
from composer_ext.tensors import pages


def rounded_by_autocast(model: Any, dtype: torch.dtype) -> dict[Tensor, torch.dtype]:
    """Return the weights that, with their gradients, can travel in the `dtype` of autocast and change no number."""
    modules = (module for block in hub.blocks_of(model) for module in block.modules())
    linear = [module.weight for module in modules if type(module) is nn.Linear]
    return dict.fromkeys(linear if dtype != torch.float32 else (), dtype)


def move_out(model: nn.Module, dtype: torch.dtype, folder: Path | None) -> None:
    """Copy freshly loaded weights to where they can be trained: host memory, or scratch files in `folder`."""
    weights: list[Tensor] = list(model.parameters())
    pages.note_read_only(weights)
    store = Store(weights, folder)
    for weight in store.weights:
        copy = store.offloaded_copy("weight", weight, dtype)
        store.put(weight, copy)
        store.wait()
        weight.data = copy


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor, add_gradient: Callable[[Tensor, Tensor], None]) -> Tensor:
        ctx.add_gradient = partial(add_gradient, weight)
        return copy.view_as(copy)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.add_gradient(gradient)
        return None, None, None


def _add_to_own_gradient(weight: Tensor, gradient: Tensor) -> None:
    weight.grad = gradient.to(weight) + (0 if weight.grad is None else weight.grad)


@dataclass(eq=False)
class _Unit:
    """Weights that travel together: a block's, or those of one module outside the blocks."""

    module: nn.Module
    is_block: bool
    copies: dict[Tensor, Tensor] = field(default_factory=dict)
    while_running: ExitStack = field(default_factory=ExitStack)

    def weights(self) -> list[nn.Parameter]:
        return list(self.module.parameters(recurse=self.is_block))


class OffloadedWeights:
    """A unit stays on the device until another begins, so one that runs many times in a row is fetched once.

    To train, recompute the blocks afterwards. Otherwise the backward pass would keep every copy.
    """

    def __init__(self, model: Any, placement: Placement, dtypes: Mapping[Tensor, torch.dtype] | None = None):
        """`dtypes` are for the weights that do not compute in that of the `placement`."""
        self.device, self.dtype = placement
        self._dtype_of = lambda weight: (dtypes or {}).get(weight, placement.dtype)
        self.add_gradient: Callable[[Tensor, Tensor], None] = _add_to_own_gradient  # `Offload` takes this over.
        self._store = Store([], None, self.device)
        self._fetched: set[_Unit] = set()
        self._units: list[_Unit] = []  # In the order of a forward pass. Norms are too small to be among them.
        self._latest = -1
        model.placement = placement
        blocks = set(hub.blocks_of(model))
        within_blocks = {module for block in blocks for module in block.modules()}
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))
            if module in blocks or (module not in within_blocks and list(module.parameters(recurse=False))):
                self._attach(_Unit(module, module in blocks))

    def release(self) -> None:
        """Forget the copies. Call this before the weights change."""
        self._keep_only(lambda _: False)
        self._latest = -1

    def _attach(self, unit: _Unit) -> None:
        module = unit.module
        if any(weight.ndim > 1 for weight in unit.weights()):
            self._units.append(unit)
        if unit.is_block:  # Hooks would not run again when the block is recomputed.
            module.forward = partial(self._run_block, unit, module.forward)
        elif type(module) is nn.Embedding:  # A few rows are looked up where the table is.
            module.register_forward_pre_hook(partial(self._before_lookup, unit))
            module.register_forward_hook(self._after_lookup, prepend=True)
        else:
            module.register_forward_pre_hook(lambda *_: self._begin(unit))
            module.register_forward_hook(lambda *_: unit.while_running.close(), always_call=True)

    def _run_block(self, unit: _Unit, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        mask = options.get("attention_mask")
        if isinstance(mask, Tensor) and mask.is_floating_point():  # Gemma makes it in the dtype of a stored weight.
            options["attention_mask"] = mask.to(torch.promote_types(mask.dtype, self.dtype))
        with unit.while_running:
            self._begin(unit)
            return forward(*inputs, **options)

    def _before_lookup(self, unit: _Unit, table: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
        self._fetched.add(unit)
        self._look_ahead(self._make_room(unit))
        return (inputs[0].to(table.weight.device),)

    def _after_lookup(self, table: Any, _: Any, rows: Tensor) -> Tensor:
        return rows.to(self.device, self._dtype_of(table.weight))

    def _begin(self, unit: _Unit) -> None:
        is_repeated = unit in self._fetched and self._is_latest(unit)
        upcoming = self._make_room(unit)
        if unit not in self._fetched:
            self._fetch(unit)
        if not is_repeated:  # Or this would wait for the next block too.
            self._store.wait()
        self._look_ahead(upcoming)
        for module in unit.module.modules() if unit.is_block else [unit.module]:
            parameters: dict[str, Any] = module._parameters
            for name, weight in parameters.items():
                if weight in unit.copies:
                    unit.while_running.callback(parameters.__setitem__, name, weight)
                    parameters[name] = _StandIn.apply(weight, unit.copies[weight], self.add_gradient)
                elif weight is not None:
                    pages.prepare_to_read(weight)

    def _is_latest(self, unit: _Unit) -> bool:
        return self._latest >= 0 and self._units[self._latest] is unit

    def _make_room(self, unit: _Unit) -> _Unit | None:
        """Return the block that will follow: the next, or in the backward pass the one before."""
        if unit not in self._units or self._is_latest(unit):
            return None
        index = self._units.index(unit)
        following = index - 1 if 0 < index < self._latest else index + 1
        self._latest = index
        self._keep_only(lambda other: other is unit or other not in self._units)
        return next((other for other in self._units[following : following + 1] if other.is_block), None)

    def _keep_only(self, stays: Callable[[_Unit], bool]) -> None:
        self._store.wait()
        for unit in [unit for unit in self._fetched if not stays(unit)]:
            self._fetched.remove(unit)
            unit.copies.clear()
            pages.release(*unit.weights())

    def _look_ahead(self, unit: _Unit | None) -> None:
        if unit is not None and unit not in self._fetched:
            self._fetch(unit)

    def _fetch(self, unit: _Unit) -> None:
        self._fetched.add(unit)
        for weight in unit.weights():
            pages.read_ahead(weight)
            if self._needs_copy(weight):
                unit.copies[weight], _ = self._store.get(weight.detach(), self.device, self._dtype_of(weight))

    def _needs_copy(self, weight: Tensor) -> bool:
        """A CPU computes straight from the file."""
        return weight.device != self.device or weight.dtype != self._dtype_of(weight)

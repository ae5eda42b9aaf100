"""Attach gates to a stock model with hooks, so that it computes what the cut model will."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.models.families import Norm
from composer_ext.pruning.parts import Parts
from composer_ext.pruning.selection import Units


def gated(parts: Parts, current: Callable[[], Units], axes: Collection[str] | None = None) -> ExitStack:
    """Multiply the model's units by the gates that `current` returns, until the result is closed.

    Axes not among `axes` get no hook, and so cost nothing.
    """
    shape, hooks = parts.shape, ExitStack()

    def wanted(*names: str) -> bool:
        return axes is None or any(name in axes for name in names)

    def heads(index: int) -> Tensor:
        gates = current()
        by_head = gates.heads[index] * gates.groups[index].repeat_interleave(shape.group_size)
        return by_head.repeat_interleave(shape.head_dim)

    def neurons(index: int) -> Tensor:
        return current().neurons[index]

    def branch(index: int) -> Tensor:
        gates = current()
        return gates.layers[index] * gates.hidden if wanted("hidden") else gates.layers[index]

    def scale_input(module: nn.Module, gate: Callable[[], Tensor]) -> None:
        hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: (_times(inputs[0], gate()),)))

    def scale_output(module: nn.Module, gate: Callable[[], Tensor]) -> None:
        hooks.enter_context(module.register_forward_hook(lambda _, __, output: _times(output, gate())))

    for index, layer in enumerate(parts.layers):
        if wanted("heads", "groups"):
            scale_input(layer.attention_out, partial(heads, index))
        if wanted("neurons"):
            scale_input(layer.mlp_out, partial(neurons, index))
        if wanted("layers", "hidden"):
            scale_output(layer.attention_out, partial(branch, index))
            scale_output(layer.mlp_out, partial(branch, index))
    if wanted("hidden"):
        scale_output(parts.embedding, lambda: current().hidden)
        for norm in parts.norms:
            # Set on the instance, in place of a hook, so that the stock norm is not computed and thrown away.
            norm.forward = partial(_norm_over_kept, norm, parts.family.norm, current)
            hooks.callback(delattr, norm, "forward")
    return hooks


def _times(tensor: Tensor, gate: Tensor) -> Tensor:
    return tensor * gate.to(tensor.dtype)


def _norm_over_kept(norm: Any, kind: Norm, current: Callable[[], Units], hidden: Tensor) -> Tensor:
    """Normalise over the channels whose gate is open. The others hold zeros, as everything that writes is gated."""
    gate = current().hidden
    kept = gate > 0
    count = kept.sum().clamp_min(1)
    x = hidden.float()
    if kind.centred:
        x = (x - x.sum(-1, keepdim=True) / count) * kept
    epsilon = getattr(norm, kind.epsilon)
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) / count + epsilon)
    scale = norm.weight + kind.offset if kind.offset else norm.weight
    output = x.to(hidden.dtype) * _times(scale, gate)
    return output if getattr(norm, "bias", None) is None else output + _times(norm.bias, gate)

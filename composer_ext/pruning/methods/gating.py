"""Attach gates to a stock model with hooks, so that it computes what the cut model will."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext import stack
from composer_ext.models.decoder import DecoderModules, Sublayer
from composer_ext.models.experts import MoE
from composer_ext.models.family import Norm
from composer_ext.pruning.selection import Units


def gated(decoder: DecoderModules, current: Callable[[], Units], axes: Collection[str] | None = None) -> ExitStack:
    """Multiply the model's units by the gates that `current` returns, until the result is closed.

    Axes not among `axes` get no hook, and so cost nothing.
    """
    shape, hooks = decoder.shape, ExitStack()
    fixed = {
        name
        for name, axis in (("hidden", "hidden_size"), ("layers", "num_hidden_layers"))
        if axis not in decoder.family.axes
    }

    def wanted(*names: str) -> bool:
        return any(name not in fixed and (axes is None or name in axes) for name in names)

    def heads(index: int) -> Tensor:
        gates = current()
        by_head = gates.heads[index] * gates.groups[index].repeat_interleave(shape.group_size)
        return by_head.repeat_interleave(shape.head_dim)

    def neurons(index: int, width: int | None) -> Tensor:
        return current().neurons[index, :width]

    def branch(index: int) -> Tensor:
        gates = current()
        return gates.layers[index] * gates.hidden if wanted("hidden") else gates.layers[index]

    def scale_input(module: nn.Module, gate: Callable[[], Tensor]) -> None:
        hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: (_times(inputs[0], gate()),)))

    def scale_output(module: nn.Module, gate: Callable[[], Tensor]) -> None:
        hooks.enter_context(module.register_forward_hook(lambda _, __, output: _times(output, gate())))

    def replace_forward(module: nn.Module, forward: Callable[[Tensor], Any]) -> None:
        """In place of a hook, so that the stock result is not computed and thrown away."""
        module.forward = forward
        hooks.callback(delattr, module, "forward")

    def normalise_over(norm: nn.Module, gate: Callable[[], Tensor], is_masked: bool) -> None:
        replace_forward(norm, partial(_norm_over_kept, norm, decoder.family.norm, gate, is_masked))

    def open_channels(axis: str, index: int) -> Tensor:
        return (getattr(current(), axis)[index] > 0).repeat_interleave(shape.head_dim)

    def mix(moe: MoE, index: int, hidden: Tensor) -> Any:
        gates = current()
        return _gated_mixture(moe, hidden, gates.experts[index], gates.neurons[index], branch(index))

    def gate_sublayer(sublayer: Sublayer, index: int) -> None:
        if sublayer.moe:
            if wanted("experts", "neurons", "layers", "hidden"):
                replace_forward(sublayer.module, partial(mix, sublayer.moe, index))
            return
        if sublayer.axis == "heads" and wanted("heads", "groups"):
            scale_input(sublayer.output, partial(heads, index))
            for norm, axis in zip(sublayer.norms_across_heads, ("heads", "groups"), strict=False):
                normalise_over(norm, partial(open_channels, axis, index), is_masked=False)
        elif sublayer.axis == "neurons" and wanted("neurons"):
            scale_input(sublayer.output, partial(neurons, index, sublayer.width))
        if sublayer.post_norm and wanted("hidden"):
            normalise_over(sublayer.post_norm, lambda: current().hidden, is_masked=False)
            scale_output(sublayer.post_norm, lambda: current().layers[index])
        elif wanted("layers", "hidden"):
            scale_output(sublayer.end, partial(branch, index))

    for index, layer in enumerate(decoder.layers):
        for sublayer in layer.sublayers:
            gate_sublayer(sublayer, index)
        if layer.last_norm and wanted("layers"):
            scale_output(layer.last_norm, partial(branch, index))
    if wanted("hidden"):
        scale_output(decoder.embedding, lambda: current().hidden)
        readers = {sublayer.norm for layer in decoder.layers for sublayer in layer.sublayers if sublayer.norm}
        for norm in (*readers, decoder.final_norm):
            normalise_over(norm, lambda: current().hidden, is_masked=True)
    return hooks


def _times(tensor: Tensor, gate: Tensor) -> Tensor:
    return tensor * gate.to(tensor.dtype)


def _gated_mixture(moe: MoE, hidden: Tensor, experts: Tensor, neurons: Tensor, branch: Tensor) -> Any:
    """No token is routed to an expert whose gate is closed."""
    tokens = hidden.flatten(0, -2)
    routing = moe.route(tokens, is_open=experts > 0)
    output = moe.output(tokens, routing, routing.tokens_of_each(), experts, neurons)
    if stack.IS_CURRENT:  # It takes the logits for its balancing term from the router's own call.
        moe.module.get_submodule(moe.router.rpartition(".")[0])(tokens, *moe.module.buffers(recurse=False))
    return moe.as_returned(_times(output, branch).view_as(hidden), routing.logits)


def _norm_over_kept(norm: Any, kind: Norm, gates: Callable[[], Tensor], is_masked: bool, hidden: Tensor) -> Tensor:
    """Normalise over the channels whose gate is open. If `hidden` is masked, the others hold zeros already."""
    gate = gates()
    kept = gate > 0
    count = kept.sum().clamp_min(1)
    x = hidden.float() if is_masked else hidden.float() * kept
    if kind.centred:
        x = (x - x.sum(-1, keepdim=True) / count) * kept
    epsilon = getattr(norm, kind.epsilon)
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) / count + epsilon)
    scale = norm.weight + kind.offset if kind.offset else norm.weight
    output = x.to(hidden.dtype) * _times(scale, gate)
    return output if getattr(norm, "bias", None) is None else output + _times(norm.bias, gate)

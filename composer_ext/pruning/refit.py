"""Repair a cut model without training: refit its projections by ridge least squares, layer after layer.

The source and the cut model are stepped through side by side. Each output projection is fitted so that the cut
model's residual stream lands on the source's, which also makes up for dropped layers and for all earlier errors.
"""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.pruning.calibration import Calibration, layer_arguments, recording
from composer_ext.pruning.cut import attention_rows
from composer_ext.pruning.parts import Layer, Parts
from composer_ext.pruning.selection import Selection

# Pulls each weight towards its old value, relative to its feature's own energy.
_RIDGE = 0.5
_INPUT_RIDGE = 0.03


class _Reached(Exception):
    """Ends a forward pass at the module of interest."""


@torch.no_grad()
def refit(student: Parts, running: Parts, stored: Parts, selection: Selection, calibration: Calibration) -> None:
    """Update `student` in place. The source is run as `running`, which may be sharded, and read as `stored`."""
    device, dtype = running.embedding.weight.device, running.embedding.weight.dtype
    batches, weights = zip(*calibration.mine(device), strict=True)
    arguments = layer_arguments(running, batches[0])
    fitter = _Fitter(calibration, weights, selection.hidden.to(device), arguments)
    narrower = student.shape.hidden_size < running.shape.hidden_size
    theirs = [running.embedding(ids) for ids in batches]
    ours = [fitter.kept(hidden) for hidden in theirs]
    kept_layers = selection.layers.tolist()

    for index, source in enumerate(running.layers):
        after_attention: list[Tensor] = []
        normed: list[tuple[Tensor, ...]] = []
        with recording(source.attention_out, source.attention_norm, source.mlp_norm) as seen:
            for number, hidden in enumerate(theirs):
                theirs[number] = source.module(hidden, **arguments)[0]
                after_attention.append(fitter.kept(hidden + seen[source.attention_out]))
                normed.append((seen[source.attention_norm], seen[source.mlp_norm]) if narrower else ())
        if index not in kept_layers:
            continue
        position = kept_layers.index(index)
        result, original = student.layers[position], stored.layers[index]
        layer = Layer.of(copy.deepcopy(result.module).to(device, dtype), student.family)
        if narrower:
            rows = attention_rows(stored, selection, position)
            inputs = [layer.attention_norm(hidden) for hidden in ours]
            fitter.readers(layer.attention_in, original.attention_in, rows, inputs, [pair[0] for pair in normed])
        features = fitter.inputs_of(layer.attention_out, layer, ours)
        middle = fitter.writer(layer.attention_out, features, ours, after_attention)
        if narrower:
            rows = [selection.neurons[position]] * len(layer.mlp_in)
            inputs = fitter.inputs_of(layer.mlp_in[0], layer, ours)
            fitter.readers(layer.mlp_in, original.mlp_in, rows, inputs, [pair[1] for pair in normed])
        features = fitter.inputs_of(layer.mlp_out, layer, ours)
        ours = fitter.writer(layer.mlp_out, features, middle, [fitter.kept(hidden) for hidden in theirs])
        for fitted, kept in zip(_fitted(layer, narrower), _fitted(result, narrower), strict=True):
            kept.load_state_dict(fitted.state_dict())

    if narrower:
        inputs = list(map(copy.deepcopy(student.final_norm).to(device, dtype), ours))
        wanted = [running.final_norm(hidden) for hidden in theirs]
        if student.head.weight is student.embedding.weight:
            fitter.rescale(student.final_norm, running.head.weight, inputs, wanted)
        else:
            fitter.readers([student.head], [stored.head], [slice(None)], inputs, wanted)


def _fitted(layer: Layer, narrower: bool) -> list[nn.Linear]:
    return [layer.attention_out, layer.mlp_out, *(layer.attention_in + layer.mlp_in if narrower else [])]


class _Fitter:
    def __init__(
        self, calibration: Calibration, weights: Iterable[float], channels: Tensor, arguments: dict[str, Any]
    ) -> None:
        self.calibration, self.weights, self.channels, self.arguments = calibration, list(weights), channels, arguments

    def kept(self, hidden: Tensor) -> Tensor:
        return hidden if hidden.shape[-1] == len(self.channels) else hidden[..., self.channels]

    def inputs_of(self, linear: nn.Linear, layer: Layer, streams: list[Tensor]) -> list[Tensor]:
        found: list[Tensor] = []

        def stop(_: nn.Module, inputs: tuple[Tensor]) -> None:
            found.append(inputs[0])
            raise _Reached

        with linear.register_forward_pre_hook(stop):
            for hidden in streams:
                with suppress(_Reached):
                    layer.module(hidden, **self.arguments)
        return found

    def moments(self, pair: Callable[[int], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Return X'X and X'Y over all batches of all ranks."""
        gram = cross = torch.zeros((), dtype=torch.float64, device=self.channels.device)
        for number, weight in enumerate(self.weights):
            x, y = (tensor.flatten(0, 1) for tensor in pair(number))
            x, y = (x.float(), y.float()) if x.dtype == torch.float16 else (x, y)
            gram, cross = (
                (total if number else torch.zeros_like(part, dtype=total.dtype)).add_(part, alpha=weight)
                for total, part in ((gram, x.T @ x), (cross, x.T @ y))
            )
        return self.calibration.total(gram), self.calibration.total(cross)

    def writer(
        self, linear: nn.Linear, features: list[Tensor], streams: list[Tensor], wanted: list[Tensor]
    ) -> list[Tensor]:
        """Fit an output projection so that `streams + linear(features)` nears `wanted`, and return that sum."""

        def pair(number: int) -> tuple[Tensor, Tensor]:
            x, target = features[number], wanted[number].float()
            # What reads the stream normalises it first, so each token's error counts relative to its size.
            scale = target.square().mean(-1, keepdim=True).clamp_min(1e-12).rsqrt()
            error = (target - streams[number] - linear(x)) * scale
            return _with_constant(x, linear.bias is not None) * scale.to(x.dtype), error.to(x.dtype)

        change = _ridge(*self.moments(pair), _RIDGE).T
        linear.weight.add_(change[:, : linear.in_features])
        if linear.bias is not None:
            linear.bias.add_(change[:, -1])
        return [stream + linear(x) for stream, x in zip(streams, features, strict=True)]

    def readers(
        self,
        linears: list[nn.Linear],
        originals: list[nn.Linear],
        rows: list[Any],
        inputs: list[Tensor],
        wanted: list[Tensor],
    ) -> None:
        """Predict the source's normalised stream from the narrower one, and put that before the source's weights."""
        has_bias = linears[0].bias is not None

        def pair(number: int) -> tuple[Tensor, Tensor]:
            error = wanted[number].index_add(-1, self.channels, inputs[number], alpha=-1)
            return _with_constant(inputs[number], has_bias), error

        change = _ridge(*self.moments(pair), _INPUT_RIDGE).float()
        for linear, original, kept_rows in zip(linears, originals, rows, strict=True):
            update = (original.weight[kept_rows].to(change) @ change.T).to(linear.weight.device)
            linear.weight.add_(update[:, : linear.in_features])
            if has_bias:
                linear.bias.add_(update[:, -1])

    def rescale(self, norm: nn.Module, head: Tensor, inputs: list[Tensor], wanted: list[Tensor]) -> None:
        """A tied head must stay the embedding, so fit one scale for each channel of the norm before it."""
        gram, cross = self.moments(lambda number: (inputs[number].float(), wanted[number].float()))
        centred = head.float() - head.float().mean(0)  # Adding one number to all logits changes nothing.
        metric = (centred[:, self.channels].T @ centred).double()
        gram = metric[:, self.channels] * gram
        error = (metric * cross).sum(1) - gram.sum(1)
        scale = 1 + _ridge(gram, error[:, None], _INPUT_RIDGE)[:, 0]
        for weight in norm.parameters():
            weight.mul_(scale.to(weight.device))


def _with_constant(features: Tensor, wanted: bool) -> Tensor:
    return nn.functional.pad(features, (0, 1), value=1.0) if wanted else features


def _ridge(gram: Tensor, cross: Tensor, strength: float) -> Tensor:
    energy = gram.diagonal()
    energy += strength * (energy + 0.01 * energy.median()) + 1e-12
    return torch.linalg.solve(gram, cross)

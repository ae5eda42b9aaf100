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
from composer_ext.pruning.cut import attention_rows, mlp_rows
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
    batches, present, _ = zip(*calibration.on_this_rank(device), strict=True)
    arguments = layer_arguments(running, calibration)
    fitter = _Fitter(calibration, present, selection.hidden.to(device))
    narrower = student.shape.hidden_size < running.shape.hidden_size
    source_streams = [running.embedding(ids) for ids in batches]
    student_streams = [fitter.kept(hidden) for hidden in source_streams]
    kept_layers = selection.layers.tolist()

    for index, source in enumerate(running.layers):
        after_attention: list[Tensor] = []
        attention_inputs: list[Tensor] = []
        mlp_inputs: list[Tensor] = []
        with recording(source.attention_out, source.attention_norm, source.mlp_norm) as seen:
            for number, hidden in enumerate(source_streams):
                source_streams[number] = source.run(hidden, arguments[index])
                after_attention.append(fitter.kept(hidden + seen[source.attention_out]))
                if narrower:
                    attention_inputs.append(seen[source.attention_norm])
                    mlp_inputs.append(seen[source.mlp_norm])
        if index not in kept_layers:
            continue
        position = kept_layers.index(index)
        result, original = student.layers[position], stored.layers[index]
        layer = Layer.of(copy.deepcopy(result.module).to(device, dtype), student.family)
        if narrower:
            rows = attention_rows(stored, selection, position)
            inputs = [layer.attention_norm(hidden) for hidden in student_streams]
            fitter.fit_inputs(layer.attention_in, original.attention_in, rows, inputs, attention_inputs)
        features = fitter.inputs_of(layer.attention_out, layer, student_streams, arguments[index])
        middle = fitter.fit_output(layer.attention_out, features, student_streams, after_attention)
        if narrower:
            rows = mlp_rows(stored, selection, position)
            inputs = fitter.inputs_of(layer.mlp_in[0], layer, student_streams, arguments[index])
            fitter.fit_inputs(layer.mlp_in, original.mlp_in, rows, inputs, mlp_inputs)
        features = fitter.inputs_of(layer.mlp_out, layer, student_streams, arguments[index])
        student_streams = fitter.fit_output(
            layer.mlp_out, features, middle, [fitter.kept(hidden) for hidden in source_streams]
        )
        for fitted, kept in zip(_fitted(layer, narrower), _fitted(result, narrower), strict=True):
            kept.load_state_dict(fitted.state_dict())

    if narrower:
        final_norm = copy.deepcopy(student.final_norm).to(device, dtype)
        inputs = [final_norm(hidden) for hidden in student_streams]
        wanted = [running.final_norm(hidden) for hidden in source_streams]
        if student.head.weight is student.embedding.weight:
            fitter.rescale(student.final_norm, student.family.norm.offset, running.head.weight, inputs, wanted)
        else:
            fitter.fit_inputs([student.head], [stored.head], [slice(None)], inputs, wanted)


def _fitted(layer: Layer, narrower: bool) -> list[nn.Linear]:
    outputs = [layer.attention_out, layer.mlp_out]
    return outputs + layer.attention_in + layer.mlp_in if narrower else outputs


class _Fitter:
    def __init__(self, calibration: Calibration, present: Iterable[Tensor], channels: Tensor) -> None:
        self.calibration, self.present, self.channels = calibration, list(present), channels

    def kept(self, hidden: Tensor) -> Tensor:
        return hidden if hidden.shape[-1] == len(self.channels) else hidden[..., self.channels]

    def inputs_of(
        self, linear: nn.Linear, layer: Layer, streams: list[Tensor], arguments: dict[int, dict[str, Any]]
    ) -> list[Tensor]:
        found: list[Tensor] = []

        def stop(_: nn.Module, inputs: tuple[Tensor]) -> None:
            found.append(inputs[0])
            raise _Reached

        with linear.register_forward_pre_hook(stop):
            for hidden in streams:
                with suppress(_Reached):
                    layer.run(hidden, arguments)
        return found

    def moments(self, pair: Callable[[int], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Return X'X and X'Y over all batches of all ranks."""
        for number, present in enumerate(self.present):
            x, y = (tensor[present > 0] for tensor in pair(number))
            if x.dtype == torch.float16:  # The products would overflow.
                x, y = x.float(), y.float()
            if number == 0:
                gram = x.new_zeros(x.shape[1], x.shape[1], dtype=torch.float64)
                cross = x.new_zeros(x.shape[1], y.shape[1], dtype=torch.float64)
            gram.add_(x.T @ x)
            cross.add_(x.T @ y)
        return self.calibration.total(gram), self.calibration.total(cross)

    def fit_output(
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

    def fit_inputs(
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

    def rescale(self, norm: Any, offset: float, head: Tensor, inputs: list[Tensor], wanted: list[Tensor]) -> None:
        """A tied head must stay the embedding, so fit one scale for each channel of the norm before it."""
        gram, cross = self.moments(lambda number: (inputs[number].float(), wanted[number].float()))
        centred = head.float() - head.float().mean(0)  # Adding one number to all logits changes nothing.
        metric = (centred[:, self.channels].T @ centred).double()
        gram = metric[:, self.channels] * gram
        error = (metric * cross).sum(1) - gram.sum(1)
        scale = 1 + _ridge(gram, error[:, None], _INPUT_RIDGE)[:, 0]
        for weight in norm.parameters():
            weight.mul_(scale.to(weight.device))
        if offset:
            norm.weight.add_(offset * (scale.to(norm.weight.device) - 1))


def _with_constant(features: Tensor, wanted: bool) -> Tensor:
    return nn.functional.pad(features, (0, 1), value=1.0) if wanted else features


def _ridge(gram: Tensor, cross: Tensor, strength: float) -> Tensor:
    energy = gram.diagonal()
    energy += strength * (energy + 0.01 * energy.median()) + 1e-12
    return torch.linalg.solve(gram, cross)

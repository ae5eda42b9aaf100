"""Refit one layer of a cut model, so that its residual stream lands on the source's."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext import stack
from composer_ext.calibration.activations import ActivationCache
from composer_ext.calibration.layerwise import Arguments, input_of, recording
from composer_ext.calibration.text import Calibration
from composer_ext.models.decoder import DecoderModules, Layer
from composer_ext.progress import reporting_part
from composer_ext.pruning import slices
from composer_ext.pruning.refit import descent
from composer_ext.pruning.refit.least_squares import Fitter, InputProjection, relative_scale, scale_norm
from composer_ext.pruning.selection import Selection


@dataclass(frozen=True)
class BlockTrace:
    """What the attention or the MLP of a layer of the source computed."""

    inputs: ActivationCache  # Empty unless a cut model is narrower.
    outputs: ActivationCache  # Empty unless a norm follows the block.
    streams: ActivationCache  # With the block's output added.


@dataclass(frozen=True)
class Trace:
    index: int
    arguments: Arguments
    attention: BlockTrace
    mlp: BlockTrace
    head_energy: list[Tensor]  # For each norm across heads, the mean square of each channel that it normalises.

    @classmethod
    def of(
        cls,
        source: DecoderModules,
        index: int,
        streams: ActivationCache,
        arguments: Arguments,
        calibration: Calibration,
        with_inputs: bool,
    ) -> "Trace":
        layer = source.layers[index]
        attention, mlp = (BlockTrace(*(calibration.hold() for _ in range(3))) for _ in range(2))
        energy: list[Any] = [0 for _ in layer.norms_across_heads]
        watched = (layer.attention_in[0], layer.attention_out, layer.attention_end, layer.mlp)
        batches = calibration.on_this_rank(source.device)
        for hidden, batch in zip(streams, reporting_part("running the source", batches, len(batches)), strict=True):
            with recording(*watched, *layer.norms_across_heads) as calls:
                mlp.streams.append(layer.run(hidden, arguments))
            attention.streams.append(layer.joined(hidden, calls[layer.attention_end].output))
            if with_inputs:
                attention.inputs.append(calls[layer.attention_in[0]].input)
                mlp.inputs.append(calls[layer.mlp].input)
            if layer.attention_post_norm:
                attention.outputs.append(calls[layer.attention_out].output)
            if layer.mlp_post_norm:
                mlp.outputs.append(calls[layer.mlp].output)
            for number, norm in enumerate(layer.norms_across_heads):
                x = calls[norm].input[batch.present > 0]
                energy[number] += (x * relative_scale(x)).square().sum(0).double()
        return cls(index, arguments, attention, mlp, [each / each.mean() for each in map(calibration.total, energy)])


class LayerFit:
    """`layer` is the `position`th that `selection` keeps of `source`."""

    def __init__(
        self,
        layer: Layer,
        source: DecoderModules,
        selection: Selection,
        position: int,
        trace: Trace,
        calibration: Calibration,
    ) -> None:
        self.layer, self.source, self.selection, self.position, self.trace = layer, source, selection, position, trace
        self.calibration, self.original = calibration, source.layers[trace.index]
        self.is_narrower = len(selection.hidden) < source.shape.hidden_size
        self.offset = source.family.norm.offset

    def weights(self) -> dict[str, Tensor]:
        """Return those that a refit changes, by their names in the layer."""
        layer = self.layer
        modules = [layer.attention_out, layer.mlp, *layer.post_norms, *layer.norms_across_heads]
        modules += layer.attention_in if self.is_narrower else []
        changed = {weight for module in modules for weight in module.parameters()}
        return {name: weight for name, weight in layer.module.named_parameters() if weight in changed}

    def run(self, streams: ActivationCache, fitter: Fitter | None, descends: bool = False) -> ActivationCache:
        """Return the layer's outputs. With a `fitter`, each block is refitted first."""
        layer, hold = self.layer, self.calibration.hold
        after_attention = self._attention(streams, fitter)
        inputs = self._normalised(layer.mlp_norm, streams if layer.parallel else after_attention)
        outputs = (stack.hidden_states(layer.mlp(hidden)) for hidden in inputs)
        if fitter is not None:
            features = self._fit_mlp(inputs, after_attention, fitter)
            if features is not None and descends:
                del features
                mlp = nn.Sequential(layer.mlp, *filter(None, [layer.mlp_post_norm]))
                wanted = self._kept(self.trace.mlp.streams)
                descent.fit_mlp(mlp, inputs, after_attention, wanted, layer.residual_scale, self.calibration)
            elif features is not None:
                outputs = (layer.mlp_out(batch) for batch in features)
        return hold(map(layer.joined, after_attention, map(layer.mlp_post_norm or nn.Identity(), outputs)))

    def _kept(self, held: ActivationCache) -> ActivationCache:
        return held.narrowed(self.selection.hidden)

    def _normalised(self, norm: nn.Module | None, streams: ActivationCache) -> ActivationCache:
        return streams if norm is None else self.calibration.hold(map(norm, streams))

    def _attention(self, streams: ActivationCache, fitter: Fitter | None) -> ActivationCache:
        layer, trace, hold = self.layer, self.trace, self.calibration.hold
        if fitter is not None:
            rows = slices.attention_rows(self.source, self.selection, self.position)
            if self.is_narrower:
                readers = _readers(layer.attention_in, self.original.attention_in, rows)
                fitter.fit_inputs(readers, self._normalised(layer.attention_norm, streams), trace.attention.inputs)
            kept_heads = (self.selection.heads[self.position], self.selection.groups[self.position])
            for norm, energy, heads in zip(layer.norms_across_heads, trace.head_energy, kept_heads, strict=False):
                scale_norm(norm, self.offset, energy[slices.channels(heads, self.source.shape.head_dim)].mean().sqrt())
        features = hold(
            input_of(layer.attention_out, partial(layer.run, hidden, trace.arguments)) for hidden in streams
        )
        if fitter is not None:
            self._fit_output(layer.attention_out, layer.attention_post_norm, features, streams, trace.attention, fitter)
        outputs = map(layer.attention_post_norm or nn.Identity(), map(layer.attention_out, features))
        return hold(map(layer.joined, streams, outputs))

    def _fit_mlp(self, inputs: ActivationCache, streams: ActivationCache, fitter: Fitter) -> ActivationCache | None:
        """Return the inputs of the output projection, unless there is one for each expert."""
        layer, trace = self.layer, self.trace.mlp
        if self.is_narrower:
            fitter.fit_inputs(self._mlp_readers(), inputs, trace.inputs)
        if layer.mixture:
            fitter.fit_experts(layer.mixture, inputs, streams, self._kept(trace.streams), layer.residual_scale)
            return None
        features = self.calibration.hold(input_of(layer.mlp_out, partial(layer.mlp, hidden)) for hidden in inputs)
        self._fit_output(layer.mlp_out, layer.mlp_post_norm, features, streams, trace, fitter)
        return features

    def _fit_output(
        self,
        linear: nn.Linear,
        post_norm: nn.Module | None,
        features: ActivationCache,
        streams: ActivationCache,
        trace: BlockTrace,
        fitter: Fitter,
    ) -> None:
        """What comes after a norm is not linear in the projection. Then that aims at the source's own output."""
        wanted, gain = self._kept(trace.streams), self.layer.residual_scale
        if post_norm is None:
            fitter.fit_output(linear, features, streams, wanted, gain)
            return
        fitter.fit_output(linear, features, None, self._kept(trace.outputs))
        outputs = self.calibration.hold(map(linear, features))
        fitter.fit_post_norm(post_norm, self.offset, outputs, streams, wanted, gain)

    def _mlp_readers(self) -> list[InputProjection]:
        mixture, original = self.layer.mixture, self.original.mixture
        if mixture is None or original is None:
            rows = slices.mlp_rows(self.source, self.selection, self.position)
            return _readers(self.layer.mlp_in, self.original.mlp_in, [rows for _ in self.layer.mlp_in])
        kept, originals = self.selection.neurons_by_expert(self.position, self.source.shape), list(original.experts())
        numbers = torch.tensor([number for number, _ in kept])
        readers = [InputProjection(mixture.weight(mixture.router), None, original.weight(original.router), numbers)]
        for expert, (number, neurons) in zip(mixture.experts(), kept, strict=True):
            readers.append(InputProjection(expert.gate, None, originals[number].gate, neurons))
            readers.append(InputProjection(expert.up, None, originals[number].up, neurons))
        return readers


def _readers(linears: list[nn.Linear], originals: list[nn.Linear], rows: list[Tensor]) -> list[InputProjection]:
    return [
        InputProjection(linear.weight, linear.bias, original.weight, kept)
        for linear, original, kept in zip(linears, originals, rows, strict=True)
    ]

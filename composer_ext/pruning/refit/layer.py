"""Refit one layer of a cut model, so that its hidden states land on the source's after each sublayer."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext import stack
from composer_ext.calibration.activations import ActivationCache
from composer_ext.calibration.layerwise import input_of
from composer_ext.calibration.text import Calibration
from composer_ext.calibration.trace import SublayerTrace, Trace
from composer_ext.models.decoder import Arguments, DecoderModules, Layer, Sublayer
from composer_ext.pruning import slices
from composer_ext.pruning.refit import descent
from composer_ext.pruning.refit.least_squares import Fitter, InputProjection, scale_norm
from composer_ext.pruning.selection import Selection


class LayerFit:
    """`layer` is the `position`th that `selection` keeps of `source`."""

    def __init__(
        self,
        layer: Layer,
        source: DecoderModules,
        selection: Selection,
        position: int,
        trace: Trace,
        arguments: list[Arguments],
        calibration: Calibration,
    ) -> None:
        self.arguments = arguments
        self.layer, self.source, self.selection, self.position, self.trace = layer, source, selection, position, trace
        self.calibration, self.hold = calibration, calibration.hold
        self.is_narrower = len(selection.hidden) < source.shape.hidden_size
        self.offset = source.family.norm.offset

    def weights(self) -> dict[str, Tensor]:
        """Return those that a refit changes, by their names in the layer."""
        modules = []
        for each in self.layer.sublayers:
            modules += [each.module if each.is_feed_forward else each.output, each.post_norm, *each.norms_across_heads]
            modules += each.inputs if self.is_narrower or self.source.family.is_opaque else []
        changed = {weight for module in filter(None, modules) for weight in module.parameters()}
        return {name: weight for name, weight in self.layer.module.named_parameters() if weight in changed}

    def run(self, entering: ActivationCache, fitter: Fitter | None, descends: bool = False) -> ActivationCache:
        """Return the layer's outputs. With a `fitter`, each sublayer is refitted first."""
        read = states = entering
        if self.source.family.is_opaque:
            for sublayer, trace in zip(self.layer.sublayers, self.trace.sublayers, strict=True) if fitter else ():
                self._fit_alone(sublayer, trace, entering, fitter, descends)
            return self._whole_layer(entering)
        for sublayer, trace in zip(self.layer.sublayers, self.trace.sublayers, strict=True):
            read = read if sublayer.parallel else states
            if sublayer.is_feed_forward:
                outputs = self._feed_forward(sublayer, trace, read, states, fitter, descends)
            else:
                outputs = self._within_layer(sublayer, trace, entering, read, states, fitter)
            pairs = zip(states, map(sublayer.post_norm or nn.Identity(), outputs), strict=True)
            states = self.hold(self.layer.joined(hidden, output) for hidden, output in pairs)
        return self._whole_layer(entering) if self.layer.does_more else states

    def _runs(self, entering: ActivationCache) -> Iterator[Callable[[], Tensor]]:
        return (partial(self.layer.run, *batch) for batch in zip(entering, self.arguments, strict=False))

    def _whole_layer(self, entering: ActivationCache) -> ActivationCache:
        return self.hold(run() for run in self._runs(entering))

    def _inputs_of(self, module: nn.Module, entering: ActivationCache) -> ActivationCache:
        """Some layers flatten their rows."""
        pairs = zip(self._runs(entering), entering, strict=False)
        return self.hold(input_of(module, run).view(*hidden.shape[:2], -1) for run, hidden in pairs)

    def _fit_alone(
        self, mlp: Sublayer, trace: SublayerTrace, entering: ActivationCache, fitter: Any, descends: bool
    ) -> None:
        """Fit the MLP of a layer that is otherwise unknown."""
        fitter.fit_output(mlp.output, self._inputs_of(mlp.output, entering), None, trace.states)
        if descends and len(inspect.signature(mlp.module.forward).parameters) == 1:
            inputs = self._inputs_of(mlp.module, entering)
            descent.fit_mlp(mlp.module, mlp.inputs, inputs, None, trace.states, 1, self.calibration)

    def _kept(self, cache: ActivationCache) -> ActivationCache:
        return cache.narrowed(self.selection.hidden)

    def _normalised(self, sublayer: Sublayer, states: ActivationCache) -> ActivationCache:
        return states if sublayer.norm is None else self.hold(map(sublayer.norm, states))

    def _within_layer(
        self,
        sublayer: Sublayer,
        trace: SublayerTrace,
        entering: ActivationCache,
        read: ActivationCache,
        states: ActivationCache,
        fitter: Fitter | None,
    ) -> Iterable[Tensor]:
        """Return the outputs of a sublayer that needs its layer's arguments. The layer runs from its start."""
        if fitter is not None:
            if self.is_narrower:
                fitter.fit_inputs(self._projections(sublayer, trace), self._normalised(sublayer, read), trace.inputs)
            kept_heads = (self.selection.heads[self.position], self.selection.groups[self.position])
            for norm, energy, heads in zip(sublayer.norms_across_heads, trace.head_energy, kept_heads, strict=False):
                scale_norm(norm, self.offset, energy[slices.channels(heads, self.source.shape.head_dim)].mean().sqrt())
        features = self._inputs_of(sublayer.output, entering)
        if fitter is not None:
            self._fit_output(sublayer, trace, features, states, fitter)
        return (sublayer.output(batch) for batch in features)

    def _feed_forward(
        self,
        sublayer: Sublayer,
        trace: SublayerTrace,
        read: ActivationCache,
        states: ActivationCache,
        fitter: Fitter | None,
        descends: bool,
    ) -> Iterable[Tensor]:
        """The same for an MLP or a mixture of experts, which runs alone."""
        inputs, wanted, gain = self._normalised(sublayer, read), self._kept(trace.states), self.layer.residual_scale
        if fitter is not None and self.is_narrower:
            fitter.fit_inputs(self._projections(sublayer, trace), inputs, trace.inputs)
        if fitter is not None and sublayer.moe:
            fitter.fit_experts(sublayer.moe, inputs, states, wanted, gain)
        elif fitter is not None:
            features = self.hold(input_of(sublayer.output, partial(sublayer.module, hidden)) for hidden in inputs)
            self._fit_output(sublayer, trace, features, states, fitter)
            if not descends:
                return (sublayer.output(batch) for batch in features)
            del features
            mlp = nn.Sequential(sublayer.module, *filter(None, [sublayer.post_norm]))
            descent.fit_mlp(mlp, sublayer.inputs, inputs, states, wanted, gain, self.calibration)
        return (stack.hidden_states(sublayer.module(hidden)) for hidden in inputs)

    def _fit_output(
        self,
        sublayer: Sublayer,
        trace: SublayerTrace,
        features: ActivationCache,
        states: ActivationCache,
        fitter: Fitter,
    ) -> None:
        """What comes after a norm is not linear in the projection. Then that aims at the source's own output."""
        wanted, gain = self._kept(trace.states), self.layer.residual_scale
        if sublayer.post_norm is None:
            fitter.fit_output(sublayer.output, features, states, wanted, gain)
            return
        fitter.fit_output(sublayer.output, features, None, self._kept(trace.outputs))
        outputs = self.hold(map(sublayer.output, features))
        fitter.fit_post_norm(sublayer.post_norm, self.offset, outputs, states, wanted, gain)

    def _projections(self, sublayer: Sublayer, trace: SublayerTrace) -> list[InputProjection]:
        original, moe, source_moe = trace.sublayer, sublayer.moe, trace.sublayer.moe
        if moe is None or source_moe is None:
            rows = slices.input_rows(self.source, self.selection, self.position, original)
            triples = zip(sublayer.inputs, original.inputs, rows, strict=True)
            return [InputProjection(linear.weight, linear.bias, whole.weight, kept) for linear, whole, kept in triples]
        kept, originals = self.selection.neurons_by_expert(self.position, self.source.shape), list(source_moe.experts())
        numbers = torch.tensor([number for number, _ in kept])
        projections = [InputProjection(moe.weight(moe.router), None, source_moe.weight(source_moe.router), numbers)]
        for expert, (number, neurons) in zip(moe.experts(), kept, strict=True):
            pairs = (expert.gate, originals[number].gate), (expert.up, originals[number].up)
            projections += [
                InputProjection(ours, None, theirs, neurons)
                for ours, theirs in pairs
                if ours is not None and theirs is not None
            ]
        return projections

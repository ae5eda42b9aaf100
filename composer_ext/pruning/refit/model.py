"""Repair cut models without training: refit their projections and MLPs, layer after layer.

The source and the cut models are run side by side. Each output projection is fitted so that the cut
model's hidden states land on the source's, which also makes up for dropped layers and for all earlier errors.
Only one layer of each model is in memory at a time.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from composer_ext.calibration.activations import ActivationCache
from composer_ext.calibration.layerwise import LayerArguments, first_states
from composer_ext.calibration.text import Calibration
from composer_ext.calibration.trace import Trace
from composer_ext.models import roles
from composer_ext.models.architecture import Shape
from composer_ext.models.decoder import DecoderModules, OutputHead
from composer_ext.progress import reporting
from composer_ext.pruning import slices
from composer_ext.pruning.cut import Cut
from composer_ext.pruning.refit.layer import LayerFit
from composer_ext.pruning.refit.least_squares import Fitter, InputProjection
from composer_ext.pruning.refit.state import PruningState
from composer_ext.pruning.selection import Selection
from composer_ext.tensors import heap

log = logging.getLogger(__name__)

_JUDGING_SHARE = 1 / 24


class RefitModel:
    """A cut model on its way through the text, whose units are the `selection` of `source`.

    With a `state`, it gets the full refit, and `cut` gets the new weights. Without one it gets least squares alone,
    which is enough to rank candidates, and nothing is kept.
    """

    def __init__(
        self,
        cut: Cut,
        source: DecoderModules,
        selection: Selection,
        calibration: Calibration,
        state: PruningState | None = None,
        fits: bool = True,
    ) -> None:
        self.cut, self.source, self.selection = cut, source, selection
        self.calibration, self.state = calibration, state
        self.fitter = Fitter(calibration, selection.hidden.to(source.device)) if fits else None
        self.is_narrower = cut.shape.hidden_size < source.shape.hidden_size
        states = first_states(cut.source, calibration).narrowed(cut.selection.hidden)
        self.states = states if fits else calibration.up_to_last_label(states)

    def take_layer(self, trace: Trace, arguments: LayerArguments) -> None:
        kept_layers = self.selection.layers.tolist()
        if trace.index not in kept_layers:
            return
        position = kept_layers.index(trace.index)
        fit = LayerFit(
            self.cut.layer(position),
            self.source,
            self.selection,
            position,
            trace,
            arguments[trace.index],
            self.calibration,
        )
        entry, prefix = f"layer-{position}", f"{self.source.family.layers}.{position}."
        weights = {prefix + name: weight for name, weight in fit.weights().items()}
        is_done = self._restore(entry, weights)
        entering = self.states
        self.states = fit.run(entering, None if is_done else self.fitter, descends=self.state is not None)
        if self.state is None and (grid := self.calibration.grid):  # A candidate is judged as it will be served.
            for weight in roles.matrices(fit.layer.module).values():
                if weight.shape[-1] % (grid.block or 1) == 0:
                    weight.copy_(grid.round(weight).values())
            self.states = fit.run(entering, None)
        self._keep(entry, weights, is_done)

    def output_head(self, source_states: ActivationCache) -> OutputHead:
        """Return the final norm and the head, once all layers are taken. A narrower model has one of them refitted."""
        if not self.is_narrower:
            return self.cut.source.output_head
        output, source, empty = self.cut.output_head(), self.source, self.cut.empty
        if self.fitter is None:
            return output
        fitted, place = (output.final_norm, empty.final_norm) if source.is_tied else (output.head, empty.head)
        weights = dict(fitted.named_parameters(empty.path_of(place)))
        is_done = self._restore("ends", weights)
        if not is_done:
            shrunk = slices.last_hidden_scale(source.architecture, self.cut.shape.hidden_size)
            inputs = self.calibration.hold(output.final_norm(hidden) / shrunk for hidden in self.states)
            wanted = self.calibration.hold(map(source.final_norm, source_states))
            if source.is_tied:
                self.fitter.fit_final_norm(fitted, source.family.norm.offset, source.head.weight, inputs, wanted)
            else:
                head = InputProjection(fitted.weight, fitted.bias, source.head.weight, torch.arange(len(fitted.weight)))
                self.fitter.fit_inputs([head], inputs, wanted)
        self._keep("ends", weights, is_done)
        return output

    def loss(self, source_states: ActivationCache) -> float:
        """Return the mean over the labelled tokens, once all layers are taken."""
        return self.calibration.mean_loss(self.output_head(source_states), self.states)

    def divergence(self, source_states: ActivationCache) -> float:
        """The same for the KL divergence from the source."""
        return self.calibration.mean_divergence(
            self.output_head(source_states), self.states, self.source.output_head, source_states
        )

    def _restore(self, entry: str, weights: Mapping[str, Tensor]) -> bool:
        return self.state is not None and self.state.restore(entry, weights)

    def _keep(self, entry: str, weights: Mapping[str, Tensor], is_saved: bool) -> None:
        if self.state is not None:
            if not is_saved:
                self.state.save(entry, weights)
            self.cut.refitted.update({name: self.state.producer(entry, name) for name in weights})


@torch.no_grad()
def take_layers(models: Sequence[RefitModel], doing: str) -> ActivationCache:
    """Run the source once for all the models. Return its last hidden states."""
    source, calibration = models[0].source, models[0].calibration
    states, arguments = first_states(source, calibration), LayerArguments(source, calibration)
    branches = [arguments.branch() for _ in models]
    any_is_narrower = any(model.is_narrower for model in models)
    for index in reporting(doing, range(len(source.layers))):
        trace = Trace.of(source, index, states, arguments[index], calibration, with_inputs=any_is_narrower)
        states = trace.output
        for model, branch in zip(models, branches, strict=True):
            model.take_layer(trace, branch)
        del trace
        heap.trim_unless_spare()
    return states


def can_help(source: Shape, shape: Shape) -> bool:
    """Not if only whole experts go. What is fitted to make up for them raises the loss on other text."""
    return replace(shape, num_experts=source.num_experts) != source


@torch.no_grad()
def refit(cut: Cut, calibration: Calibration, state: PruningState) -> None:
    """A fit to little text can do harm, so it is kept only if it helps on some that is set aside."""
    calibration = calibration.judged(_JUDGING_SHARE)
    as_cut = RefitModel(cut, cut.source, cut.selection, calibration, fits=False)
    refitted = RefitModel(cut, cut.source, cut.selection, calibration, state)
    states = take_layers([as_cut, refitted], "refitting")
    if not helps("KL from the source", as_cut.divergence(states), refitted.divergence(states)):
        cut.refitted.clear()


def helps(measure: str, before: float, after: float) -> bool:
    verdict = "kept" if after < before else "dropped"
    log.info(
        "On other training text, the refit takes the %s from %.3f to %.3f, so it is %s.",
        measure,
        before,
        after,
        verdict,
    )
    return after < before

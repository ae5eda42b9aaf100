"""The default method: keep the units that do most on calibration text."""

import logging
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_ext.calibration.activations import ActivationCache
from composer_ext.calibration.layerwise import LayerArguments, first_states, recording
from composer_ext.calibration.text import Batch, Calibration
from composer_ext.calibration.trace import relative_scale
from composer_ext.models import survey
from composer_ext.models.architecture import Shape
from composer_ext.models.decoder import Arguments, DecoderModules
from composer_ext.models.labels import IGNORE
from composer_ext.models.layers import Kind, kept_kinds
from composer_ext.progress import reporting, reporting_part
from composer_ext.pruning.calibration import for_measuring, for_ranking
from composer_ext.pruning.methods.experts import ExpertScores
from composer_ext.pruning.methods.search import best_shape
from composer_ext.pruning.selection import Selection, Units, select_by_heads, top_layers

log = logging.getLogger(__name__)

_SHORTLIST = 6  # Layers that are measured besides as many as must go.
_MOST_ROUNDS = 4


def choose_units(source: DecoderModules, shapes: list[Shape], calibration: Calibration) -> Selection:
    scores = score_units(source, calibration)
    shape = best_shape(source, scores, shapes, calibration)
    scores.layers = layers_by_loss(source, for_measuring(calibration, source.shape), scores.layers, shape)
    return select_by_heads(scores, source.shape, shape)


@torch.no_grad()
def score_units(decoder: DecoderModules, calibration: Calibration) -> Units:
    """Score heads and neurons by what they add to the hidden states relative to their size, channels by their share of
    the norms' outputs, and layers by how far they turn the hidden states (after Muralidharan et al., 2407.14679)."""
    log.info("Ranking layers, heads, %sneurons and channels.", "experts, " if decoder.family.experts else "")
    ranking = _Ranking(decoder, for_ranking(calibration))
    states, arguments = first_states(decoder, ranking.calibration), LayerArguments(decoder, ranking.calibration)
    for index in reporting("ranking", range(len(decoder.layers))):
        states = ranking.add_layer(index, states, arguments[index])
    for hidden, present in zip(states, ranking.present, strict=True):
        ranking.add_channels(decoder.final_norm(hidden), present)
    return Units(*(calibration.total(tensor).float().cpu() for tensor in ranking.scores.by_axis().values()))


class _Ranking:
    """`scores` are this rank's part of the sums."""

    def __init__(self, decoder: DecoderModules, calibration: Calibration) -> None:
        self.decoder, self.calibration = decoder, calibration
        self.batches = calibration.on_this_rank(decoder.device)
        self.present = [batch.present for batch in self.batches]
        self.scores = Units.full(decoder.shape, 0.0, decoder.device).to(torch.float64)

    def add_channels(self, normalised: Tensor, present: Tensor) -> None:
        energy = (normalised.float().square() * present[..., None])[:, 1:].sum((0, 1))
        self.scores.hidden += F.normalize(energy, p=1, dim=0)

    def add_layer(self, index: int, states: ActivationCache, arguments: list[Arguments]) -> ActivationCache:
        """Return the layer's outputs."""
        layer, outputs = self.decoder.layers[index], self.calibration.hold()
        moe = next((sublayer.moe for sublayer in layer.sublayers if sublayer.moe), None)
        experts = moe and ExpertScores(moe, self.decoder.shape.intermediate_size, states.device)
        batches = zip(reporting_part("scoring", states, len(self.batches)), self.batches, arguments, strict=True)
        for hidden, batch, own_arguments in batches:
            with ExitStack() as hooks:
                if experts:
                    add = partial(_add_to_experts, experts, batch, relative_scale(hidden)[..., 0])
                    hooks.enter_context(experts.moe.module.register_forward_pre_hook(add))
                outputs.append(self._add_batch(index, hidden, batch.present, own_arguments))
        if experts:
            self.scores.neurons[index] = experts.of_neurons()[: self.scores.neurons.shape[1]]
            self.scores.experts[index] = experts.of_experts(self.calibration) * self.calibration.leads
        return outputs

    def _add_batch(self, index: int, hidden: Tensor, present: Tensor, arguments: Arguments) -> Tensor:
        layer, scores = self.decoder.layers[index], self.scores
        writers = {
            each.output: (getattr(scores, each.axis)[index, : each.width], each.post_norm)
            for each in layer.sublayers
            if each.axis
        }
        column_energy: dict[nn.Module, Tensor] = {}

        def note_weights(linear: Any, _: Any) -> None:  # While the layer runs, they are on the device.
            norm: Any = writers[linear][1]
            gain = 1.0 if norm is None else (norm.weight.float() + self.decoder.family.norm.offset)[:, None]
            column_energy[linear] = (survey.matrix(linear).float() * gain).square().sum(0)

        with recording(*writers, *layer.norms) as calls, ExitStack() as hooks:
            for linear in writers:
                hooks.enter_context(linear.register_forward_pre_hook(note_weights))
            after = layer.run(hidden, arguments)

        scores.layers[index] += ((1 - F.cosine_similarity(hidden.float(), after.float(), dim=-1)) * present).sum()
        for norm in layer.norms:
            self.add_channels(calls[norm].output, present)
        for linear, (total, post_norm) in writers.items():
            # So the first token's huge activations count as much as another token's. The few units that make them
            # must stay, since all later attention relies on them.
            scale = relative_scale(after if post_norm is None else calls[linear].output) * present[..., None]
            energy = (calls[linear].input.view(*present.shape, -1) * scale).square().sum((0, 1)) * column_energy[linear]
            total += energy.view(len(total), -1).sum(1)
        return after


def _add_to_experts(experts: ExpertScores, batch: Batch, scale: Tensor, _: nn.Module, inputs: tuple[Tensor]) -> None:
    present = batch.present > 0
    experts.add(inputs[0][present], scale[present], batch.labels[present] != IGNORE)


@torch.no_grad()
def layers_by_loss(decoder: DecoderModules, calibration: Calibration, scores: Tensor, target: Shape) -> Tensor:
    """Return layer scores that put lowest those whose loss is measured to hurt least, together.

    Of the layers that `scores` puts low, each is skipped in turn; the most harmless go, and the rest are tried again.
    """
    surplus = decoder.shape.num_hidden_layers - target.num_hidden_layers
    if not surplus:
        return scores
    start, all_arguments = first_states(decoder, calibration), LayerArguments(decoder, calibration)

    def through(index: int, states: ActivationCache, arguments: LayerArguments) -> ActivationCache:
        if index not in kept:
            return skipping(index, states)
        return calibration.hold(
            decoder.layers[index].run(*batch) for batch in zip(states, arguments[index], strict=True)
        )

    def skipping(index: int, states: ActivationCache) -> ActivationCache:
        layer = decoder.layers[index]
        return calibration.hold(hidden * layer.scale for hidden in states) if layer.scale_name else states

    kept = list(range(len(scores)))
    shape = decoder.shape
    best = set(top_layers(scores, target.num_hidden_layers, shape.window_period, shape.layers.kinds).tolist())
    # Layers that can go together come first. Where places matter, the lowest few may not.
    by_score = sorted(scores.argsort(stable=True).tolist(), key=lambda index: index in best)
    spare = Counter(shape.layers.kinds) - kept_kinds(shape.layers.kinds, target.num_hidden_layers, shape.window_period)
    shortlist = [index for index in by_score if _can_go(index, shape, spare)][: surplus + _SHORTLIST]
    result = scores.argsort(stable=True).argsort().float()
    rounds = torch.arange(surplus).tensor_split(min(surplus, _MOST_ROUNDS))
    losses: dict[int, float] = {}
    for number, dropped_in_round in enumerate(rounds, 1):
        # After the first round, only those that came near to going are tried again.
        tried = (
            sorted(shortlist, key=losses.__getitem__)[: len(dropped_in_round) + _SHORTLIST // 2]
            if losses
            else shortlist
        )
        states, arguments = start, all_arguments.branch()
        without: dict[int, tuple[ActivationCache, LayerArguments]] = {}  # Of the model that lacks one layer.
        for index in reporting(f"choosing layers, round {number} of {len(rounds)}", range(len(scores))):
            without = {skipped: (through(index, *each), each[1]) for skipped, each in without.items()}
            if index in tried:
                without[index] = skipping(index, states), arguments.branch()
            if index < max(tried):
                states = through(index, states, arguments)
        losses |= {index: calibration.mean_loss(decoder.output_head, without[index][0]) for index in tried}
        for _ in dropped_in_round:
            index = min(shortlist, key=lambda index: (index not in tried, losses[index]))
            result[index] = -len(kept)
            kept.remove(index)
            spare -= Counter(shape.layers.kinds[index : index + 1])
            shortlist = [other for other in shortlist if other != index and _can_go(other, shape, spare)]
    return result


def _can_go(index: int, shape: Shape, spare: Counter[Kind]) -> bool:
    return not shape.layers.kinds or spare[shape.layers.kinds[index]] > 0

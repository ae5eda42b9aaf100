"""The default method: keep the units that do most on calibration text."""

import logging
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_ext import stack
from composer_ext.models.architecture import Shape
from composer_ext.progress import reporting
from composer_ext.pruning.calibration import Calibration, layer_arguments, summed_loss
from composer_ext.pruning.least_squares import relative_scale
from composer_ext.pruning.parts import Layer, Parts
from composer_ext.pruning.search import best_shape
from composer_ext.pruning.selection import Selection, Units, select_by_heads

log = logging.getLogger(__name__)

_SHORTLIST = 6  # Layers that are measured besides as many as must go.
_MOST_ROUNDS = 4


def choose_units(running: Parts, stored: Parts, shapes: list[Shape], calibration: Calibration) -> Selection:
    scores = score_units(running, calibration)
    shape = best_shape(running, stored, scores, shapes, calibration)
    scores.layers = layers_by_loss(running, calibration.for_measuring(), scores.layers, shape)
    return select_by_heads(scores, running.shape, shape)


@torch.no_grad()
def score_units(parts: Parts, calibration: Calibration) -> Units:
    """Score heads and neurons by what they add to the residual stream relative to its size, hidden channels by their
    share of the norms' outputs, and layers by how far they turn the stream (after Muralidharan et al., 2407.14679)."""
    log.info("Ranking layers, heads, neurons and channels.")
    calibration = calibration.for_ranking()
    device = parts.embedding.weight.device
    scores = Units.full(parts.shape, 0.0, device).to(torch.float64)

    def watch_layer(index: int, layer: Layer, present: Tensor, hooks: ExitStack) -> None:
        features: list[tuple[Tensor, Tensor, Tensor]] = []

        def note(total: Tensor, linear: Any, inputs: tuple[Tensor]) -> None:
            features.append((total, inputs[0], linear.weight.float().square().sum(0)))

        def score(_: nn.Module, inputs: tuple[Tensor], outputs: Any) -> None:
            stream = stack.hidden_states(outputs).float()
            scores.layers[index] += ((1 - F.cosine_similarity(inputs[0].float(), stream, dim=-1)) * present).sum()
            # So the first token's huge activations count as much as another token's. The few units that make them
            # must stay, since all later attention relies on them.
            scale = relative_scale(stream) * present[..., None]
            while features:
                total, activations, weights = features.pop()
                total += ((activations * scale).square().sum((0, 1)) * weights).view(len(total), -1).sum(1)

        hooks.enter_context(layer.attention_out.register_forward_pre_hook(partial(note, scores.heads[index])))
        hooks.enter_context(layer.mlp_out.register_forward_pre_hook(partial(note, scores.neurons[index])))
        hooks.enter_context(layer.module.register_forward_hook(score))

    def score_channels(present: Tensor, _: nn.Module, __: Any, output: Tensor) -> None:
        energy = (output.float().square() * present[..., None])[:, 1:].sum((0, 1))
        scores.hidden.add_(F.normalize(energy, p=1, dim=0))

    for ids, present, _ in reporting("ranking", calibration.on_this_rank(device)):
        with ExitStack() as hooks:
            for index, layer in enumerate(parts.layers):
                watch_layer(index, layer, present, hooks)
            for norm in parts.norms:
                hooks.enter_context(norm.register_forward_hook(partial(score_channels, present)))
            parts.model.base_model(ids, use_cache=False)
    return Units(*(calibration.total(tensor).float().cpu() for tensor in scores.by_axis().values()))


@torch.no_grad()
def layers_by_loss(parts: Parts, calibration: Calibration, scores: Tensor, target: Shape) -> Tensor:
    """Return layer scores that put lowest those whose loss is measured to hurt least, together.

    Of the layers that `scores` puts low, each is skipped in turn; the most harmless go, and the rest are tried again.
    """
    surplus = parts.shape.num_hidden_layers - target.num_hidden_layers
    if not surplus:
        return scores
    batches = calibration.on_this_rank(parts.embedding.weight.device)
    arguments = layer_arguments(parts, calibration)
    kept = list(range(len(scores)))
    shortlist = scores.argsort(stable=True)[: surplus + _SHORTLIST].tolist()
    result = scores.argsort(stable=True).argsort().float()
    rounds = torch.arange(surplus).tensor_split(min(surplus, _MOST_ROUNDS))
    for dropped_in_round in reporting("choosing layers", rounds):
        losses = torch.zeros(len(shortlist), dtype=torch.float64)
        last_candidate = kept.index(max(shortlist))
        for ids, _, labels in batches:
            hidden = parts.embedding(ids)
            for position, index in enumerate(kept[: last_candidate + 1]):
                if index in shortlist:
                    skipped = hidden
                    for later in kept[position + 1 :]:
                        skipped = parts.layers[later].run(skipped, arguments[later])
                    losses[shortlist.index(index)] += summed_loss(parts.head, parts.final_norm(skipped), labels)
                hidden = parts.layers[index].run(hidden, arguments[index])
        most_harmless = calibration.total(losses).argsort(stable=True)[: len(dropped_in_round)]
        for index in [shortlist[place] for place in most_harmless]:
            result[index] = -len(kept)
            kept.remove(index)
            shortlist.remove(index)
    return result

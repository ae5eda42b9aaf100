"""The default method: keep the units that do most on calibration text."""

import logging
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_ext import stack
from composer_ext.models.architecture import Shape
from composer_ext.pruning.calibration import Calibration, layer_arguments
from composer_ext.pruning.parts import Parts
from composer_ext.pruning.search import best_shape, summed_loss
from composer_ext.pruning.selection import Selection, Units, select_by_heads

log = logging.getLogger(__name__)

_SHORTLIST = 6  # Layers that are measured besides as many as must go.
_MOST_ROUNDS = 4


def choose_units(running: Parts, stored: Parts, shapes: list[Shape], calibration: Calibration) -> Selection:
    scores = score_units(running, calibration)
    shape = best_shape(running, scores, shapes, calibration)
    scores.layers = layers_by_loss(running, calibration.for_measuring(), scores.layers, shape)
    return select_by_heads(scores, running.shape, shape)


@torch.no_grad()
def score_units(parts: Parts, calibration: Calibration) -> Units:
    """Score heads and neurons by what they add to the residual stream, hidden channels by their share of the norms'
    outputs, and layers by how far they turn the stream (after Muralidharan et al., arXiv 2407.14679)."""
    log.info("Ranking layers, heads, neurons and channels.")
    calibration = calibration.for_ranking()
    device = parts.embedding.weight.device
    scores = Units.full(parts.shape, 0.0, device).to(torch.float64)

    def energy(activations: Tensor, present: Tensor) -> Tensor:
        # The first token draws huge activations that would drown out all others.
        return (activations.float().square() * present[..., None])[:, 1:].sum((0, 1))

    def watch_projection(linear: nn.Linear, total: Tensor, present: Tensor) -> Any:
        def hook(_: nn.Module, inputs: tuple[Tensor]) -> None:
            added = energy(inputs[0], present) * linear.weight.float().square().sum(0)
            total.add_(added.view(len(total), -1).sum(1))

        return linear.register_forward_pre_hook(hook)

    def watch_layer(layer: nn.Module, total: Tensor, present: Tensor) -> Any:
        def hook(_: nn.Module, inputs: tuple[Tensor], outputs: Any) -> None:
            similarity = F.cosine_similarity(inputs[0].float(), stack.hidden_states(outputs).float(), dim=-1)
            total.add_(((1 - similarity) * present).sum())

        return layer.register_forward_hook(hook)

    def watch_norm(norm: nn.Module, present: Tensor) -> Any:
        def hook(_: nn.Module, __: Any, output: Tensor) -> None:
            scores.hidden.add_(F.normalize(energy(output, present), p=1, dim=0))

        return norm.register_forward_hook(hook)

    for ids, present, _ in calibration.on_this_rank(device):
        with ExitStack() as hooks:
            for index, layer in enumerate(parts.layers):
                hooks.enter_context(watch_projection(layer.attention_out, scores.heads[index], present))
                hooks.enter_context(watch_projection(layer.mlp_out, scores.neurons[index], present))
                hooks.enter_context(watch_layer(layer.module, scores.layers[index], present))
            for norm in parts.norms:
                hooks.enter_context(watch_norm(norm, present))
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
    for dropped_in_round in torch.arange(surplus).tensor_split(min(surplus, _MOST_ROUNDS)):
        losses = torch.zeros(len(shortlist), dtype=torch.float64)
        last_candidate = kept.index(max(shortlist))
        for ids, _, labels in batches:
            hidden = parts.embedding(ids)
            for position, index in enumerate(kept[: last_candidate + 1]):
                if index in shortlist:
                    skipped = hidden
                    for later in kept[position + 1 :]:
                        skipped = parts.layers[later].run(skipped, arguments[later])
                    losses[shortlist.index(index)] += summed_loss(parts, parts.final_norm(skipped), labels)
                hidden = parts.layers[index].run(hidden, arguments[index])
        most_harmless = calibration.total(losses).argsort(stable=True)[: len(dropped_in_round)]
        for index in [shortlist[place] for place in most_harmless]:
            result[index] = -len(kept)
            kept.remove(index)
            shortlist.remove(index)
    return result

"""Prune without training: rank, cut and refit."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from composer_ext.errors import ConfigError, suggest
from composer_ext.models.architecture import Shape
from composer_ext.pruning import gating, ranking
from composer_ext.pruning import refit as refitting
from composer_ext.pruning.calibration import Calibration
from composer_ext.pruning.cut import cut
from composer_ext.pruning.parts import Parts
from composer_ext.pruning.selection import Selection, Units, group_scores, select
from composer_ext.pruning.target import shapes_for

log = logging.getLogger(__name__)

_METHODS = ("activation", "magnitude")
# Ranking and comparing settle on a small part of the calibration text. Only the refit gains from all of it.
_RANKING_SHARE, _MEASURING_SHARE = 4, 24


def prune(
    model: PreTrainedModel,
    target: Mapping[str, Any],
    calibration: Tensor | Iterable[Tensor | Mapping[str, Tensor]] | None = None,
    *,
    method: str = "activation",
    refit: bool = True,
) -> PreTrainedModel:
    """Return a smaller model of the same class. `model` is left as it is.

    Args:
        model: A Llama, Mistral, Qwen2, Qwen3 or GPT-NeoX causal model.
        target: Any of `hidden_size`, `num_hidden_layers`, `num_attention_heads`, `num_key_value_heads` and
            `intermediate_size`; or `parameters`, such as "90M", to choose them by measuring.
        calibration: Training text as token ids: one tensor of rows, or batches, alone or under `input_ids`.
            Some 30,000 tokens are enough. Only `magnitude` with a given shape can do without.
        method: `activation`, or the baseline `magnitude`.
        refit: Whether `activation` refits the projections that stay, by least squares.
    """
    if method not in _METHODS:
        raise ConfigError(f"method: {method!r} is not known. {suggest(method, _METHODS)}")
    parts = Parts(model)
    shapes = shapes_for(parts.architecture, target)
    if calibration is None and (method == "activation" or len(shapes) > 1):
        raise ConfigError("calibration: pass some token ids, on which the model's units can be compared.")
    samples = None if calibration is None else Calibration.of(calibration)
    modes = {module: module.training for module in model.modules()}
    try:
        return prune_source(Parts(model.eval()), parts, shapes, samples, method, refit)[0]
    finally:
        for module, training in modes.items():
            module.training = training


def prune_source(
    running: Parts, stored: Parts, shapes: list[Shape], calibration: Calibration | None, method: str, refit: bool
) -> tuple[PreTrainedModel, Selection]:
    """Do the work of `prune`. The source is run as `running`, which may be sharded, and read as `stored`."""
    if method == "magnitude":
        scores = ranking.by_magnitude(stored)
    else:
        assert calibration is not None
        scores = activation_scores(running, calibration)
    shape = best_shape(running, scores, shapes, calibration)
    if method == "activation" and calibration is not None:
        scores.layers = ranking.layers_by_loss(running, calibration.part(_MEASURING_SHARE), scores.layers, shape)
    selection = _select(scores, running.shape, shape)
    student = cut(stored.model, selection, dtype=torch.promote_types(stored.model.dtype, running.model.dtype))
    if refit and method == "activation" and calibration is not None and shape != running.shape:
        log.info("Refitting the projections that stay.")
        refitting.refit(Parts(student), running, stored, selection, calibration)
    return student, selection


def activation_scores(running: Parts, calibration: Calibration) -> Units:
    log.info("Ranking layers, heads, neurons and channels.")
    return ranking.by_activation(running, calibration.part(_RANKING_SHARE))


@torch.no_grad()
def best_shape(running: Parts, scores: Units, shapes: list[Shape], calibration: Calibration | None) -> Shape:
    """Return the shape that leaves the lowest loss, measured by masking the source."""
    if len(shapes) == 1:
        return shapes[0]
    assert calibration is not None
    calibration = calibration.part(_MEASURING_SHARE)
    device = running.embedding.weight.device
    losses = torch.zeros(len(shapes), dtype=torch.float64)
    for number, shape in enumerate(shapes):
        gates = _select(scores, running.shape, shape).gates(running.shape)
        with gating.gated(running, partial(gates.to, device)):
            for ids, weight in calibration.mine(device):
                hidden = running.model.base_model(ids, use_cache=False).last_hidden_state
                losses[number] += weight * ranking.summed_loss(running, hidden, ids)
    calibration.total(losses).div_(sum(batch[:, 1:].numel() for batch in calibration.batches))
    for shape, loss in zip(shapes, losses, strict=True):
        log.info("Candidate: %s: loss %.2f", shape, loss)
    return shapes[int(losses.nan_to_num(torch.inf).argmin())]


def _select(scores: Units, source: Shape, target: Shape) -> Selection:
    return select(replace(scores, groups=group_scores(scores.heads, source, target)), source, target)

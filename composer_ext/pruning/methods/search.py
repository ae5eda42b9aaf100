"""Choose among candidate shapes by the loss that each leaves, once it is cut and refitted on a little text."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from composer_ext.calibration.layerwise import LayerArguments
from composer_ext.calibration.text import ROWS_OF_LOGITS, Calibration
from composer_ext.models.architecture import Shape
from composer_ext.models.decoder import DecoderModules
from composer_ext.pruning import candidates
from composer_ext.pruning.calibration import for_confirming, for_searching
from composer_ext.pruning.cut import Cut
from composer_ext.pruning.refit import model as refit
from composer_ext.pruning.selection import Units, select_by_heads

log = logging.getLogger(__name__)

_MOST_ROUNDS = 8
_CHALLENGERS = 2  # The planner allows memory for these and the first shape, in `workload._cutting`.
_TIMINGS = 5
# So little text cannot tell shapes apart that are closer in loss. A tie goes to the earlier one, and the first cuts
# only the FFN, which the full refit repairs best.
_CLEAR_GAIN = 0.03


class Measured(NamedTuple):
    loss: float
    tokens_per_second: float


@torch.no_grad()
def best_shape(source: DecoderModules, scores: Units, shapes: list[Shape], calibration: Calibration | None) -> Shape:
    """Return the first shape, unless another is clearly better on a little text, and again on more.

    A cut of heads can ruin one sequence in several, which a little text may miss. And a cut of the FFN gains most
    from a longer refit.
    """
    if len(shapes) == 1:
        return shapes[0]
    assert calibration is not None
    log.info("Searching among %d shapes.", len(shapes))
    little = for_searching(calibration, source.shape)
    first, losses = shapes[0], _explore(source, scores, shapes, little)
    better = [shape for shape in sorted(losses, key=losses.__getitem__) if losses[shape] < losses[first] - _CLEAR_GAIN]
    if not better:
        return first
    if len(little.batches) == len(calibration.batches):  # There is no other text to check on.
        return better[0]
    log.info("Checking the best of them against the first, on more text.")
    finalists = [first, *better[:_CHALLENGERS]]
    return _winner(first, _losses(source, scores, finalists, for_confirming(calibration)))


def _explore(
    source: DecoderModules, scores: Units, shapes: list[Shape], calibration: Calibration
) -> dict[Shape, float]:
    """Measure the neighbours of the best shape so far, until none is clearly better."""
    losses: dict[Shape, float] = {}
    best = shapes[0]
    for _ in range(_MOST_ROUNDS):
        near = [best, *candidates.neighbours(best, shapes), *candidates.short_cuts(shapes, source.shape)]
        new = [shape for shape in dict.fromkeys(near) if shape not in losses]
        if not new:
            break
        losses.update(_losses(source, scores, new, calibration))
        best = _winner(best, losses)
    return losses


def _winner(so_far: Shape, losses: dict[Shape, float]) -> Shape:
    lowest = min(losses, key=losses.__getitem__)
    return lowest if losses[lowest] < losses[so_far] - _CLEAR_GAIN else so_far


def _losses(source: DecoderModules, scores: Units, shapes: list[Shape], calibration: Calibration) -> dict[Shape, float]:
    losses = {}
    for shape, (loss, speed) in zip(shapes, measure(source, scores, shapes, calibration), strict=True):
        model = source.architecture.resized(shape)
        log.info(
            "Candidate: %s, loss %.3f, %s tokens/s, KV cache %.1f KiB a token",
            *(model.describe(), loss, f"{speed:,.0f}", model.kv_cache_bytes / 1024),
        )
        losses[shape] = loss if math.isfinite(loss) else math.inf
    return losses


def measure(source: DecoderModules, scores: Units, shapes: list[Shape], calibration: Calibration) -> list[Measured]:
    cuts = [Cut(source, select_by_heads(scores, source.shape, shape)) for shape in shapes]
    models = [refit.RefitModel(cut, source, cut.selection, calibration) for cut in cuts]
    # A mixture has so many weights to fit that it often does better with no refit.
    as_cut = [
        refit.RefitModel(cut, source, cut.selection, calibration, fits=False) for cut in cuts if source.family.experts
    ]
    source_states = refit.take_layers([*models, *as_cut], f"trying {len(shapes)} shape(s)")
    plain_losses = [refitted.loss(source_states) for refitted in as_cut] or [math.inf] * len(shapes)
    layer_seconds = _time_layers(models, LayerArguments(source, calibration))
    head_seconds: dict[int, float] = {}
    results = []
    for shape, refitted, seconds, plain_loss in zip(shapes, models, layer_seconds, plain_losses, strict=True):
        output = refitted.output_head(source_states)
        loss = min(plain_loss, calibration.mean_loss(output, refitted.states))
        if shape.hidden_size not in head_seconds:
            hidden = refitted.states[0][:1, :ROWS_OF_LOGITS]
            head_seconds[shape.hidden_size] = min(_seconds_a_token(output.head, hidden) for _ in range(_TIMINGS))
        results.append(Measured(loss, 1 / (shape.num_hidden_layers * seconds + head_seconds[shape.hidden_size])))
        del output  # One head at a time is in memory.
    return results


def _time_layers(models: list[refit.RefitModel], arguments: LayerArguments) -> list[float]:
    """Return the seconds a token of a layer of each. They take turns, so that a busy spell hits all alike."""

    def time_first_layer(refitted: refit.RefitModel) -> float:
        run = partial(refitted.cut.layer(0).run, arguments=arguments[int(refitted.selection.layers[0])][0])
        return _seconds_a_token(run, refitted.states[0])

    rounds = [[time_first_layer(refitted) for refitted in models] for _ in range(_TIMINGS)]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def _seconds_a_token(run: Callable[[Tensor], Tensor], hidden: Tensor) -> float:
    started = time.perf_counter()
    run(hidden)[0, 0, 0].item()  # Waits for a GPU.
    return (time.perf_counter() - started) / hidden[..., 0].numel()

"""Choose among candidate shapes by the loss that each leaves, once it is cut and refitted on a little text."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from composer_ext.models.architecture import Shape
from composer_ext.pruning import candidates, cut, refit
from composer_ext.pruning.calibration import ROWS_OF_LOGITS, Calibration, layer_arguments
from composer_ext.pruning.least_squares import Fitter
from composer_ext.pruning.parts import Parts
from composer_ext.pruning.selection import Units, select_by_heads

log = logging.getLogger(__name__)

_MOST_ROUNDS = 8
_TIMINGS = 5
# So little text cannot tell shapes apart that are closer in loss. A tie goes to the earlier one, and the first cuts
# only the FFN, which the full refit repairs best.
_CLEAR_GAIN = 0.03


class Measured(NamedTuple):
    loss: float
    tokens_per_second: float


@torch.no_grad()
def best_shape(
    running: Parts, stored: Parts, scores: Units, shapes: list[Shape], calibration: Calibration | None
) -> Shape:
    """Measure the neighbours of the best shape so far, until none is clearly better."""
    if len(shapes) == 1:
        return shapes[0]
    assert calibration is not None
    log.info("Searching among %d shapes.", len(shapes))
    calibration = calibration.for_searching()
    losses: dict[Shape, float] = {}
    best = shapes[0]
    for _ in range(_MOST_ROUNDS):
        # The most even cut is a short cut, for when the best shape is far from the first.
        near = [best, *candidates.neighbours(best, shapes), candidates.most_even(shapes, running.shape)]
        new = [shape for shape in dict.fromkeys(near) if shape not in losses]
        if not new:
            break
        for shape, (loss, speed) in zip(new, measure(running, stored, scores, new, calibration), strict=True):
            model = stored.architecture.resized(shape)
            log.info(
                "Candidate: %s: %s parameters, loss %.3f, %s tokens/s, KV cache %.1f KiB a token",
                *(shape, f"{model.parameters:,}", loss, f"{speed:,.0f}", model.kv_cache_bytes / 1024),
            )
            losses[shape] = loss if math.isfinite(loss) else math.inf
        lowest = min(losses, key=losses.__getitem__)
        if losses[lowest] < losses[best] - _CLEAR_GAIN:
            best = lowest
    return best


def measure(
    running: Parts, stored: Parts, scores: Units, shapes: list[Shape], calibration: Calibration
) -> list[Measured]:
    students = [refit.Student(running, stored, select_by_heads(scores, running.shape, shape)) for shape in shapes]
    source_streams = refit.fit_layers(students, calibration, f"trying {len(shapes)} shapes")
    layer_seconds = _time_layers(students, layer_arguments(running, calibration)[0])
    head_seconds: dict[int, float] = {}
    results = []
    for shape, seconds in zip(shapes, layer_seconds, strict=True):
        student = students.pop(0)  # One head at a time is in memory.
        ends = student.empty
        cut.fill_ends(ends, stored, student.selection, student.dtype)
        student.fit_ends(ends, source_streams, Fitter(calibration, student.channels))
        loss = student.loss(ends, calibration)
        if shape.hidden_size not in head_seconds:
            head, hidden = ends.head.to(student.device), student.streams[0][:1, :ROWS_OF_LOGITS]
            head_seconds[shape.hidden_size] = min(_seconds_a_token(head, hidden) for _ in range(_TIMINGS))
        results.append(Measured(loss, 1 / (shape.num_hidden_layers * seconds + head_seconds[shape.hidden_size])))
    return results


def _time_layers(students: list[refit.Student], arguments: dict[int, dict[str, Any]]) -> list[float]:
    """Return the seconds a token of a layer of each. They take turns, so that a busy spell hits all alike."""
    rounds = [
        [
            _seconds_a_token(partial(student.layer(0).run, arguments=arguments), student.streams[0])
            for student in students
        ]
        for _ in range(_TIMINGS)
    ]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def _seconds_a_token(run: Callable[[Tensor], Tensor], hidden: Tensor) -> float:
    started = time.perf_counter()
    run(hidden)[0, 0, 0].item()  # Waits for a GPU.
    return (time.perf_counter() - started) / hidden[..., 0].numel()

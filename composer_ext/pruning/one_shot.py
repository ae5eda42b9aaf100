"""Prune without training: rank, cut and refit."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from composer_ext.errors import ConfigError, suggest
from composer_ext.models.architecture import Shape
from composer_ext.pruning import refit as refitting
from composer_ext.pruning.calibration import Calibration
from composer_ext.pruning.cut import cut
from composer_ext.pruning.methods import METHODS, Method
from composer_ext.pruning.parts import Parts
from composer_ext.pruning.selection import Selection
from composer_ext.pruning.target import loading_warning, shapes_for

log = logging.getLogger(__name__)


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
    one_shot_methods = [name for name, known in METHODS.items() if not known.learned]
    if method not in one_shot_methods:
        raise ConfigError(f"method: {method!r} is not known. {suggest(method, one_shot_methods)}")
    parts = Parts(model)
    shapes = shapes_for(parts.architecture, target)
    if warning := loading_warning(parts.architecture, shapes[0]):
        log.warning("%s", warning)
    if calibration is None and (METHODS[method].needs_calibration or len(shapes) > 1):
        raise ConfigError("calibration: pass some token ids, on which the model's units can be compared.")
    samples = None if calibration is None else Calibration.of(calibration)
    modes = {module: module.training for module in model.modules()}
    try:
        smaller, _ = prune_source(Parts(model.eval()), parts, shapes, samples, METHODS[method], refit)
    finally:
        for module, training in modes.items():
            module.training = training
    return smaller


def prune_source(
    running: Parts, stored: Parts, shapes: list[Shape], calibration: Calibration | None, method: Method, refit: bool
) -> tuple[PreTrainedModel, Selection]:
    """Do the work of `prune`, and also return what was kept.

    The source comes twice. `running` is the copy to run forward, which may be sharded or in a lower precision.
    `stored` is the copy to take whole weights from.
    """
    selection = method.load().choose_units(running, stored, shapes, calibration)
    student = cut(stored.model, selection, dtype=torch.promote_types(stored.model.dtype, running.model.dtype))
    student_parts = Parts(student)
    if refit and method.refits and calibration is not None and student_parts.shape != running.shape:
        log.info("Refitting the projections that stay.")
        refitting.refit(student_parts, running, stored, selection, calibration)
    return student, selection

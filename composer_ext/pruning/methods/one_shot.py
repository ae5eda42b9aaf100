"""Prune without training: rank, cut and refit."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from composer_ext.calibration.text import Calibration
from composer_ext.errors import ConfigError, suggest
from composer_ext.models.architecture import Shape
from composer_ext.models.decoder import DecoderModules
from composer_ext.pruning.cut import Cut
from composer_ext.pruning.methods import METHODS, Method
from composer_ext.pruning.methods.trust import require_exact_cuts
from composer_ext.pruning.refit import model as refitting
from composer_ext.pruning.refit.state import PruningState
from composer_ext.pruning.target import serving_warning, shapes_for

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
        model: A causal model of a family that docs/families.md lists.
        target: Any of `hidden_size`, `num_hidden_layers`, `num_attention_heads`, `num_key_value_heads`,
            `intermediate_size` and `num_experts`; or `parameters`, such as "90M", to choose them by measuring.
        calibration: Training text as token ids: one tensor of rows, or batches, alone or under `input_ids`.
            Some 30,000 tokens are enough. Only `magnitude` with a given shape can do without.
        method: `activation`, or the baseline `magnitude`.
        refit: Whether `activation` refits the projections that stay, by least squares.
    """
    one_shot_methods = [name for name, known in METHODS.items() if not known.learned]
    if method not in one_shot_methods:
        raise ConfigError(f"method: {method!r} is not known. {suggest(method, one_shot_methods)}")
    decoder = DecoderModules(model)
    shapes = shapes_for(decoder.architecture, target)
    if warning := serving_warning(decoder.architecture, shapes[0]):
        log.warning("%s", warning)
    if calibration is None and (METHODS[method].needs_calibration or len(shapes) > 1):
        raise ConfigError("calibration: pass some token ids, on which the model's units can be compared.")
    samples = None if calibration is None else Calibration.of(calibration)
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        require_exact_cuts(decoder, shapes)
        return prune_source(decoder, shapes, samples, METHODS[method], refit, PruningState()).build()
    finally:
        for module, training in modes.items():
            module.training = training


def prune_source(
    source: DecoderModules,
    shapes: list[Shape],
    calibration: Calibration | None,
    method: Method,
    refit: bool,
    state: PruningState,
) -> Cut:
    """Do the work of `prune` that `state` does not have already."""
    cut = Cut(source, state.selection(lambda: method.load().choose_units(source, shapes, calibration)))
    if refit and method.refits and calibration is not None and refitting.can_help(source.shape, cut.shape):
        log.info("Refitting the projections that stay.")
        refitting.refit(cut, calibration, state)
    return cut

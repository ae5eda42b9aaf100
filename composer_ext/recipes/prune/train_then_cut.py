"""A learned method: train with gates, cut, and refit."""

import functools
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from composer_ext import files
from composer_ext.checkpoint.folder import batch_of
from composer_ext.config.job import Pruning
from composer_ext.evaluation.held_out import require_finite_losses
from composer_ext.export.checkpoints import export
from composer_ext.export.huggingface import write_model
from composer_ext.loading.models import load_model
from composer_ext.models.architecture import Shape
from composer_ext.models.decoder import DecoderModules
from composer_ext.pruning.cut import Cut
from composer_ext.pruning.methods import activation, gating, search
from composer_ext.pruning.refit.model import RefitModel, can_help, helps, take_layers
from composer_ext.pruning.selection import Selection, Units, select_by_heads
from composer_ext.recipes.prune.steps import (
    calibration_for,
    lazy_model,
    pruning_state,
    record_cut,
    source_of,
    write_cut,
)
from composer_ext.runs.names import RESULT, UNCUT
from composer_ext.training.next_token import log_tasks, train_next_token
from composer_ext.training.run import Run

log = logging.getLogger(__name__)


def train(run: Run, pruning: Pruning) -> None:
    implementation = pruning.method.load()

    @functools.cache
    def scores() -> Units:
        return activation.score_units(source_of(run), calibration_for(run))

    if run.record.shape is None:
        run.record.shape = _choose_shape(run, pruning, scores)
        run.save_record()
    shape = run.record.shape

    # A learned method's options are in the section of its name, such as `prune.shear`.
    options = pruning.settings.model_dump()[pruning.settings.method]
    gates_are_saved = bool(run.folder.checkpoints())
    algorithm = implementation.build_algorithm(shape, None if gates_are_saved else scores, options)

    def masked(model: PreTrainedModel) -> AbstractContextManager[Any]:
        """Whole, the source has nothing to learn, and so no rate would seem to help."""
        decoder = DecoderModules(model)
        gates = select_by_heads(scores(), decoder.shape, shape).gates(decoder.shape).to(run.runtime.device)
        return gating.gated(decoder, lambda: gates)

    if run.config.finds_learning_rate and run.record.learning_rate is None:
        scores()  # While the source is loaded.
    checkpoint = train_next_token(run, run.config.source, None, "gated", [algorithm], while_finding_rate=masked)

    selection, gate_values = implementation.learned_units(algorithm)
    _cut_checkpoint(run, checkpoint, selection, gate_values)
    if pruning.settings.refit and pruning.method.refits and can_help(pruning.source.shape, shape):
        _refit_result(run, selection, checkpoint)
    run.record.gates = algorithm.convergence()
    _log_gates(run.record.gates)
    record_cut(run, pruning, selection, shape)
    run.record.models.pop("cut", None)
    run.record_comparison({"source": run.config.source, "cut": run.folder.fetch_model(RESULT)})
    require_finite_losses("The cut model", run.record.models["cut"].loss)
    log_tasks(run, {"cut": batch_of(checkpoint.name)})


def _choose_shape(run: Run, pruning: Pruning, scores: Callable[[], Units]) -> Shape:
    if len(pruning.targets) == 1:
        return pruning.targets[0]
    return search.best_shape(source_of(run), scores(), pruning.targets, calibration_for(run))


def _cut_checkpoint(run: Run, checkpoint: Path, selection: Selection, gate_values: Units) -> None:
    """Make the result from a checkpoint whose weights still have the source's shape."""

    def write(path: Path) -> None:
        uncut = run.folder.root / UNCUT
        export(checkpoint, uncut)
        model = load_model(run.job, uncut, run.frozen.offloaded)
        write_model(path, lazy_model(run, Cut(DecoderModules(model), selection, gate_values)))
        files.remove(uncut)

    run.folder.write_model(RESULT, write)


@torch.no_grad()
def _refit_result(run: Run, selection: Selection, checkpoint: Path) -> None:
    """A refit aims at the source, and long training does better than that. So it is kept only if it helps."""
    log.info("Refitting the cut model.")
    calibration = calibration_for(run).judged(share=1 / 12)
    result = DecoderModules(run.frozen.load(run.folder.fetch_model(RESULT), run.frozen.offloaded))
    source = source_of(run)
    cut = Cut(result, Selection.whole(result.shape))
    with pruning_state(run, checkpoint.name) as state:
        as_trained = RefitModel(cut, source, selection, calibration, fits=False)
        refitted = RefitModel(cut, source, selection, calibration, state)
        states = take_layers([as_trained, refitted], "refitting")
        if helps("loss", as_trained.loss(states), refitted.loss(states)):
            write_cut(run, RESULT, cut)


def _log_gates(convergence: dict[str, dict[str, float]]) -> None:
    for axis, gates in convergence.items():
        log.info(
            "Gates on %s: sparsity %.3f for a target of %.3f (worst gap %.3f), %.0f%% undecided.",
            axis,
            gates["sparsity"],
            gates["target"],
            gates["worst_gap"],
            100 * gates["undecided"],
        )

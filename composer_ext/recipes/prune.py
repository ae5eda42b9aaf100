"""Pruning.

A one-shot method cuts and then trains, and its closing table has the rows `source`, `cut` and `recovered`. A learned
method trains and then cuts, and its rows are `source`, `gated` and `cut`.
"""

import functools
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from composer_ext import files
from composer_ext.checkpoint.export import export
from composer_ext.checkpoint.folder import batch_of
from composer_ext.config.job import Pruning
from composer_ext.models.architecture import Shape
from composer_ext.models.saving import copy_model, save_model
from composer_ext.pruning import activation, gating, one_shot, search
from composer_ext.pruning.calibration import Calibration
from composer_ext.pruning.cut import cut
from composer_ext.pruning.parts import Parts
from composer_ext.pruning.refit import refit
from composer_ext.pruning.selection import Selection, Units, select_by_heads
from composer_ext.tensors.dtypes import DTYPES
from composer_ext.training import evidence
from composer_ext.training.evaluation import require_finite_losses
from composer_ext.training.loading import load_model
from composer_ext.training.names import CUT, RESULT
from composer_ext.training.next_token import log_tasks, train_next_token
from composer_ext.training.record import KeptUnits, MeasuredModel
from composer_ext.training.run import Run

log = logging.getLogger(__name__)

_UNCUT = ".uncut"


def train(run: Run) -> None:
    pruning = run.job.pruning
    assert pruning is not None
    if "source" not in run.record.models:
        log.info("Measuring %s.", run.config.source)
        run.record_model("source", run.measure(run.config.source))
    if pruning.method.learned:
        _train_then_cut(run, pruning)
    else:
        _cut_then_train(run, pruning)


def _cut_then_train(run: Run, pruning: Pruning) -> None:
    cut_model = run.folder.model(CUT) if run.record.kept is not None else None
    if cut_model is None:
        _cut_source(run, pruning)
        cut_model = run.folder.fetch_model(CUT)
    assert run.record.kept is not None
    models, batch = run.record.models, 0
    run.record.result_is_cut = not run.config.trains
    if run.config.trains:
        models.pop("discarded", None)
        checkpoint = train_next_token(run, cut_model, "cut", "recovered", teacher_channels=run.record.kept.hidden)
        batch = batch_of(checkpoint.name)
    if "cut" not in models:
        models["cut"] = run.measure(cut_model)
        if "recovered" in models:
            models["recovered"] = models.pop("recovered")  # Keeps it the last row.
    if run.config.trains and not run.job.legacy and _total(models["recovered"]) > _total(models["cut"]):
        log.warning("Training raised the held-out loss, so the result is the cut. Try a lower optimizer.lr.")
        models["discarded"] = models.pop("recovered")
        run.record.result_is_cut = True

    compared: dict[str, str | Path] = {"source": run.config.source, "cut": cut_model}
    if run.record.result_is_cut:
        run.folder.write_model(RESULT, functools.partial(copy_model, cut_model))
    else:
        run.folder.export(checkpoint)
        compared["recovered"] = run.folder.fetch_model(RESULT)
    evidence.add_to_record(run, compared)
    if run.record.result_is_cut:
        run.record.models["recovered"] = run.record.models["cut"]
    log_tasks(run, {"cut": 0} if run.record.result_is_cut else {"cut": 0, "recovered": batch})


def _total(model: MeasuredModel) -> float:
    return sum(model.loss.values())


def _cut_source(run: Run, pruning: Pruning) -> None:
    config = run.config
    student, selection = one_shot.prune_source(
        running=Parts(run.frozen.load(config.source)),  # On the device, perhaps sharded and in 16 bits.
        stored=Parts(load_model(run.job, config.source)),  # Mapped from its files, whole and exact.
        shapes=pruning.targets if run.record.shape is None else [run.record.shape],
        calibration=_calibration(run, pruning),
        method=pruning.method,
        refit=pruning.settings.refit,
    )
    # Stored in the dtype it trains in, so that each rank can map the file and copy only its shard.
    dtype = DTYPES[config.model.master_weights_dtype]
    run.folder.write_model(CUT, lambda path: save_model(path, student, run.data.tokenizer, dtype))
    # A cut that is made again, on other hardware, can differ. The record must describe the one that is being trained.
    if run.record.kept is None or not run.folder.checkpoints():
        run.record.models.pop("cut", None)
        _record_cut(run, selection, Parts(student).shape)


def _train_then_cut(run: Run, pruning: Pruning) -> None:
    implementation = pruning.method.load()

    @functools.cache
    def scores() -> Units:
        return activation.score_units(Parts(run.frozen.load(run.config.source)), _calibration(run, pruning))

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
        parts = Parts(model)
        gates = select_by_heads(scores(), parts.shape, shape).gates(parts.shape).to(run.runtime.device)
        return gating.gated(parts, lambda: gates)

    if run.config.finds_learning_rate and run.record.learning_rate is None:
        scores()  # While the source is loaded.
    checkpoint = train_next_token(run, run.config.source, None, "gated", [algorithm], while_probing=masked)

    selection, gate_values = implementation.learned_units(algorithm)
    _cut_checkpoint(run, checkpoint, selection, gate_values)
    if pruning.settings.refit and pruning.method.refits and shape != pruning.source.shape and not run.job.legacy:
        _refit_result(run, pruning, selection)
    run.record.gates = algorithm.convergence()
    _log_gates(run.record.gates)
    _record_cut(run, selection, shape)
    run.record.models.pop("cut", None)
    evidence.add_to_record(run, {"source": run.config.source, "cut": run.folder.fetch_model(RESULT)})
    require_finite_losses("The cut model", run.record.models["cut"].loss)
    log_tasks(run, {"cut": batch_of(checkpoint.name)})


def _choose_shape(run: Run, pruning: Pruning, scores: Callable[[], Units]) -> Shape:
    if len(pruning.targets) == 1:
        return pruning.targets[0]
    source = Parts(run.frozen.load(run.config.source))
    stored = Parts(load_model(run.job, run.config.source))
    return search.best_shape(source, stored, scores(), pruning.targets, _calibration(run, pruning))


def _cut_checkpoint(run: Run, checkpoint: Path, selection: Selection, gate_values: Units) -> None:
    """Make the result from a checkpoint whose weights still have the source's shape."""

    def write(path: Path) -> None:
        uncut = run.folder.root / _UNCUT
        export(checkpoint, uncut)
        model = load_model(run.job, uncut)
        save_model(path, cut(model, selection, gate_values), run.data.tokenizer, model.dtype)
        files.remove(uncut)

    run.folder.write_model(RESULT, write)


@torch.no_grad()
def _refit_result(run: Run, pruning: Pruning, selection: Selection) -> None:
    """A refit aims at the source, and long training does better than that. So it is kept only if it helps."""
    path, calibration = run.folder.fetch_model(RESULT), _calibration(run, pruning).judged(share=1 / 12)
    cut_model = Parts(run.frozen.load(path))
    judged = Calibration([batch for batch in calibration.batches if not batch.present.any()], shared=True)
    batches = judged.on_this_rank(run.runtime.device)
    hidden_states = [cut_model.model.base_model(batch.ids, use_cache=False).last_hidden_state for batch in batches]
    before = judged.mean_loss(cut_model.head, hidden_states)
    del cut_model

    log.info("Refitting the cut model.")
    result, stored = (Parts(load_model(run.job, name)) for name in (path, run.config.source))
    student = refit(result, Parts(run.frozen.load(run.config.source)), stored, selection, calibration)
    after = student.loss(result, calibration)
    log.info(
        "The refit takes the loss on training text from %.3f to %.3f, so it is %s.",
        before,
        after,
        "kept" if after < before else "dropped",
    )
    if after < before:
        run.folder.write_model(
            RESULT, lambda path: save_model(path, result.model, run.data.tokenizer, result.model.dtype)
        )


def _calibration(run: Run, pruning: Pruning) -> Calibration:
    sequences = pruning.settings.calibration_sequences
    if not run.data.has_chats:
        return Calibration.of(run.data.calibration(sequences), shared=True)
    examples = run.data.calibration_examples(sequences * run.config.max_seq_len)
    pairs = [(torch.from_numpy(example.ids), torch.from_numpy(example.is_answer)) for example in examples]
    return Calibration.of_examples(pairs, shared=True)


def _record_cut(run: Run, selection: Selection, shape: Shape) -> None:
    log.info("Cut to %s.", shape)
    run.record.shape = shape
    run.record.kept = KeptUnits(
        layers=selection.layers.tolist(),
        groups=selection.groups.tolist(),
        heads=selection.heads.tolist(),
        hidden=selection.hidden.tolist(),
    )
    run.save_record()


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

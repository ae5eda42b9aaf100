"""Pruning.

A one-shot method cuts and then trains, and its closing table has the rows `source`, `cut` and `recovered`. A learned
method trains and then cuts, and its rows are `source`, `gated` and `cut`.
"""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

import torch

from composer_ext import files
from composer_ext.checkpoint.export import export
from composer_ext.config.job import Pruning
from composer_ext.models.architecture import Shape
from composer_ext.models.saving import save_model
from composer_ext.pruning import activation, one_shot, search
from composer_ext.pruning.calibration import Calibration
from composer_ext.pruning.cut import cut
from composer_ext.pruning.parts import Parts
from composer_ext.pruning.selection import Selection, Units
from composer_ext.tensors.dtypes import DTYPES
from composer_ext.training.loading import load_model
from composer_ext.training.names import CUT, RESULT
from composer_ext.training.next_token import train_and_export, train_next_token
from composer_ext.training.record import KeptUnits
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
    train_and_export(run, cut_model, row_before="cut", row_after="recovered", teacher_channels=run.record.kept.hidden)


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
    checkpoint = train_next_token(run, run.config.source, row_before=None, row_after="gated", algorithms=[algorithm])

    selection, gate_values = implementation.learned_units(algorithm)
    _cut_checkpoint(run, checkpoint, selection, gate_values)
    run.record.gates = algorithm.convergence()
    _log_gates(run.record.gates)
    _record_cut(run, selection, shape)
    run.record_model("cut", run.measure(run.folder.fetch_model(RESULT)))


def _choose_shape(run: Run, pruning: Pruning, scores: Callable[[], Units]) -> Shape:
    if len(pruning.targets) == 1:
        return pruning.targets[0]
    source = Parts(run.frozen.load(run.config.source))
    return search.best_shape(source, scores(), pruning.targets, _calibration(run, pruning))


def _cut_checkpoint(run: Run, checkpoint: Path, selection: Selection, gate_values: Units) -> None:
    """Make the result from a checkpoint whose weights still have the source's shape."""

    def write(path: Path) -> None:
        uncut = run.folder.root / _UNCUT
        export(checkpoint, uncut)
        model = load_model(run.job, uncut)
        save_model(path, cut(model, selection, gate_values), run.data.tokenizer, model.dtype)
        files.remove(uncut)

    run.folder.write_model(RESULT, write)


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

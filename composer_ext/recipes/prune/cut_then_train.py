"""A one-shot method: cut, recover by training, and keep the better of the two."""

import functools
import logging
from pathlib import Path

from composer_ext.checkpoint.folder import batch_of
from composer_ext.config.job import Pruning
from composer_ext.evaluation.held_out import require_finite_losses
from composer_ext.export.huggingface import copy_model
from composer_ext.pruning.methods import one_shot
from composer_ext.recipes.prune.steps import calibration_for, pruning_state, record_cut, source_of, write_cut
from composer_ext.runs.names import CUT, RESULT
from composer_ext.training.next_token import log_tasks, train_next_token
from composer_ext.training.run import Run

log = logging.getLogger(__name__)


def train(run: Run, pruning: Pruning) -> None:
    cut_model = run.folder.model(CUT) if run.record.kept is not None else None
    if cut_model is None:
        _cut_source(run, pruning)
        cut_model = run.folder.fetch_model(CUT)
    is_whole = run.config.lookup("prune.target.size") and run.record.shape == pruning.source.shape and not run.job.trims
    if is_whole:
        log.info("The source fits prune.target.size once it is quantised, so nothing is cut or trained.")
    compared: dict[str, str | Path] = {"source": run.config.source, "cut": cut_model}
    batches = {"cut": 0}
    if run.config.trains and not is_whole:
        assert run.record.kept is not None
        run.record.models.pop("discarded", None)
        checkpoint = train_next_token(run, cut_model, "cut", "recovered", teacher_channels=run.record.kept.hidden)
        run.folder.export(checkpoint)
        compared["recovered"], batches["recovered"] = run.folder.fetch_model(RESULT), batch_of(checkpoint.name)
    run.record_comparison(compared)
    require_finite_losses("The cut model", run.record.models["cut"].loss)
    log_tasks(run, batches)
    _keep_the_better(run, cut_model, was_trained="recovered" in compared)


def _keep_the_better(run: Run, cut_model: Path, was_trained: bool) -> None:
    record = run.record
    record.result_is_cut = not was_trained or run.is_worse("recovered", "cut")
    if not record.result_is_cut:
        record.models["recovered"] = record.models.pop("recovered")  # It is the last row.
        return
    if was_trained:
        log.warning("Training made the model worse, so the result is the cut. Try a lower optimizer.lr.")
        record.models["discarded"] = record.models.pop("recovered")
        record.tokens_per_second["discarded"] = record.tokens_per_second.pop("recovered")
    run.folder.write_model(RESULT, functools.partial(copy_model, cut_model))
    record.models["recovered"] = record.models["cut"]  # Programs look for the result under this name.


def _cut_source(run: Run, pruning: Pruning) -> None:
    shapes = pruning.targets if run.record.shape is None else [run.record.shape]
    with pruning_state(run) as state:
        calibration, refit = calibration_for(run), pruning.settings.refit
        wanted = run.job.calibration_sequences * run.config.max_seq_len
        if run.data.has_chats and calibration.tokens < wanted // 2:
            log.info(
                "The chats have %d tokens, and the cut would read %d. More would improve it.",
                calibration.tokens,
                wanted,
            )
        cut = one_shot.prune_source(source_of(run), shapes, calibration, pruning.method, refit, state)
        write_cut(run, CUT, cut)
        # A cut that is made again, on other hardware, can differ. The record must describe the one in training.
        if run.record.kept is None or not run.folder.checkpoints():
            run.record.models.pop("cut", None)
            record_cut(run, pruning, cut.selection, cut.shape)

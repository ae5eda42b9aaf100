"""What happens around every recipe: claim the folder, settle the config, keep the record, and leave a report."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from composer_ext import machine
from composer_ext.checkpoint.location import open_folder
from composer_ext.config.job import Job
from composer_ext.config.schema import Config
from composer_ext.config.unused import warnings_for
from composer_ext.errors import ComposerExtError, ConfigError, first_line, is_out_of_memory
from composer_ext.loading import data_notes, earlier_tokens, inputs, sizing
from composer_ext.loading.data import Data, with_real_lengths, with_vocabulary
from composer_ext.loading.frozen import FrozenModels
from composer_ext.loading.trainable import rows_to_train
from composer_ext.parallel import collectives
from composer_ext.parallel.runtime import Runtime
from composer_ext.planning.budget import choose_plan, warn_of_small_disk
from composer_ext.planning.search import next_step
from composer_ext.report import history, page
from composer_ext.runs import config_file, identity, names, resuming
from composer_ext.runs.folder import RunFolder, claimed
from composer_ext.runs.record import FsdpRecord, MemoryRecord, PlanRecord, RunRecord
from composer_ext.runs.saved import SavedRun
from composer_ext.tensors import heap
from composer_ext.training import builders, prompts
from composer_ext.training.run import Run

log = logging.getLogger(__name__)


def execute(job: Job, train: Callable[[Run], None], export: Callable[[Run], None]) -> RunRecord:
    """Have `train` and `export` do whatever an earlier start left undone, and return the finished run's record."""
    _configure_cuda(job.config)
    runtime = Runtime.start(job.precision, job.config.dist_timeout)
    job = replace(job, commits=collectives.on_first_rank(lambda: job.commits))  # A branch can move between ranks.
    builders.try_components(job.config)
    storage = open_folder(job.config.folder, as_owner=True)
    with claimed(storage):
        saved = collectives.on_first_rank(lambda: SavedRun.read(storage))
        collectives.on_first_rank(lambda: saved.refuse_conflicts(job, storage))
        asked_for, job = job, sizing.with_sizes(job, sizing.gpu_memory())
        record = resuming.record_for(job, saved)
        if asked_for.config.max_duration == "auto":
            record.chose("auto", job.config.max_duration)
        folder = RunFolder(storage, record.has_unchecked_models)
        # The record is written first. It is how the next start knows that the other files are this run's.
        folder.write_record(record)
        with _keeping_history(folder, record):
            for warning in warnings_for(job):
                log.warning("%s", warning)
            if resuming.is_finished(job, saved, folder):
                resuming.settle_load_keys(job, saved, record, finished=True)
                _confirm_finished(job, folder, record)
                if resuming.missing_exports(job, record, folder):
                    _with_good_settings(_prepare(job, runtime, folder, record, resumed=True), export)
                return record
            resuming.refuse_to_start_over(job, saved, folder)
            resuming.settle_load_keys(job, saved, record, finished=False)

            log.info("Running on %d %s rank(s) in %s.", job.world_size, runtime.device.type, runtime.precision)
            if chosen := sizing.what_was_chosen(asked_for, job):
                log.info("%s", chosen)
            run = _prepare(job, runtime, folder, record, resumed=saved.to_resume is not None)
            _record_start(run)
            _with_good_settings(run, train)
            _record_end(run)
            _with_good_settings(run, export)
        return record


def _with_good_settings(run: Run, step: Callable[[Run], None]) -> None:
    with _explaining_out_of_memory(run), run.runtime.good_kernels(), heap.keeping(run.plan.spare):
        step(run)


def _configure_cuda(config: Config) -> None:
    settings = {"max_split_size_mb": config.max_split_size_mb, "expandable_segments": config.expandable_segments}
    if any(settings.values()):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ",".join(f"{key}:{value}" for key, value in settings.items() if value)


def _confirm_finished(job: Job, folder: RunFolder, record: RunRecord) -> None:
    data = Data(replace(job, prompt_answers=prompts.stored_answers(folder, record)))
    earlier_tokens.refuse_other_data(record, data, folder.location)
    identity.require_same(dict(record.identity), {identity.DATA: data.identity()}, folder.location)
    stored = collectives.on_first_rank(lambda: folder.storage.read(names.CONFIG))
    # A run of version 1 wrote no checksum in it.
    if stored is None or not (record.has_unchecked_models or config_file.is_unedited(stored)):
        folder.write_config(config_file.text(job, record.applied, comments=[]))
    log.info("This run is already finished. To train on, raise %s.", job.recipe.goal_key)


def _prepare(given: Job, runtime: Runtime, folder: RunFolder, record: RunRecord, resumed: bool) -> Run:
    """The plan comes first, since it may change the config, from which all else is built."""
    earlier = record.memory.plan.overrides if record.memory else {}
    scratch = folder.scratch(given.config)
    if given.answered_domains != given.domains:
        plan = choose_plan(given, runtime.precision, scratch, resumed, earlier)
        record.prompt_answers = prompts.answer_all(plan, runtime, folder, record)
    job = replace(given, prompt_answers=prompts.stored_answers(folder, record))
    job, chats = with_real_lengths(with_vocabulary(job))
    if job.kept_tokens:
        record.kept_tokens = job.kept_tokens
    plan = choose_plan(job, runtime.precision, scratch, resumed, earlier)
    if not folder.storage.is_remote:
        collectives.on_first_rank(lambda: warn_of_small_disk(plan, folder.root))
    data = chats or Data(plan.job)
    earlier_tokens.adopt_todays_tokens(record, folder, data)
    identity.require_same(record.identity, {identity.DATA: data.identity()}, folder.location)
    if given.config.answers in ("teacher", "student") and not data.has_chats:
        raise ConfigError("distill.answers: the data has no chats to answer. Set it to auto.")
    if given.recipe.has_rounds or given.config.mixture.dynamic:
        data.require_held_out(given.recipe.name if given.recipe.has_rounds else "mixture.dynamic")
    inputs.fetch_models(plan.job, with_references=record.reference_losses is None, check_weights=not resumed)
    if given.config.model.adapters and record.token_rows is None:
        record.token_rows = rows_to_train(plan.job, data)
    return Run(given, plan, runtime, data, FrozenModels(plan.job, runtime), folder, record)


def _record_start(run: Run) -> None:
    job, record = run.job, run.record
    counts = run.data.counts()
    data_notes.log_split(job.domains, run.data.domains)
    data_notes.log_left_out(run.data.domains)
    data_notes.log_counts(counts)
    if run.data.has_chats:
        record.examples = data_notes.example_counts(counts)
    if job.pruning is not None:
        record.source_shape = job.pruning.source.shape
        if job.pruning.small_tables:
            record.small_tables = True
    record.running = True
    if record.exports:  # They are of the result that is about to be replaced.
        record.exports = {name: each.model_copy(update={"made_from": ""}) for name, each in record.exports.items()}
    record.proportions = run.data.order.initial if run.data.order else {}
    record.world_size = job.world_size
    record.device = run.runtime.device.type
    record.precision = run.runtime.precision
    record.fsdp = FsdpRecord(config=job.fsdp.config, changes=[str(change) for change in job.fsdp.changes])
    record.memory = MemoryRecord(plan=PlanRecord.model_validate(run.plan.describe()))
    run.save_record()
    run.save_config()


def _record_end(run: Run) -> None:
    peaks = {"host": machine.peak_memory()}
    if run.plan.estimate.on_gpu:
        peaks["device"] = torch.cuda.max_memory_reserved()
    by_rank = collectives.gather(peaks)
    measured = {place: max(rank_peaks[place] for rank_peaks in by_rank) for place in peaks}
    peak = measured[run.plan.estimate.compute_place]
    log.info("Peak memory: %s, against %s predicted.", machine.gibibytes(peak), machine.gibibytes(run.plan.peak))

    assert run.record.memory is not None
    run.record.memory.measured = measured
    run.record.finished = run.record.durations.get(str(run.job.goal), run.job.goal)
    run.record.running = False
    run.save_record()


@contextmanager
def _explaining_out_of_memory(run: Run) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        # Perhaps only this rank ran out, so nothing here may be a collective.
        has_begun = run.record.holds_work or bool(run.folder.storage.checkpoints())
        raise ComposerExtError(
            f"Out of memory: {first_line(error):.160}\nThis was the plan:\n{run.plan.table()}\n"
            f"{next_step(run.plan, fixed_dtype=has_begun)}\nThe run resumes from its last checkpoint."
        ) from error


@contextmanager
def _keeping_history(folder: RunFolder, record: RunRecord) -> Iterator[None]:
    """Keep the run's events, and leave its report however it ends."""
    storage = folder.storage
    collectives.on_first_rank(lambda: [storage.pull(name) for name in (history.METRICS, history.EVENTS, names.CONFIG)])
    if collectives.rank() != 0:
        yield
        return
    try:
        with history.recording_events(storage.root / history.EVENTS):
            yield
    finally:
        try:
            storage.require_locked()
            page.write_report(storage.root, storage.location, record.as_json())
            for name in (history.METRICS, history.EVENTS, history.REPORT):
                storage.push(name)
        except Exception as error:  # It must not hide why the run stopped, nor fail one that has its model.
            log.warning("The report could not be written: %s", first_line(error))

"""Where a start takes up the run, given what earlier starts left. All ranks must call each function."""

import logging
import shlex
from collections.abc import Mapping
from pathlib import Path

from composer_ext import files
from composer_ext.config.job import Job
from composer_ext.errors import ConfigError
from composer_ext.models import hub
from composer_ext.models.formats import Format
from composer_ext.parallel import collectives
from composer_ext.runs import identity, migrations, names
from composer_ext.runs.folder import RunFolder
from composer_ext.runs.record import LOAD_KEYS, VERSION, RunRecord
from composer_ext.runs.saved import SavedRun
from composer_ext.storage import checksums

log = logging.getLogger(__name__)


def record_for(job: Job, saved: SavedRun) -> RunRecord:
    """Return the record to go on with, or a new one. Refuse a model whose files have changed."""
    if saved.record_was_restored:
        log.warning("%s/%s was missing or damaged, and is restored from its copy.", saved.location, names.RECORD)
    record = saved.to_resume
    if record is None:
        settings = collectives.on_first_rank(lambda: identity.of_settings(job))
        record = RunRecord(version=VERSION, identity=settings, models={})
    migrations.refuse_broken_result(record, saved.location)

    model_files = collectives.once_per_machine(lambda: identity.of_model_files(job))
    if any(other != model_files for other in collectives.gather(model_files)):
        raise ConfigError(f"{hub.MODEL_KEY}: the machines have different weights under this name or the teacher's.")
    identity.require_same(record.identity, model_files, saved.location)
    record.commits = {**record.commits, **job.commits}
    own_files = [] if saved.record is None else saved.record.files
    record.files = list(dict.fromkeys([*own_files, *names.written_by(job)]))
    return record


def settle_load_keys(job: Job, saved: SavedRun, record: RunRecord, finished: bool) -> None:
    """`load_path` applies only while the run has training to do, and no checkpoint of its own."""
    given = {key: job.config.lookup(key) for key in LOAD_KEYS}
    is_too_late = finished or bool(saved.checkpoints)
    if not is_too_late or "load_path" not in record.applied:
        record.applied = {**record.applied, **given}
    elif given["load_path"] not in (None, record.applied["load_path"]):
        log.warning("load_path: ignored, since the run in %s has begun. Choose another save_folder.", saved.location)


def is_finished(job: Job, saved: SavedRun, folder: RunFolder) -> bool:
    """Whether the run has reached this job's goal, and its results need not be made again."""
    record = saved.to_resume
    if record is None or record.running or record.finished != job.goal:
        return False
    damaged = [name for name in names.results(job) if folder.model(name) is None]
    can_be_made_again = bool(saved.checkpoints) or record.rounds is not None or not job.config.trains
    if damaged and not can_be_made_again and all(folder.has_its_weights(name) for name in damaged):
        log.warning("Its weights are whole, so that is taken for an edit of yours, and kept.")
        return True
    return not damaged


def missing_exports(job: Job, record: RunRecord, folder: RunFolder) -> list[Format]:
    """Return the formats in which the run's result is not there as it was written."""

    def is_there(format: Format) -> bool:
        export = record.exports.get(format.name)
        if export is None or export.made_from != identity:
            return False
        return collectives.on_first_rank(lambda: _is_whole(folder.storage.pull(names.export(format)), export.checksums))

    identity = folder.identity_of(names.RESULT) if job.formats else None
    return [format for format in job.formats if not is_there(format)]


def _is_whole(export: Path, written: Mapping[str, str]) -> bool:
    """A folder's other files may have been edited."""
    return checksums.problem(export, ".safetensors") is None if export.is_dir() else is_as_exported(export, written)


def is_as_exported(path: Path, written: Mapping[str, str]) -> bool:
    if path.is_dir():
        return checksums.is_untouched(path)
    return path.is_file() and files.checksum(path) == written.get(path.name)


def refuse_to_start_over(job: Job, saved: SavedRun, folder: RunFolder) -> None:
    """With no checkpoint, training begins at batch 0. That must not replace a result, nor go unsaid."""
    record = saved.record
    if saved.checkpoints and not job.config.trains:
        raise ConfigError(
            f"max_duration: the run in {folder.location} has trained already. Its cut is in {names.CUT}/."
        )
    if record is None or _can_go_on(job, saved, record, folder):
        return
    kept = [name for name in names.results(job) if folder.has(name)]
    if record.finished is not None and kept:
        result = f"{folder.location.rstrip('/')}/{kept[0]}"
        wanted = "its result is damaged" if record.finished == job.goal else f"{job.recipe.goal_key} is now {job.goal}"
        raise ConfigError(
            f"save_folder: the run in {folder.location} finished at {record.finished} and {wanted}, but its "
            "checkpoints are gone. Training would begin again at batch 0 and replace the result.\n"
            f"To train on from the result, use a new save_folder with {hub.MODEL_KEY}={shlex.quote(result)}, and a "
            f"recipe that does not prune. To begin again here, move {result} away."
        )
    if record.finished is not None or "max_duration" in record.applied:
        log.warning("The earlier start left no checkpoint in %s, so training begins at batch 0.", folder.location)


def _can_go_on(job: Job, saved: SavedRun, record: RunRecord, folder: RunFolder) -> bool:
    if record.rounds is not None:  # The next round starts from the last, and the result is a copy of the best.
        last = max((number for number, played in record.rounds.items() if played.trained), default=0)
        needed = [folder.of_round(number) for number in sorted({last, record.best_round or 0}) if number > 0]
        return all(played.has(names.RESULT) or played.checkpoints() for played in needed)
    if record.finished == "0ba":  # There is no training to lose.
        return True
    config = job.config
    brings_a_checkpoint = config.load_path not in (None, record.applied.get("load_path"))
    return bool(saved.checkpoints) or (brings_a_checkpoint and not config.load_weights_only)

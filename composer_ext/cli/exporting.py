"""`composer-ext export` in a format: of a run, a checkpoint or any model."""

from collections.abc import Sequence
from pathlib import Path

from composer_ext import files
from composer_ext.checkpoint import reader
from composer_ext.checkpoint.folder import Folder
from composer_ext.cli import eval_jobs
from composer_ext.config import checks
from composer_ext.config.job import Job
from composer_ext.config.load import load, overridden
from composer_ext.evaluation.comparison import ModelComparison
from composer_ext.export.checkpoints import export as export_checkpoint
from composer_ext.loading import sizing
from composer_ext.loading.data import Data
from composer_ext.loading.frozen import FrozenModels
from composer_ext.models import hub
from composer_ext.models.formats import Format
from composer_ext.parallel import collectives
from composer_ext.parallel.runtime import Runtime
from composer_ext.report import answers, tables
from composer_ext.runs import names, origins
from composer_ext.runs.folder import RunFolder, claimed
from composer_ext.runs.record import RunRecord
from composer_ext.runs.result import find, is_model, verified_result
from composer_ext.runs.saved import SavedRun
from composer_ext.training.exporting import Exporter, bytes_of, hand_over


def export(source: str, destination: Path, format: Format, overrides: Sequence[str]) -> str:
    """Return what to tell the user. The work waits beside the destination, so the same command goes on after a kill."""
    run = eval_jobs.run_at(source) or (None if is_model(source) else eval_jobs.run_at(str(Path(source).parent)))
    record = SavedRun.read(run).record if run else None
    storage = Folder(str(destination.with_name(f".{destination.name}.exporting")))
    work = RunFolder(storage, has_unchecked_models=False)
    with claimed(storage):
        try:
            [job] = eval_jobs.lent_by(run, [_model_of(source, run, record, work)], overrides)
            told = _export(_with_format(job, format), run, record, work, destination)
        except Exception:
            if not any(storage.root.glob(f"{format.name}-*")):  # Nothing in it took long.
                files.remove(storage.root)
            raise
        collectives.on_first_rank(lambda: files.remove(storage.root))
    return told


def _model_of(source: str, run: Folder | None, record: RunRecord | None, work: RunFolder) -> str:
    if is_model(source):
        return source
    is_finished = record is not None and record.finished is not None and not record.running
    if run and record and is_finished and eval_jobs.run_at(source) and run.has(names.RESULT):
        return str(verified_result(run, record))
    checkpoint = find(source).checkpoint or reader.locate(source)
    reader.verify(checkpoint)
    work.write_model("model", lambda path: export_checkpoint(checkpoint, path))
    return str(work.fetch_model("model"))


def _with_format(job: Job, format: Format) -> Job:
    """It is refused here if the model cannot have it. No model is ever whole in memory."""
    config = overridden(job.config, {"export.formats": [format.name], "memory.offload_weights": True})
    return checks.again(job, config)


def _export(job: Job, run: Folder | None, record: RunRecord | None, work: RunFolder, destination: Path) -> str:
    [format], name, commit = job.formats, job.config.source, job.commit_of(job.config.source)
    runtime, small_tables = Runtime.start(job.precision, job.config.dist_timeout), False
    origin = origins.of_model(name, commit)
    if run and record:
        config = load(str(run.pull(names.CONFIG)))
        origin = origins.of_run(config, record)
        small_tables = record.small_tables
    with runtime.good_kernels():
        [job] = sizing.with_one_length([job])
        data = Data(job)
        comparison = ModelComparison(job, data, runtime)
        before, _ = comparison.of(FrozenModels(job, runtime).load(name))
        before.bytes = hub.bytes_of_weights(name, commit)
        exporter = Exporter(job, runtime, data, work, work.root, comparison, origin, "the model before this export")
        identity = [commit or hub.checksum_of_folder(name), data.identity()]
        folder, measured = exporter.make(name, identity, format, small_tables)
        beside = exporter.files_beside(name, format, measured, destination)
    collectives.on_first_rank(lambda: hand_over(folder, format, destination, beside))
    measured.bytes = bytes_of(destination)
    models = {"model": before.model_dump(), format.name: measured.model_dump()}
    command = format.command(str(destination), bool(data.tokenizer.chat_template))
    worse = answers.regressions({"The export": models[format.name]}, models["model"], "the model")
    return "\n\n".join([*worse, tables.loss_table(models), *tables.comparisons(models), f"To run it: {command}"])

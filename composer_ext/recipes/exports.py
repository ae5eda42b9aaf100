"""The last step of every recipe: write its result in each of `export.formats`, unless that is done."""

import filecmp
import logging
from dataclasses import replace
from pathlib import Path

from composer_ext import files, machine
from composer_ext.config.job import Job
from composer_ext.errors import ComposerExtError
from composer_ext.evaluation.comparison import ModelComparison
from composer_ext.loading.data import Data
from composer_ext.loading.frozen import FrozenModels
from composer_ext.models.formats import FORMATS, Format
from composer_ext.parallel import collectives
from composer_ext.runs import names, origins, resuming
from composer_ext.runs.record import Export
from composer_ext.training.exporting import Exporter, bytes_of, hand_over
from composer_ext.training.run import Run

log = logging.getLogger(__name__)


def write(run: Run) -> None:
    job, record, pruning = run.job, run.record, run.job.pruning
    formats = resuming.missing_exports(job, record, run.folder)
    for name in {name for name, export in record.exports.items() if not export.made_from} - {
        each.name for each in formats
    }:
        log.warning(
            "%s is of an earlier result. Name it in export.formats to make it again.", names.export(FORMATS[name])
        )
    if not formats:
        return
    run.frozen.release()
    result, identity = run.folder.fetch_model(names.RESULT), run.folder.identity_of(names.RESULT)
    exporter = _exporter(run, job, run.data, is_compared=not job.trims)
    is_cut = pruning is not None and (job.trims or record.shape != pruning.source.shape)
    for format in formats:
        folder, export = exporter.make(result, identity, format, small_tables=bool(pruning and pruning.small_tables))
        _hand_over(run, exporter, folder, format, export)
        if is_cut and format.container != "plain" and format.name not in record.quantized_sources:
            _measure_source(run, exporter, format)
        record.exports = {**record.exports, format.name: export.model_copy(update={"made_from": identity})}
        run.save_record()
    run.folder.remove(names.EXPORTING)
    size, first = run.config.lookup("prune.target.size"), record.exports[job.formats[0].name]
    if size and (first.bytes or 0) > size:
        raise ComposerExtError(
            f"prune.target.size: {names.export(job.formats[0])} has {machine.mebibytes(first.bytes or 0)}, which is "
            "too much. The run chose its shape for another format. Use a new save_folder."
        )


def _exporter(run: Run, job: Job, data: Data, is_compared: bool) -> Exporter:
    comparison = ModelComparison(job, data, run.runtime, run.plan.generation_room)
    if is_compared and not job.config.model.foundry_arguments:
        comparison.held_out.add(FrozenModels(job, run.runtime).load(job.config.source))
    origin = collectives.on_first_rank(lambda: origins.of_run(job.config, run.record))
    work = run.folder.subfolder(names.EXPORTING)
    return Exporter(job, run.runtime, data, work, run.folder.scratch(job.config), comparison.only_with_first(), origin)


def _hand_over(run: Run, exporter: Exporter, folder: Path, format: Format, export: Export) -> None:
    storage = run.folder.storage
    destination, earlier = storage.root / names.export(format), run.record.exports.get(format.name)
    beside = exporter.files_beside(run.folder.root / names.RESULT, format, export, destination)

    written = earlier.checksums if earlier else {}
    own = [*beside, destination] if format.is_gguf else [destination]

    def put() -> tuple[int, dict[str, str]]:
        storage.require_locked()
        for path in own:
            storage.pull(path.relative_to(storage.root).as_posix())
        if destination.exists() and not resuming.is_as_exported(destination, written):
            is_the_new_one = format.is_gguf and filecmp.cmp(destination, next(folder.glob("*.gguf")), shallow=False)
            if not is_the_new_one:
                run.folder.keep_edits(destination)
        for path in (path for path in beside if resuming.is_as_exported(path, written)):
            path.unlink()
        hand_over(folder, format, destination, beside)
        for path in own:
            storage.push(path.relative_to(storage.root).as_posix())
        return bytes_of(destination), {path.name: files.checksum(path) for path in own if path.is_file()}

    export.bytes, export.checksums = collectives.on_first_rank(put)


def _measure_source(run: Run, exporter: Exporter, format: Format) -> None:
    """Pruning must beat quantising alone. The file itself is not kept."""
    log.info("For comparison, the source is quantised alone.")
    if run.job.trims:
        exporter = _exporter(run, replace(run.job, kept_tokens=None), run.data.in_whole_vocabulary(), is_compared=False)
    _, export = exporter.make(run.config.source, "source", format)
    run.record.quantized_sources = {**run.record.quantized_sources, format.name: export}

"""What a run's folder stands for on the command line: the result that it reported, or else its newest checkpoint."""

import re
from pathlib import Path
from typing import NamedTuple

from composer_ext.checkpoint import reader
from composer_ext.checkpoint.folder import Folder
from composer_ext.checkpoint.location import open_folder
from composer_ext.errors import CheckpointError
from composer_ext.runs import migrations, names
from composer_ext.runs.folder import problem_of_model
from composer_ext.runs.record import RunRecord


class Found(NamedTuple):
    checkpoint: Path | None
    result: Path | None = None  # Only where no checkpoint holds it: a cut, QLoRA, or a run without checkpoints.


def is_model(name: str) -> bool:
    """Whether it is a Hugging Face folder or a name on the hub, and not a run or a checkpoint."""
    path = Path(name).expanduser()
    if path.exists() or path.parent.exists():
        return (path / "config.json").is_file()
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None and not name.endswith(".pt")


def find(location: str) -> Found:
    """`location` may be a checkpoint too. A result is verified, and a checkpoint is not yet."""
    run = open_folder(location)
    copies = (RunRecord.parse(run.read(name) or b"", location) for name in (names.RECORD, names.RECORD_COPY))
    record = next(filter(None, copies), None)
    if record is None:
        return Found(reader.locate(location))
    migrations.upgrade(record, run)
    is_finished = record.finished is not None and not record.running
    folders = [run]
    if record.rounds is not None:  # A round has a folder before it has an entry.
        numbers = [record.best_round] if is_finished and record.best_round else range(len(record.rounds), 0, -1)
        folders = [run.subfolder(names.of_round(number)) for number in numbers]
    checkpoint = next((reader.locate(folder.location) for folder in folders if folder.checkpoints()), None)
    holds_result = not (record.result_is_cut or record.in_4_bits) and record.gates is None
    if not is_finished or (checkpoint and holds_result):
        return Found(checkpoint or reader.locate(location))
    return Found(checkpoint, verified_result(run, record))


def verified_result(run: Folder, record: RunRecord) -> Path:
    """Return the model of a finished run."""
    migrations.refuse_broken_result(record, run.location)
    result = run.pull(names.RESULT)
    if problem := problem_of_model(result, record.has_unchecked_models):
        raise CheckpointError(f"{problem}\nTo make the result again, train with {run.location}/{names.CONFIG}.")
    return result

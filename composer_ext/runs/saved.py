"""What earlier starts left in a `save_folder`, and whether a job may go on there. It imports no torch."""

from dataclasses import dataclass

from composer_ext.checkpoint.folder import Folder
from composer_ext.config.job import Job
from composer_ext.errors import ConfigError, InputError
from composer_ext.runs import identity, migrations, names
from composer_ext.runs.record import RunRecord


@dataclass(frozen=True)
class SavedRun:
    location: str
    record: RunRecord | None
    checkpoints: list[str]
    record_was_restored: bool = False

    @classmethod
    def read(cls, folder: Folder) -> "SavedRun":
        """Look at the folder without writing to it."""
        checkpoints = folder.checkpoints()
        path = f"{folder.location.rstrip('/')}/{names.RECORD}"
        contents = folder.read(names.RECORD)
        record = None if contents is None else RunRecord.parse(contents, path)
        restored = False
        # With nothing else left, the user has cleared the folder, and missed the hidden copy.
        if record is None and (contents is not None or checkpoints or folder.has(names.CONFIG)):
            record = RunRecord.parse(folder.read(names.RECORD_COPY) or b"", path)
            restored = record is not None
        if record is None and contents is not None:
            raise InputError(
                f"{path}: this is damaged, or no run's summary. Restore it, or choose another save_folder."
            )
        if record is not None:
            migrations.upgrade(record, folder)
        return cls(folder.location, record, checkpoints, restored)

    @property
    def to_resume(self) -> RunRecord | None:
        """The record, if the run has left any work to keep. If not, it starts anew, under any settings."""
        if self.record is not None and (self.checkpoints or self.record.holds_work):
            return self.record
        return None

    def refuse_conflicts(self, job: Job, folder: Folder) -> None:
        """Refuse a job that would overwrite what is not its own, or go on with a run under other settings."""
        if self.record is None and (self.checkpoints or folder.has(names.RESULT)):
            raise ConfigError(
                f"save_folder: {self.location} holds a model but no {names.RECORD}, so it is another run's.\n"
                "Choose another folder. To start from one of its checkpoints, name that in load_path."
            )
        has_rounds = self.record is not None and self.record.rounds is not None
        if (self.checkpoints or has_rounds) and not job.config.autoresume:
            work = self.checkpoints[0] if self.checkpoints else "rounds of self-play"
            kept = " Even with save_overwrite, work is never overwritten." if job.config.save_overwrite else ""
            raise ConfigError(
                f"autoresume: it is false, but {self.location} holds {work}.{kept}\n"
                "Set autoresume=true to go on from it, or choose another save_folder."
            )
        if self.to_resume is not None:
            identity.refuse_changes(self.to_resume.identity, identity.of_settings(job), job, self.location)
        own = [] if self.record is None else self.record.files
        foreign = [name for name in names.written_by(job) if name not in own and folder.has(name)]
        if foreign:
            raise ConfigError(
                f"save_folder: {self.location} holds {', '.join(foreign)}, which this run did not make and would "
                "replace.\nChoose another save_folder, such as a new folder inside that one."
            )

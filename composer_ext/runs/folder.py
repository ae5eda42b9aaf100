"""A run's `save_folder`, apart from its checkpoints: the record, the config, and Hugging Face folders.

Each model is written with checksums, and checked against them before use. One that is not as the run wrote it may hold
something of the user's, so it is renamed and never deleted.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from composer_ext import files
from composer_ext.checkpoint import reader
from composer_ext.checkpoint.folder import Folder, batch_of
from composer_ext.config.schema import Config
from composer_ext.errors import CheckpointError
from composer_ext.export import huggingface
from composer_ext.export.checkpoints import export
from composer_ext.models import hub
from composer_ext.parallel import collectives
from composer_ext.resumable.row_store import RowStore
from composer_ext.runs import config_file, names
from composer_ext.runs.record import RunRecord
from composer_ext.storage import checked, checksums

log = logging.getLogger(__name__)


@contextmanager
def claimed(storage: Folder) -> Iterator[None]:
    """Hold a folder's lock. All ranks must call this."""
    collectives.on_first_rank(storage.lock)
    try:
        storage.require_shared()
        yield
    finally:
        if collectives.rank() == 0:
            storage.unlock()


def problem_of_model(path: Path, may_be_unchecked: bool) -> str | None:
    if may_be_unchecked and not (path / checksums.NAME).exists():
        return huggingface.problem_of_form(path)
    return checksums.problem(path)


class RunFolder:
    """All ranks must call each method, and rank 0 does the writing."""

    def __init__(self, storage: Folder, has_unchecked_models: bool) -> None:
        self.storage, self.has_unchecked_models = storage, has_unchecked_models
        self.root, self.location = storage.root, storage.location

    def subfolder(self, name: str) -> "RunFolder":
        return RunFolder(self.storage.subfolder(name), self.has_unchecked_models)

    def of_round(self, number: int) -> "RunFolder":
        return self.subfolder(names.of_round(number))

    def scratch(self, config: Config) -> Path:
        """Return where offloaded tensors and a cut's activations go, if they go to a disk."""
        return Path(config.memory.offload_folder or self.root).expanduser()

    def row_store(self, name: str) -> RowStore:
        collectives.on_first_rank(lambda: self.storage.pull(name))
        return RowStore(self.root / name, lambda file: self.storage.push(f"{name}/{file.name}"))

    def has(self, name: str) -> bool:
        return collectives.on_first_rank(lambda: self.storage.has(name))

    def checkpoints(self) -> list[str]:
        return collectives.on_first_rank(self.storage.checkpoints)

    def newest_batch(self) -> int:
        """Return the batch that training will go on from."""
        checkpoint, _ = reader.newest_good(self.storage)
        return 0 if checkpoint is None else batch_of(checkpoint.name)

    def on_each_disk(self, work: Callable[[], object]) -> None:
        """A file system is shared, but each machine has its own mirror of an object store."""
        if self.storage.is_remote:
            collectives.once_per_machine(work, inputs=self.root)
        else:
            collectives.on_first_rank(work)

    def write_record(self, record: RunRecord) -> None:
        """A run cannot resume without it, so there is a second copy."""

        def write() -> None:
            for name in (names.RECORD_COPY, names.RECORD):
                self._write_text(name, record.text())

        collectives.on_first_rank(write)

    def write_config(self, text: str) -> None:
        def write() -> None:
            path = self.storage.pull(names.CONFIG)
            if path.exists() and not config_file.is_unedited(path.read_bytes()):
                self.keep_edits(path)
            self._write_text(names.CONFIG, text)

        collectives.on_first_rank(write)

    def _write_text(self, name: str, text: str) -> None:
        self.storage.require_locked()
        files.write_text(self.root / name, text)
        self.storage.push(name)

    def set_aside(self, name: str) -> None:
        """Rename a file or folder, if it is there, so that the run makes it anew."""

        def rename() -> None:
            self.storage.push(files.set_aside(self.storage.pull(name), is_taken=self.storage.has).name)
            if self.storage.is_remote:
                self.storage.remove(name)

        if self.has(name):
            collectives.on_first_rank(rename)

    def keep_edits(self, path: Path) -> None:
        within = path.parent.relative_to(self.root)
        aside = files.set_aside(path, lambda name: self.storage.has((within / name).as_posix())).name
        aside = (within / aside).as_posix()
        self.storage.push(aside)
        log.warning("%s/%s may hold changes of yours, so it is kept as %s.", self.location, path.name, aside)

    def model(self, name: str) -> Path | None:
        """Return the path of a model on this machine, or None if it is missing or damaged."""
        path = reader.pull(self.storage, name)

        def problem() -> str | None:
            return problem_of_model(path, self.has_unchecked_models) if path.exists() else ""

        # A file system is shared, but each machine has its own copy from an object store.
        by_rank = collectives.gather(collectives.once_per_machine(problem, inputs=path))
        problems = [found for found in by_rank if found is not None]
        if any(problems):
            log.warning("%s/%s is damaged. %s", self.location, name, max(problems))
        return None if problems else path

    def identity_of(self, name: str) -> str:
        """Return something that changes when a model's weights do."""

        def read() -> str:
            listed = checked.read(self.storage.pull(name) / checksums.NAME)
            return files.fingerprint(listed["files"] if listed else hub.checksum_of_folder(str(self.root / name)))

        return collectives.on_first_rank(read)

    def remove(self, name: str) -> None:
        collectives.on_first_rank(lambda: self.storage.remove(name))
        self.on_each_disk(lambda: files.remove(self.root / name))

    def has_its_weights(self, name: str) -> bool:
        """Whether a model that `model` has just found changed is still complete, with the weights that were written."""
        path = self.root / name
        return collectives.on_first_rank(
            lambda: checksums.problem(path, ".safetensors") is None and huggingface.problem_of_form(path) is None
        )

    def fetch_model(self, name: str) -> Path:
        """Return the path on this machine of a model that this start has just written."""
        path = self.model(name)
        if path is None:
            raise CheckpointError(
                f"{self.location}/{name}: it does not read back as it was written. Check the storage."
            )
        return path

    def write_model(self, name: str, write: Callable[[Path], object]) -> None:
        """Have rank 0 make a model at the path that `write` is given, and put that in the place of `name`."""

        def replace() -> None:
            path = self.root / name
            with files.atomic(path) as scratch:
                write(scratch)
                checksums.write(scratch)
                self.storage.require_locked()
                if self.storage.has(name) and not checksums.is_untouched(self.storage.pull(name)):
                    self.keep_edits(path)
            self.storage.push(name)

        collectives.on_first_rank(replace)

    def checkpoint_of(self, batch: int) -> Path:
        """Return the verified checkpoint of the batch that training reached. An older one would be another model.

        Only rank 0 is sure to have all of its files.
        """
        checkpoint, _ = reader.newest_good(self.storage)
        if checkpoint is None or batch_of(checkpoint.name) != batch:
            raise CheckpointError(
                f"save_folder: the checkpoint of batch {batch} in {self.location} is missing or damaged.\n"
                "Run the same command again, to train on from an earlier one."
            )
        collectives.on_first_rank(lambda: reader.fetch_rest(self.storage, checkpoint))
        return checkpoint

    def export(self, checkpoint: Path, name: str = names.RESULT, base: str | Path | None = None) -> None:
        self.write_model(name, lambda path: export(checkpoint, path, adapter=name == names.ADAPTER, base=base))

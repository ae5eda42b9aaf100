"""Write a snapshot to a folder on all ranks together, trying one format after another."""

import logging
import shutil
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from composer_ext import machine
from composer_ext.checkpoint import manifest
from composer_ext.checkpoint.folder import Folder, batch_of, checkpoint_name
from composer_ext.checkpoint.reader import FORMATS
from composer_ext.checkpoint.snapshot import CHANNEL, Snapshot
from composer_ext.errors import (
    ComposerExtError,
    ConfigError,
    DivergedError,
    SaveError,
    causes,
    disk_problem,
    first_line,
)
from composer_ext.parallel import collectives

log = logging.getLogger(__name__)
T = TypeVar("T")


class Writer:
    def __init__(self, folder: Folder, formats: list[str], keep: int) -> None:
        self.folder = folder
        self.formats = formats
        self.keep = keep
        self.needs_snapshot = True  # The save in progress is still reading the snapshot's tensors.
        self.longest_save: float | None = None  # Seconds.
        self._never_finite: set[str] = set()

    def trial(self, snapshot: Snapshot, expected_bytes: int) -> None:
        """Prove, with a small part of the snapshot, that saving works and that there is room for a real one."""
        collectives.on_first_rank(lambda: self._check_room(expected_bytes), CHANNEL)
        self.folder.require_shared(CHANNEL)
        # Some models hold an infinity on purpose, such as a transition that is forbidden.
        self._never_finite = set().union(*collectives.together(snapshot.non_finite_weights, CHANNEL))
        snapshot = snapshot.sample()
        snapshot.complete()
        self.needs_snapshot = True

        def attempt(format_: str) -> None:
            self._write(snapshot, format_, "trial")
            self.formats = self.formats[self.formats.index(format_) :]

        self._first_that_works(attempt)

    def save(self, snapshot: Snapshot, epoch: int, batch: int, spared: Collection[str]) -> str:
        """Commit a checkpoint, then delete old ones other than `spared`. Return its name."""
        started = time.monotonic()
        broken = set().union(*collectives.together(snapshot.non_finite_weights, CHANNEL)) - self._never_finite
        if broken:
            raise DivergedError.at(f"The weight {min(broken)}", batch)
        snapshot.complete()

        def attempt(format_: str) -> str:
            name = checkpoint_name(epoch, batch, format_)
            written = self._write(snapshot, format_, name)
            entries: dict[str, dict[str, object]] = {}
            for found in collectives.together(
                lambda: {file.name: manifest.describe(file) for file in written}, CHANNEL
            ):
                entries.update(found)
            self.needs_snapshot = False
            collectives.together(lambda: self.folder.stage(written), CHANNEL)
            collectives.on_first_rank(self.folder.require_locked, CHANNEL)
            collectives.on_first_rank(lambda: self.folder.commit(name, manifest.text(format_, entries)), CHANNEL)
            log.info("Saved %s/%s (%s).", self.folder.location, name, format_)
            return name

        name = self._first_that_works(attempt)
        collectives.on_first_rank(lambda: self._rotate(name, spared), CHANNEL)
        self.longest_save = max(self.longest_save or 0, time.monotonic() - started)
        return name

    def _write(self, snapshot: Snapshot, format_: str, name: str) -> list[Path]:
        collectives.together(lambda: self.folder.staging.mkdir(exist_ok=True), CHANNEL)
        return FORMATS[format_].write(snapshot, self.folder.staging / name)

    def _first_that_works(self, attempt: Callable[[str], T]) -> T:
        failures: list[str] = []
        for format_ in self.formats:
            if failures:
                log.warning("Saving failed as %s. Trying %s.", failures[-1], format_)
            try:
                return attempt(format_)
            except Exception as error:  # Every step of an attempt fails on all ranks or on none.
                failures.append(f"{format_}: {disk_problem(error) or _explain(error)}")
            finally:
                collectives.together(self._remove_staging, CHANNEL)
            if not self.needs_snapshot:
                break  # The format was not the cause, and training may have changed the tensors since.
        reasons = "".join(f"\n  {failure}" for failure in failures)
        raise SaveError(f"No checkpoint could be saved in {self.folder.location}. Earlier ones are whole.{reasons}")

    def _remove_staging(self) -> None:
        shutil.rmtree(self.folder.staging, ignore_errors=True)

    def _check_room(self, expected_bytes: int) -> None:
        free = shutil.disk_usage(self.folder.root).free
        room = f"{self.folder.root} has {machine.gibibytes(free)} free"
        size = f"a checkpoint takes about {machine.gibibytes(expected_bytes)}"
        if free < expected_bytes:
            raise ConfigError(f"save_folder: {room}, and {size}.\nFree some space, or choose another folder.")
        most_at_once = max(self.keep, 1) + 1  # An old checkpoint is deleted only once the new one is whole.
        to_come = most_at_once - len(self.folder.checkpoints())
        if free < expected_bytes * to_come and not self.folder.is_remote:
            log.warning("%s, and %s. A later save may not fit.", room, size)

    def _rotate(self, newest: str, spared: Collection[str]) -> None:
        if self.keep < 0:
            return
        older = [
            name
            for name in self.folder.checkpoints()
            if name != newest and name not in spared and batch_of(name) <= batch_of(newest)
        ]
        for name in older[self.keep - 1 :]:
            try:
                self.folder.remove(name)
            except Exception as error:  # The work is safe, so this is no reason to stop.
                log.warning("The old checkpoint %s could not be deleted: %s", name, first_line(error))
        self._remove_staging()


def _explain(error: BaseException) -> str:
    """torch.save buries the operating system's error under one of its own."""
    if isinstance(error, ComposerExtError):
        return str(error)
    return first_line(next((cause for cause in causes(error) if isinstance(cause, OSError)), error))

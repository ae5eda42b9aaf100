"""A run's folder on a file system: which checkpoints it holds, and how one is added or removed atomically."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from composer_ext import files
from composer_ext.checkpoint import manifest
from composer_ext.errors import ConfigError
from composer_ext.storage.lease import Lease
from composer_ext.storage.locks import FileLock

log = logging.getLogger(__name__)

LATEST = "latest-rank0.pt"
LATEST_POINTER = f"{LATEST}.symlink"  # Composer's stand-in where there are no links: a file that holds the name.
_CHECKPOINT = re.compile(r"ep(?P<epoch>\d+)-ba(?P<batch>\d+)(-rank0\.pt)?")


def checkpoint_name(epoch: int, batch: int, format_: str) -> str:
    return f"ep{epoch}-ba{batch}" + ("-rank0.pt" if format_ == "full" else "")


def batch_of(name: str) -> int:
    match = _CHECKPOINT.fullmatch(name)
    assert match is not None
    return int(match["batch"])


class Folder:
    """Files are read and written under `root`. For a remote folder that is a mirror, which `push` and `pull` update."""

    is_remote = False
    _lease: Lease  # While the folder is locked.

    def __init__(self, location: str) -> None:
        self.location = location
        self.root = Path(location).expanduser().absolute()
        self._lock_count = 0

    @property
    def staging(self) -> Path:
        """Where a checkpoint is written before it gets its name."""
        return self.root / ".saving"

    @property
    def is_down(self) -> bool:
        """Whether the storage is out of reach at present, and is being waited for."""
        return False

    def subfolder(self, name: str) -> "Folder":
        return Folder(f"{self.location.rstrip('/')}/{name}")

    def lock(self) -> None:
        """Claim the folder for this run, on rank 0. Each call needs its own `unlock`."""
        if self._lock_count == 0:
            self._acquire()
            files.remove(self.staging)
        self._lock_count += 1

    def unlock(self) -> None:
        self._lock_count -= 1
        if self._lock_count == 0:
            self._release()

    def _acquire(self) -> None:
        self._lock = FileLock(f"{self.root}/")
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            acquired = self._lock.try_acquire()
        except OSError as error:
            raise ConfigError(f"save_folder: {self.location} cannot be written: {error.strerror}.") from error
        if not acquired:
            raise self._in_use()
        self._lease = self._lock.lease

    def _release(self) -> None:
        self._lock.release()

    def require_locked(self) -> None:
        """Refuse to write if another run took the folder while this one was paused or cut off. Call it on rank 0."""
        if self._lock_count and self._lease.was_taken_over():
            raise self._in_use()

    def _in_use(self) -> ConfigError:
        return ConfigError(f"save_folder: another run is using {self.location}.\nStop it, or choose another folder.")

    def require_shared(self, channel: str = "main") -> None:
        """Refuse a folder that not all ranks see. All ranks must call this."""
        from composer_ext.parallel import collectives  # It imports torch, which reading a folder does not need.

        def require_probe() -> None:
            if ".probe" not in (path.name for path in self.root.glob(".*")):  # A listing refreshes NFS's cache.
                raise ConfigError(
                    f"save_folder: rank {collectives.rank()} does not see what rank 0 wrote in {self.location}.\n"
                    "Use a folder that all machines share, or an object store such as s3://."
                )

        if not self.is_remote and collectives.world_size() > 1:
            collectives.on_first_rank(lambda: files.write_text(self.root / ".probe", ""), channel)
            collectives.together(require_probe, channel)
            collectives.on_first_rank((self.root / ".probe").unlink, channel)

    def checkpoints(self) -> list[str]:
        """List the checkpoints, whole or damaged, newest first."""
        found = []
        for name in self._names():
            if match := _CHECKPOINT.fullmatch(name):
                found.append((int(match["batch"]), int(match["epoch"]), name))
        return [name for _, _, name in sorted(found, reverse=True)]

    def _names(self) -> Iterable[str]:
        return [path.name for path in self.root.glob("ep*")]

    def has(self, name: str) -> bool:
        return os.path.lexists(self.root / name)

    def read(self, name: str) -> bytes | None:
        """Return a small file's contents, if it exists."""
        return (self.root / name).read_bytes() if (self.root / name).is_file() else None

    def pull(self, name: str) -> Path:
        """Return the local path of a file or folder, which may not exist."""
        return self.root / name

    def push(self, name: str) -> None:
        """Make a file or folder under `root` part of this folder."""

    def push_soon(self, name: str) -> None:
        """Push a small file without waiting, and with no error if that fails."""

    def stage(self, written: list[Path]) -> None:
        """Make this rank's files of the coming checkpoint durable."""
        for file in written:
            files.sync(file)

    def commit(self, name: str, manifest_text: str) -> None:
        """Give the staged checkpoint its name, on rank 0. A crash at any point leaves it whole or absent."""
        self._set_aside(name)
        staged = self.staging / name
        if staged.is_dir():
            files.write_text(self.staging / manifest.name_for(name), manifest_text)
        staged.rename(self.root / name)
        files.sync(self.root)
        if (self.root / name).is_file():  # Until its manifest follows, it counts as one of Composer's own.
            files.write_text(self.root / manifest.name_for(name), manifest_text)
        self._point_to_latest(name)

    def _point_to_latest(self, name: str) -> None:
        try:
            with files.atomic(self.root / LATEST) as link:
                link.symlink_to(name)
        except (OSError, NotImplementedError):  # Google Drive, SMB and bucket mounts have no links.
            files.write_text(self.root / LATEST_POINTER, name)
            files.remove(self.root / LATEST)
        else:
            files.remove(self.root / LATEST_POINTER)

    def _set_aside(self, name: str) -> None:
        """Rename a damaged checkpoint that has the name of the one being saved, so that it is not overwritten."""
        old_manifest = self.root / f"{name}.{manifest.NAME}"
        if (self.root / name).exists():
            aside = files.set_aside(self.root / name)
            log.warning("An earlier %s was in the way, and is now %s.", name, aside.name)
            if old_manifest.exists():
                old_manifest.rename(f"{aside}.{manifest.NAME}")
        files.remove(old_manifest)

    def remove(self, name: str) -> None:
        files.remove(self.root / f"{name}.{manifest.NAME}")
        self.staging.mkdir(exist_ok=True)
        # Renamed first, so that a crash cannot leave half a checkpoint under its name.
        renamed = (self.root / name).rename(self.staging / name)
        files.remove(renamed)

"""A run's folder in an object store. Objects cannot be renamed, so the manifest, uploaded last, is the commit."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from composer_ext import files, machine
from composer_ext.checkpoint import manifest
from composer_ext.checkpoint.folder import LATEST_POINTER, Folder
from composer_ext.errors import CheckpointError
from composer_ext.storage import checksums, locks
from composer_ext.storage.lease import Lease
from composer_ext.storage.object_store import ObjectStore, key_of

log = logging.getLogger(__name__)

_COMMIT_MARKERS = (manifest.NAME, ".metadata")


class RemoteFolder(Folder):
    is_remote = True

    def __init__(self, location: str, as_owner: bool, store: ObjectStore | None = None) -> None:
        super().__init__(location.rstrip("/"))
        self._as_owner = as_owner
        # Each node has its own mirror, since nodes may share a home directory.
        mirror = f"{'run' if as_owner else 'reader'}-{machine.first_rank_here()}"
        self.root = files.cache_folder("remote") / files.fingerprint(self.location) / mirror
        self.root.mkdir(parents=True, exist_ok=True)
        key = key_of(self.location)
        self.prefix = f"{key}/" if key else ""
        self.store = store or ObjectStore(self.location)
        self._uploader = ThreadPoolExecutor(1, "upload")

    @property
    def is_down(self) -> bool:
        return self.store.is_down

    def subfolder(self, name: str) -> Folder:
        return RemoteFolder(f"{self.location}/{name}", self._as_owner, self.store)

    def _list(self, start: str) -> list[str]:
        return [key.removeprefix(self.prefix) for key in self.store.list(self.prefix + start)]

    def _objects_of(self, name: str) -> list[str]:
        """List the objects that make up a file or folder, with a checkpoint's manifest."""
        wanted = (name, f"{name}.{manifest.NAME}")
        return [key for key in self._list(name) if key in wanted or key.startswith(f"{name}/")]

    def _upload(self, file: Path, name: str) -> None:
        self.store.upload(file, self.prefix + name)

    def _put(self, name: str, text: str) -> None:
        self.store.write(self.prefix + name, text.encode())

    def _acquire(self) -> None:
        def read_lease() -> str | None:
            contents = self.read(locks.LEASE)
            return None if contents is None else contents.decode(errors="replace")

        self._lease = Lease(self.location, read_lease, lambda text: self._put(locks.LEASE, text))
        if self._lease.is_held_elsewhere() or not self._lease.take():
            raise self._in_use()

    def _release(self) -> None:
        self._wait_for_uploads()
        self._lease.release()

    def _wait_for_uploads(self) -> None:
        self._uploader.submit(lambda: None).result()

    def _names(self) -> Iterable[str]:
        names = set()
        for key in self._list("ep"):
            name, slash, path_inside = key.partition("/")
            is_single_file = not slash
            if is_single_file or path_inside in _COMMIT_MARKERS:
                names.add(name)
        return names

    def has(self, name: str) -> bool:
        return bool(self._objects_of(name))

    def read(self, name: str) -> bytes | None:
        return self.store.read(self.prefix + name)

    def pull(self, name: str) -> Path:
        with locks.waiting_for(self.root):  # Two commands may be reading the same run.
            for stale in (name, f"{name}.{manifest.NAME}"):
                files.remove(self.root / stale)
            for key in self._objects_of(name):
                if not key.endswith("/") and ".." not in Path(key).parts:
                    self.store.download(self.prefix + key, self.root / key)
        return self.root / name

    def pull_once(self, name: str, check: Callable[[Path], None]) -> Path:
        """Fetch a file unless another rank of this machine has. One that fails `check` is not kept."""
        path = self.root / name
        with locks.waiting_for(self.root):
            if not path.exists():
                if self.has(name):
                    self.store.download(self.prefix + name, path)
                try:
                    check(path)
                except CheckpointError:
                    path.unlink(missing_ok=True)
                    raise
        return path

    def push(self, name: str) -> None:
        self._wait_for_uploads()  # Or an older version of the file could arrive after this one.
        path = self.root / name
        # A folder's checksums go last, so that half an upload does not pass for a whole one.
        contents = sorted(path.rglob("*"), key=lambda file: file.name == checksums.NAME) if path.is_dir() else [path]
        for file in contents:
            if file.is_file():
                self._upload(file, file.relative_to(self.root).as_posix())

    def push_soon(self, name: str) -> None:
        if (self.root / name).exists():  # It is read now, since it goes on growing.
            self._uploader.submit(self.store.write, self.prefix + name, (self.root / name).read_bytes())

    def stage(self, written: list[Path]) -> None:
        for file in written:
            if file.name not in _COMMIT_MARKERS:
                self._upload(file, file.relative_to(self.staging).as_posix())
                file.unlink()

    def commit(self, name: str, manifest_text: str) -> None:
        index = self.staging / name / ".metadata"
        if index.exists():
            self._upload(index, f"{name}/{index.name}")
        self._put(manifest.name_for(name), manifest_text)
        self._put(LATEST_POINTER, self.prefix + name)

    def remove(self, name: str) -> None:
        if not self.store.can_delete:
            log.warning("%s is kept: Composer cannot delete from this kind of store.", name)
            return
        keys = self._objects_of(name)
        markers = [key for key in keys if key.endswith(_COMMIT_MARKERS)]
        others = [key for key in keys if key not in markers]
        # The markers go first, so that what a crash leaves behind does not look like a checkpoint.
        for key in markers + others:
            self.store.delete(self.prefix + key)

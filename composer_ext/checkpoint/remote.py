"""A run's folder in an object store. Objects cannot be renamed, so the manifest, uploaded last, is the commit."""

import json
import logging
import os
import socket
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from composer.utils import S3ObjectStore, maybe_create_object_store_from_uri, parse_uri, retry

from composer_ext import files
from composer_ext.checkpoint import manifest
from composer_ext.checkpoint.folder import LATEST, Folder
from composer_ext.errors import ComposerExtError, ConfigError, first_line

log = logging.getLogger(__name__)

_LEASE = ".lease"
_LEASE_SECONDS = 60
_COMMIT_MARKERS = (manifest.NAME, ".metadata")


class RemoteFolder(Folder):
    is_remote = True

    def __init__(self, location: str) -> None:
        super().__init__(location.rstrip("/"))
        self.root = files.cache_folder("remote") / files.fingerprint(self.location)
        self.root.mkdir(exist_ok=True)
        _backend, _bucket, path = parse_uri(self.location)
        self.prefix = f"{path}/" if path else ""
        with self._explained():
            store = maybe_create_object_store_from_uri(self.location)
        assert store is not None
        self.store = store
        self._stop_renewing = threading.Event()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ComposerExtError:
            raise
        except Exception as error:  # Each store has errors of its own.
            raise ConfigError(f"{self.location}: this remote folder cannot be used: {first_line(error)}") from error

    def _list(self, start: str) -> list[str]:
        with self._explained():
            return [key.removeprefix(self.prefix) for key in self.store.list_objects(self.prefix + start)]

    def _objects_of(self, name: str) -> list[str]:
        """List the objects that make up a file or folder, with a checkpoint's manifest."""
        wanted = (name, f"{name}.{manifest.NAME}")
        return [key for key in self._list(name) if key in wanted or key.startswith(f"{name}/")]

    def _upload(self, file: Path, name: str) -> None:
        @retry(num_attempts=3)
        def upload() -> None:
            self.store.upload_object(self.prefix + name, file)

        upload()

    def _put(self, name: str, text: str) -> None:
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(text)
            file.flush()
            self._upload(Path(file.name), name)

    def _acquire(self) -> None:
        """Take a lease, and keep renewing it.

        A killed run's lease expires by itself. On the same host there is no wait, as its process is seen to be gone.
        """
        path = self.pull(_LEASE)
        if path.exists():
            lease = json.loads(path.read_text())
            died_here = lease["host"] == socket.gethostname() and not psutil.pid_exists(lease["pid"])
            if lease["until"] > time.time() and not died_here:
                raise ConfigError(f"{self._in_use()} If it was killed, try again in {_LEASE_SECONDS} seconds.")
        with self._explained():
            self._lease(_LEASE_SECONDS)
        self._stop_renewing.clear()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def _lease(self, seconds: float) -> None:
        lease = {"version": 1, "host": socket.gethostname(), "pid": os.getpid(), "until": time.time() + seconds}
        self._put(_LEASE, json.dumps(lease))

    def _renew(self) -> None:
        while True:
            stopping = self._stop_renewing.wait(_LEASE_SECONDS / 3)
            try:
                self._lease(0 if stopping else _LEASE_SECONDS)
            except Exception as error:
                log.warning("The lease on %s could not be updated: %s", self.location, first_line(error))
            if stopping:
                return

    def _release(self) -> None:
        self._stop_renewing.set()
        self._renewer.join()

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

    def pull(self, name: str) -> Path:
        for stale in (name, f"{name}.{manifest.NAME}"):
            files.remove(self.root / stale)
        for key in self._objects_of(name):
            if not key.endswith("/") and ".." not in Path(key).parts:
                (self.root / key).parent.mkdir(parents=True, exist_ok=True)
                with self._explained():
                    self.store.download_object(self.prefix + key, self.root / key, overwrite=True)
        return self.root / name

    def push(self, name: str) -> None:
        path = self.root / name
        contents = sorted(path.rglob("*")) if path.is_dir() else [path]
        for file in contents:
            if file.is_file():
                self._upload(file, file.relative_to(self.root).as_posix())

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
        self._put(f"{LATEST}.symlink", self.prefix + name)

    def remove(self, name: str) -> None:
        if not isinstance(self.store, S3ObjectStore):
            log.warning("%s is kept: Composer cannot delete from this kind of store.", name)
            return
        keys = self._objects_of(name)
        markers = [key for key in keys if key.endswith(_COMMIT_MARKERS)]
        others = [key for key in keys if key not in markers]
        # The markers go first, so that what a crash leaves behind does not look like a checkpoint.
        for key in markers + others:
            self.store.client.delete_object(Bucket=self.store.bucket, Key=self.store.get_key(self.prefix + key))

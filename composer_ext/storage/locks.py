"""A lock on a file system that never outlives its process.

The kernel frees an `flock` at once, but Lustre and bucket mounts have none, and some mounts keep it to one machine. So
a lease goes with it. filelock's own fallback is a marker file, which it never takes for stale on another host.
"""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from composer_ext.errors import ComposerExtError
from composer_ext.storage import lease

LOCK, LEASE = ".lock", ".lease"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


class FileLock:
    """Its two files are `prefix` followed by `LOCK` and by `LEASE`."""

    def __init__(self, prefix: str) -> None:
        self._lock_file, self._lease_file = Path(prefix + LOCK), Path(prefix + LEASE)
        self.lease = lease.Lease(prefix, self._read_lease, self._write_lease)

    def try_acquire(self) -> bool:
        self._descriptor = os.open(self._lock_file, os.O_RDWR | os.O_CREAT, 0o666)
        acquired = False
        try:
            acquired = self._acquire()
        finally:
            if not acquired:
                os.close(self._descriptor)
        return acquired

    def release(self) -> None:
        self.lease.release()
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # A forked data loader would keep it after the close.
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
        finally:
            os.close(self._descriptor)

    def _acquire(self) -> bool:
        has_flock = True
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            if error.errno not in _NO_FLOCK:
                raise
            has_flock = False
        holder = self.lease.holder()
        flock_settles_it = has_flock and holder is not None and holder.is_on_this_host
        if not flock_settles_it and self.lease.is_held_elsewhere():
            return False
        return self.lease.take(may_race=not has_flock)

    def _read_lease(self) -> str | None:
        return self._lease_file.read_text(errors="replace") if self._lease_file.exists() else None

    def _write_lease(self, text: str) -> None:
        # Overwritten in place, and padded to one length, so that it is never empty and needs no more of a full disk.
        with os.fdopen(os.open(self._lease_file, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
            file.write(text.ljust(512))
            file.truncate()


@contextmanager
def waiting_for(path: Path) -> Iterator[None]:
    """Hold the lock on `path`. Wait for another process for as long as that shows signs of life."""
    lock = FileLock(str(path))
    holder, last_sign = None, time.monotonic()
    while not lock.try_acquire():
        now = lock.lease.holder()
        if now != holder:
            holder, last_sign = now, time.monotonic()
        elif time.monotonic() - last_sign > 2 * lease.SECONDS:
            who = "another process" if holder is None else f"process {holder.pid} on {holder.host}"
            raise ComposerExtError(f"{path}: {who} has this locked, and has stopped responding. End that process.")
        time.sleep(lease.POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()

"""A claim that lapses unless its process keeps renewing it. It works wherever a small file can be read and written."""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from composer_ext.errors import first_line

log = logging.getLogger(__name__)

SECONDS = 60.0
POLL_SECONDS = 0.2
_VERSION = 1


class Holder(NamedTuple):
    host: str
    pid: int
    until: float
    started: float | None  # When its process began, since containers reuse both host names and pids.
    token: str | None

    @classmethod
    def parse(cls, text: str | None) -> "Holder | None":
        try:
            lease = json.loads(text or "")
            return cls(
                lease["host"], int(lease["pid"]), float(lease["until"]), lease.get("started"), lease.get("token")
            )
        except (ValueError, KeyError, TypeError):
            return None

    @property
    def is_on_this_host(self) -> bool:
        return self.host == socket.gethostname()

    def is_running_here(self) -> bool:
        with suppress(psutil.Error, ValueError):
            process = psutil.Process(self.pid)
            is_the_same = self.started is None or abs(process.create_time() - self.started) < 2
            return is_the_same and process.status() != psutil.STATUS_ZOMBIE
        return False


class Lease:
    """`read` returns the file's text, or None if there is no file."""

    def __init__(self, location: str, read: Callable[[], str | None], write: Callable[[str], None]) -> None:
        self.location, self._read, self._write = location, read, write
        self._token = uuid.uuid4().hex
        self._stopping = threading.Event()

    def holder(self) -> Holder | None:
        return Holder.parse(self._read())

    def is_held_elsewhere(self) -> bool:
        """A holder on another machine is watched until it renews the lease or lets it lapse."""
        first = self.holder()
        if first is None or first.until <= time.time():
            return False
        if first.is_on_this_host:
            return first.is_running_here()
        seconds = min(first.until - time.time(), SECONDS)  # That machine's clock may be ahead.
        log.info(
            "%s was last used by %s. Waiting up to %.0f s to see if it still is.", self.location, first.host, seconds
        )
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            now = self.holder()
            if now is not None and now != first:
                return now.until > time.time()
        return False

    def take(self, may_race: bool = True) -> bool:
        """Write the lease and keep renewing it. Of two that take it at once, the later writer has it."""
        self._renew(SECONDS)
        if may_race:
            time.sleep(POLL_SECONDS)
            if self.was_taken_over():
                return False
        self._stopping.clear()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewer.start()
        return True

    def was_taken_over(self) -> bool:
        """That can happen after this process was paused, or cut off, for longer than the lease lasts."""
        holder = self.holder()
        return holder is not None and holder.token != self._token

    def release(self) -> None:
        self._stopping.set()
        self._renewer.join()

    def _keep_renewing(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stopping.wait(SECONDS / 3)
            try:
                was_cleared_away = stopping and self._read() is None  # With its folder, once the work was done.
                if was_cleared_away or self.was_taken_over():
                    return
                self._renew(0 if stopping else SECONDS)
            except Exception as error:  # It will lapse, which is no reason to stop the work.
                log.warning("The lease on %s could not be updated: %s", self.location, first_line(error))

    def _renew(self, seconds: float) -> None:
        started = psutil.Process().create_time()
        holder = Holder(socket.gethostname(), os.getpid(), time.time() + seconds, started, self._token)
        self._write(json.dumps({"version": _VERSION, **holder._asdict()}))

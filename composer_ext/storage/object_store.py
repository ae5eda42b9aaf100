"""Composer's object stores, with patience for outages and a listing that can be trusted."""

import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import tenacity
from composer.utils import ObjectStoreTransientError, S3ObjectStore, maybe_create_object_store_from_uri, parse_uri

from composer_ext.errors import ComposerExtError, ConfigError, StoreError, causes, disk_problem, first_line

log = logging.getLogger(__name__)
T = TypeVar("T")

OUTAGE_SECONDS = 900.0
FIRST_CONTACT_SECONDS = 30.0  # A store that has never answered may well have the wrong address.
_LONGEST_PAUSE_SECONDS = 10.0


def key_of(uri: str) -> str:
    _backend, _bucket, key = parse_uri(uri.rstrip("/"))
    return str(key)


class ObjectStore:
    """The bucket that `uri` is in. Keys are whole, from the top of the bucket. Several threads may use it."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._has_answered = False
        self._down_since: float | None = None
        self._store = self._patiently(lambda: maybe_create_object_store_from_uri(uri), is_request=False)

    @property
    def is_down(self) -> bool:
        return self._down_since is not None

    @property
    def can_delete(self) -> bool:
        return isinstance(self._store, S3ObjectStore)

    def list(self, prefix: str) -> dict[str, str | None]:
        """Return the keys that start with `prefix`. In S3, each has a tag that changes with its contents."""

        def list_s3() -> dict[str, str | None]:
            # Composer's own listing comes back empty if any page of it is, and S3 may send an empty page.
            pages = self._store.client.get_paginator("list_objects_v2").paginate(
                Bucket=self._store.bucket, Prefix=prefix
            )
            return {entry["Key"]: entry.get("ETag") for page in pages for entry in page.get("Contents", ())}

        if isinstance(self._store, S3ObjectStore):
            return self._patiently(list_s3)
        return self._patiently(lambda: dict.fromkeys(self._store.list_objects(prefix)))

    def upload(self, file: Path, key: str) -> None:
        self._patiently(lambda: self._store.upload_object(key, file))

    def download(self, key: str, file: Path) -> None:
        self._patiently(lambda: self._store.download_object(key, file, overwrite=True))

    def write(self, key: str, contents: bytes) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.write(contents)
            file.flush()
            self.upload(Path(file.name), key)

    def read(self, key: str) -> bytes | None:
        if key not in self.list(key):
            return None
        with tempfile.TemporaryDirectory() as scratch:
            self.download(key, Path(scratch) / "object")
            return (Path(scratch) / "object").read_bytes()

    def delete(self, key: str) -> None:
        self._patiently(lambda: self._store.client.delete_object(Bucket=self._store.bucket, Key=key))

    def _patiently(self, call: Callable[[], T], is_request: bool = True) -> T:
        """Repeat `call` through an outage. Its time counts from its start, so later calls do not wait it out again."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_outage),
            wait=tenacity.wait_exponential(0.25, max=_LONGEST_PAUSE_SECONDS),
            after=self._note_outage,
        )
        try:
            result = retrying(call)
        except Exception as error:  # Each store has errors of its own.
            if isinstance(error, ComposerExtError) or disk_problem(error):
                raise
            raise ConfigError(f"{self.uri}: this remote folder cannot be used: {first_line(error)}") from error
        if self._down_since is not None:
            log.info("%s answers again.", self.uri)
        self._down_since, self._has_answered = None, is_request
        return result

    def _note_outage(self, attempt: Any) -> None:
        error, down_since = attempt.outcome.exception(), self._down_since
        patience = OUTAGE_SECONDS if self._has_answered else FIRST_CONTACT_SECONDS
        if down_since is None:
            self._down_since = time.monotonic()
            log.warning("%s does not answer, and is tried for %.0f s more: %s", self.uri, patience, first_line(error))
        elif time.monotonic() - down_since > patience:
            raise StoreError(
                f"{self.uri}: it has not answered for {patience:.0f} s: {first_line(error)}\n"
                "What it held is whole. Run the same command again once it is back."
            ) from error


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, Exception) and any(map(_is_transient, causes(error)))


def _is_transient(error: BaseException) -> bool:
    from botocore import exceptions as boto

    if isinstance(error, boto.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return status >= 500 or status in (408, 429) or error.response.get("Error", {}).get("Code") == "RequestTimeout"
    if isinstance(error, boto.SSLError):  # A certificate does not mend itself.
        return False
    network = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, ConnectionError, TimeoutError)
    return isinstance(error, (*network, ObjectStoreTransientError)) or type(error).__name__ == "RetriesExceededError"

"""Atomic writes, checksums, and the cache's folders."""

import errno
import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash


def cache_root() -> Path:
    if chosen := os.environ.get("COMPOSER_EXT_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "composer-ext"


def cache_folder(name: str) -> Path:
    """Return our folder `name` in the user's cache, creating it."""
    folder = cache_root() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):  # SMB and bucket mounts sync no folders.
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file, link or folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path. The file or folder made there takes the name `path` only when whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    previous = path.with_name(f".{path.name}.previous")
    remove(scratch)
    try:
        yield scratch
        if not scratch.is_symlink():
            for written in (*scratch.rglob("*"), scratch):
                sync(written)
        if path.is_dir() and not path.is_symlink():  # A rename cannot replace a folder.
            remove(previous)
            path.rename(previous)
        scratch.replace(path)
        sync(path.parent)
        remove(previous)
    except OSError as error:
        if error.errno is not None and error.filename is None:  # A failed write does not say which file it was.
            error.filename = str(path)
        raise
    finally:
        remove(scratch)


def set_aside(path: Path, is_taken: Callable[[str], bool] = lambda name: False) -> Path:
    """Rename a file or folder that is in the way, and return its new path. `is_taken` rules out more names."""
    candidates = (path.with_name(f"{path.name}.replaced-{number}") for number in itertools.count(1))
    return path.rename(next(free for free in candidates if not os.path.lexists(free) and not is_taken(free.name)))


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has links.
        shutil.copyfile(source, target)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def checksum(path: Path) -> str:
    """Return the XXH3-128 digest of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[type-var]


def fingerprint(value: Any) -> str:
    """Return a short digest of anything that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def printable(name: str | Path) -> str:
    """Return a file's name as valid text, with any bytes that are not UTF-8 spelt out."""
    try:
        return str(name).encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:  # Half of a surrogate pair, which no file's name gives.
        return str(name).encode(errors="backslashreplace").decode()


def for_terminal(text: str) -> str:
    """Spell out control characters too, which would be commands to the terminal. Line ends and tabs stay."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], printable(text))

"""Atomic writes, checksums, and finding a text file's encoding."""

import codecs
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash


def cache_folder(name: str) -> Path:
    """Return our folder `name` in the user's cache, creating it."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "composer-ext" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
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
    finally:
        remove(scratch)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def checksum(path: Path) -> str:
    """Return the XXH3-128 digest of a file."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def fingerprint(value: Any) -> str:
    """Return a short digest of anything that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def encoding_of(start: bytes) -> str:
    """Name the encoding of a file from its first four bytes: UTF-8 unless a byte-order mark says otherwise."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig"

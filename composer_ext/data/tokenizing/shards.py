"""A run of files that one machine tokenizes. Its tokens are stored in pieces as they come, so that a kill loses one."""

import itertools
import json
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from composer_ext import files
from composer_ext.data.reading.sources import Source
from composer_ext.storage import locks

SHARD_BYTES = 1 << 26  # Of files. A larger file is a shard of its own.
PIECE_TOKENS = 1 << 20
_VERSION = 1


class Position(NamedTuple):
    """How far a shard is read: some of its files, and some records of the next."""

    files: int = 0
    records: int = 0


@dataclass
class Piece:
    tokens: np.ndarray
    lengths: np.ndarray  # Of its documents.
    counts: Counter[str]
    files: set[int]  # The numbers of those that gave it a document.
    end: Position

    @classmethod
    def joined(cls, pieces: Sequence["Piece"]) -> "Piece":
        counts: Counter[str] = Counter()
        for piece in pieces:
            counts.update(piece.counts)
        return cls(
            tokens=np.concatenate([piece.tokens for piece in pieces]),
            lengths=np.concatenate([piece.lengths for piece in pieces]),
            counts=counts,
            files={number for piece in pieces for number in piece.files},
            end=pieces[-1].end,
        )

    def save(self, path: Path) -> None:
        notes = {"version": _VERSION, "counts": self.counts, "files": sorted(self.files), "end": self.end}
        with files.atomic(path) as scratch, scratch.open("wb") as file:
            np.savez(
                file, tokens=self.tokens, lengths=self.lengths, notes=np.frombuffer(json.dumps(notes).encode(), "B")
            )

    @classmethod
    def load(cls, path: Path) -> "Piece | None":
        """Return None if it is missing or damaged, which the archive's checksums show."""
        try:
            with np.load(path) as stored:
                notes = json.loads(stored["notes"].tobytes())
                counts, end = Counter(notes["counts"]), Position(*notes["end"])
                return cls(stored["tokens"], stored["lengths"], counts, set(notes["files"]), end)
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
            return None


class Shard:
    def __init__(self, folder: Path, sources: list[Source]) -> None:
        self.folder, self.sources = folder, sources
        self.lock = locks.FileLock(str(folder))
        self.position = Position()  # Of what is stored.
        self._stored = 0
        self._unsaved: list[Piece] = []

    @property
    def is_finished(self) -> bool:
        return self.position.files == len(self.sources)

    def pieces(self) -> Iterator[Piece]:
        """Yield those that are stored, up to the first that is damaged."""
        for number in itertools.count():
            piece = Piece.load(self._path(number))
            if piece is None:
                return
            yield piece

    def resume(self) -> None:
        """Take up where the last holder of the lock stopped."""
        self.position, self._stored = Position(), 0
        for piece in self.pieces():
            self.position, self._stored = piece.end, self._stored + 1
        for path in self.folder.glob("[0-9]*.npz"):
            if int(path.stem) >= self._stored:
                path.unlink(missing_ok=True)

    def add(self, piece: Piece) -> None:
        self._unsaved.append(piece)
        is_last = piece.end.files == len(self.sources)
        if is_last or sum(len(unsaved.tokens) for unsaved in self._unsaved) >= PIECE_TOKENS:
            Piece.joined(self._unsaved).save(self._path(self._stored))
            self.position, self._stored, self._unsaved = piece.end, self._stored + 1, []

    def _path(self, number: int) -> Path:
        return self.folder / f"{number:06}.npz"


def divide(sources: Sequence[Source], folder: Path) -> list[Shard]:
    """Small files are grouped, since each shard costs a lock and a write."""
    groups: list[list[Source]] = []
    size = 0
    for source in sources:
        if not groups or size + source.size > SHARD_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(source)
        size += source.size
    return [Shard(folder / f"{number:06}", group) for number, group in enumerate(groups)]

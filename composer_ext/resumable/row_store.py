"""Numbered pieces of work, shared among the ranks and stored as they finish, so that a restart repeats none."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from composer_ext import files
from composer_ext.errors import InputError
from composer_ext.parallel import collectives
from composer_ext.parallel.lockstep import Lockstep
from composer_ext.progress import reporting
from composer_ext.storage import checked

log = logging.getLogger(__name__)

VERSION = 2  # Version 1 has no checksums.

Row = dict[str, Any]
Work = Callable[[list[int]], list[Row]]


class Rows:
    """Held in memory alone, by every rank."""

    def __init__(self) -> None:
        self.rows: dict[int, Row] = {}

    def missing(self, count: int) -> list[int]:
        return [number for number in range(count) if number not in self.rows]

    def fill(self, batches: Sequence[list[int]], work: Work, doing: str, lockstep: Lockstep | None = None) -> None:
        """Call `work` on each batch of numbers, on one rank each, and store the row that it returns for each number.

        If the work makes collectives, all ranks enter `lockstep()` for each turn, even those with no batch in it.
        """
        ranks = collectives.world_size()
        for first in reporting(doing.lower(), range(0, len(batches), ranks)):
            self._run_and_store(batches[first : first + ranks], work, lockstep)

    def _run_and_store(self, batches: Sequence[list[int]], work: Work, lockstep: Lockstep | None) -> None:
        """Run one batch on each rank, as far as the batches go, and keep all their rows."""
        rank = collectives.rank()

        def take_turn() -> list[Row]:
            return work(batches[rank]) if rank < len(batches) else []

        if lockstep is None:
            rows_by_rank = collectives.together(take_turn)
        else:  # A rank that fails must not wait to tell the others, since they wait for it in the work.
            with lockstep():
                own_rows = take_turn()
            rows_by_rank = collectives.gather(own_rows)
        rows: dict[int, Row] = {}
        for numbers, rank_rows in zip(batches, rows_by_rank, strict=False):
            rows.update(zip(numbers, rank_rows, strict=True))
        self._keep(rows)

    def _keep(self, rows: dict[int, Row]) -> None:
        self.rows.update(rows)


class RowStore(Rows):
    """A folder of JSON Lines files, each written whole. `publish(file)` is called for each, on rank 0."""

    def __init__(self, folder: Path, publish: Callable[[Path], None] = lambda file: None) -> None:
        self.folder = folder
        self.publish = publish
        self.rows = collectives.on_first_rank(self._read)

    def fill(self, batches: Sequence[list[int]], work: Work, doing: str, lockstep: Lockstep | None = None) -> None:
        if batches:
            log.info("%s: %d done, %d to do.", doing, len(self.rows), sum(map(len, batches)))
        super().fill(batches, work, doing, lockstep)

    def _keep(self, rows: dict[int, Row]) -> None:
        def write() -> None:
            file = self.folder / f"{min(rows):08}.jsonl"  # A file of that name is damaged, or it would have that row.
            records = ({"version": VERSION, "number": number, **row} for number, row in rows.items())
            lines = (json.dumps(checked.with_checksum(record)) + "\n" for record in records)
            files.write_text(file, "".join(lines))
            self.publish(file)

        collectives.on_first_rank(write)
        super()._keep(rows)

    def _read(self) -> dict[int, Row]:
        rows = {}
        for file in sorted(self.folder.glob("[0-9]*.jsonl")):
            found = _read_file(file)
            if found is None:
                log.warning("%s is damaged, so its work is done again.", file)
            else:
                rows.update(found)
        return rows


def _read_file(file: Path) -> dict[int, Row] | None:
    """Return a file's rows by their numbers, or None if any is damaged."""
    rows = {}
    for line in file.read_bytes().splitlines():
        try:
            row = json.loads(line)
            if not checked.is_intact(row, required=row["version"] > 1):
                return None
            version, number = row.pop("version"), row.pop("number")
        except (ValueError, KeyError, TypeError):
            return None
        if version > VERSION:
            raise InputError(f"{file}: it has format version {version}. Upgrade composer-ext to read it.")
        row.pop(checked.KEY, None)
        rows[number] = row
    return rows

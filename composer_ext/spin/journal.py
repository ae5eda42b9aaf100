"""Numbered pieces of work, shared among the ranks and stored as they finish, so that a restart repeats none."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from composer_ext import files
from composer_ext.errors import DataError, InputError
from composer_ext.parallel import collectives

log = logging.getLogger(__name__)

VERSION = 1
_SECONDS_BETWEEN_LINES = 15

Row = dict[str, Any]


class Journal:
    """A folder of JSON Lines files, each written whole. `publish(file)` is called for each, on rank 0."""

    def __init__(self, folder: Path, publish: Callable[[Path], None] = lambda file: None) -> None:
        self.folder = folder
        self.publish = publish
        self.rows: dict[int, Row] = collectives.on_first_rank(self._read)

    def missing(self, count: int) -> list[int]:
        return [number for number in range(count) if number not in self.rows]

    def fill(self, batches: Sequence[list[int]], work: Callable[[list[int]], list[Row]], doing: str) -> None:
        """Call `work` on each batch of numbers, on one rank each, and store the row that it returns for each number."""
        ranks = collectives.world_size()
        total = len(self.rows) + sum(map(len, batches))
        last_logged = 0.0
        for first in range(0, len(batches), ranks):
            if time.monotonic() - last_logged >= _SECONDS_BETWEEN_LINES:
                log.info("%s: %d of %d.", doing, len(self.rows), total)
                last_logged = time.monotonic()
            self._run_and_store(batches[first : first + ranks], work)

    def _run_and_store(self, batches: Sequence[list[int]], work: Callable[[list[int]], list[Row]]) -> None:
        """Run one batch on each rank, as far as the batches go, and write all their rows to one file."""
        rank = collectives.rank()
        rows_by_rank = collectives.together(lambda: work(batches[rank]) if rank < len(batches) else [])
        rows: dict[int, Row] = {}
        for numbers, rank_rows in zip(batches, rows_by_rank, strict=False):
            rows.update(zip(numbers, rank_rows, strict=True))

        def write() -> None:
            file = self.folder / f"{min(rows):08}.jsonl"
            lines = (json.dumps({"version": VERSION, "number": number, **row}) + "\n" for number, row in rows.items())
            files.write_text(file, "".join(lines))
            self.publish(file)

        collectives.on_first_rank(write)
        self.rows.update(rows)

    def _read(self) -> dict[int, Row]:
        rows = {}
        for file in sorted(self.folder.glob("[0-9]*.jsonl")):
            for line_number, line in enumerate(file.read_bytes().splitlines(), 1):
                try:
                    row = json.loads(line)
                    version, number = row.pop("version"), row.pop("number")
                except (ValueError, KeyError, TypeError, AttributeError):
                    raise DataError(
                        f"{file}, line {line_number}: this is damaged. Delete the file to have it made again."
                    ) from None
                if version > VERSION:
                    raise InputError(f"{file}: it has format version {version}. Upgrade composer-ext to read it.")
                rows[number] = row
        return rows

"""The two files that a run adds lines to: metrics.jsonl, and events.jsonl for its checkpoints and warnings."""

import datetime
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from composer_ext import files

METRICS, EVENTS = "metrics.jsonl", "events.jsonl"
REPORT = "report.html"  # It is built from them.
VERSION = 1


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Return the whole lines of either file. A killed run may leave half of one."""
    if not path.exists():
        return []
    rows = []
    for line in path.read_text(errors="replace").splitlines():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Return the rows of metrics.jsonl that say which batch they are of, and hold only numbers."""
    return [
        row
        for row in read_lines(path)
        if isinstance(row.get("batch"), int)
        and isinstance(row.get("round", 0), int)
        and all(isinstance(value, int | float | None) for value in row.values())
    ]


def append_metrics(path: Path, batch: int, metrics: dict[str, float]) -> None:
    with path.open("a") as file:
        file.write(json.dumps({"version": VERSION, "batch": batch, **metrics}) + "\n")


class _EventFile(logging.Handler):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or record.name.startswith("composer_ext.checkpoint"):
            when = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="seconds")
            event = {
                "version": VERSION,
                "time": when,
                "level": record.levelname.lower(),
                "text": files.printable(record.getMessage()),
            }
            with suppress(OSError), self.path.open("a") as file:  # On a full disk, the save's own error says more.
                file.write(json.dumps(event) + "\n")


@contextmanager
def recording_events(path: Path) -> Iterator[None]:
    logger = logging.getLogger("composer_ext")
    handler = _EventFile(path)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)

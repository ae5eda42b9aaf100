"""Say how far tokenizing has come."""

import logging
import os
import time
from collections.abc import Sequence

import psutil
from tqdm import tqdm

from composer_ext.data.reading.sources import Source
from composer_ext.data.tokenizing.shards import Position, Shard

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10.0


class Progress:
    """It goes by the bytes of the files, and leaves out those that are done already or are another machine's."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._sizes = {shard: sum(source.size for source in shard.sources) for shard in shards}
        self._source: Source | None = None
        self._read = 0  # The bytes of the files before that one.
        self._skipped = 0  # Those of its bytes that an earlier start had done.
        self._is_resuming = False
        self._tokens = 0
        self._started = self._last_line = time.monotonic()

    def leave_out(self, shard: Shard) -> None:
        self._sizes[shard] = 0

    def waiting_for(self, shard: Shard) -> None:
        log.info("Waiting for another process to tokenize %s", shard.sources[0].name)

    def begin(self, shard: Shard) -> None:
        self._sizes[shard] = sum(source.size for source in shard.sources[shard.position.files :])
        self._is_resuming = shard.position.records > 0
        if shard.position != Position() and not shard.is_finished:
            source = shard.sources[shard.position.files]
            log.info("Resuming at record %d of %s", shard.position.records + 1, source.name)

    def reading(self, source: Source) -> None:
        self._read += self._source.size if self._source else 0
        self._source = source

    def advance(self, tokens: int) -> None:
        self._tokens += tokens
        if self._is_resuming:
            self._skipped += self._offset()
            self._is_resuming = False
        now = time.monotonic()
        if now - self._last_line < SECONDS_BETWEEN_LINES:
            return
        self._last_line, seconds = now, now - self._started
        total, done = sum(self._sizes.values()), self._read + self._offset()
        line = f"{self._tokens:,} tokens, {self._tokens / seconds:,.0f} a second"
        if total >= done > self._skipped:
            left = tqdm.format_interval(seconds * (total - done) / (done - self._skipped))
            line = f"{done / total:4.0%}  {line}, {left} left"
        log.info("%s", line)

    def _offset(self) -> int:
        """Ask the system how far the file is read, which holds for any format and compression."""
        path = os.path.realpath(self._source.name) if self._source else None
        return max(
            (getattr(file, "position", 0) for file in psutil.Process().open_files() if file.path == path), default=0
        )

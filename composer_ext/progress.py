"""Say how far a long phase has come, and how long is left."""

import logging
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)

Step = TypeVar("Step")

SECONDS_BETWEEN_LINES = 15.0


def reporting(doing: str, steps: Collection[Step]) -> Iterator[Step]:
    """Yield the steps, which should take about as long as each other. A short phase prints nothing."""
    started = last_line = time.monotonic()
    for done, step in enumerate(steps):
        now = time.monotonic()
        if done and now - last_line >= SECONDS_BETWEEN_LINES:
            left = (now - started) * (len(steps) - done) / done
            log.info("%3.0f%%  %s, %s left", 100 * done / len(steps), doing, tqdm.format_interval(left))
            last_line = now
        yield step

"""Say how far a long phase has come, and how long is left."""

import logging
import time
from collections.abc import Collection, Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)

Step = TypeVar("Step")

SECONDS_BETWEEN_LINES = 15.0
SECONDS_BETWEEN_LINES_OF_A_PART = 60.0


def reporting(doing: str, steps: Collection[Step]) -> Iterator[Step]:
    """Yield the steps, which should take about as long as each other. A short phase prints nothing."""
    return _reporting("%(percent)3.0f%%  %(doing)s, %(left)s left", SECONDS_BETWEEN_LINES, doing, steps, len(steps))


def reporting_part(doing: str, steps: Iterable[Step], count: int) -> Iterator[Step]:
    """The same for a loop inside one step of a phase, which is long only in a large model."""
    line = "      %(doing)s: %(percent).0f%% of this part, %(left)s left"
    return _reporting(line, SECONDS_BETWEEN_LINES_OF_A_PART, doing, steps, count)


def _reporting(line: str, seconds_between: float, doing: str, steps: Iterable[Step], count: int) -> Iterator[Step]:
    started = last_line = time.monotonic()
    for done, step in enumerate(steps):
        now = time.monotonic()
        if done and now - last_line >= seconds_between:
            left = tqdm.format_interval((now - started) * (count - done) / done)
            log.info(line, {"percent": 100 * done / count, "doing": doing, "left": left})
            last_line = now
        yield step

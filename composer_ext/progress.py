"""How far a long phase has come: a bar on a terminal, and elsewhere a line in the log now and then."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from composer_ext.files import for_terminal

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 15.0
SECONDS_BETWEEN_LINES_OF_A_PART = 60.0
bars_are_wanted = True  # `progress_bar`


class _Bar(tqdm):
    monitor_interval = 0  # Its thread would be running when tokenizing forks.


class _Log:
    def write(self, text: str) -> None:
        if text.strip():
            log.info("%s", text.strip("\r\n").rstrip())


def shows_bars() -> bool:
    return bars_are_wanted and sys.stderr.isatty()


def reporting(doing: str, steps: Iterable[Any] | None = None, seconds: float | None = None, **options: Any) -> tqdm:
    """The steps should take about as long as each other. A phase shorter than the `seconds` between lines logs none."""
    seconds = SECONDS_BETWEEN_LINES if seconds is None else seconds
    line = "{percentage:3.0f}%  {desc}, {remaining} left"
    if shows_bars():
        output = {"delay": min(seconds, 1), "bar_format": line.replace("%  ", "% |{bar:20}| ")}
    else:
        output = {"delay": seconds, "bar_format": line, "file": _Log(), "position": 0, "mininterval": seconds}
    options = {"disable": not log.isEnabledFor(logging.INFO), "leave": False, "miniters": 0, **output, **options}
    return _Bar(steps, for_terminal(doing), **options)


def reporting_part(doing: str, steps: Iterable[Any], count: int) -> tqdm:
    """The same for a loop inside one step of a phase, which is long only in a large model."""
    return reporting(f"of this part: {doing}", steps, SECONDS_BETWEEN_LINES_OF_A_PART, total=count)

"""Write everything that a run logs to metrics.jsonl, one line a batch."""

import json
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from composer import State
from composer.loggers import Logger, LoggerDestination

from composer_ext import files
from composer_ext.errors import first_line
from composer_ext.parallel import collectives
from composer_ext.report.history import METRICS, VERSION, read_metrics

log = logging.getLogger(__name__)


class MetricsFile(LoggerDestination):
    """`publish(name)` is called at each checkpoint and at the end, to copy the file to a remote folder.

    It must not wait for the network.
    """

    def __init__(self, folder: Path, publish: Callable[[str], None], round_: int | None = None) -> None:
        self.path = folder / METRICS
        self.publish = publish
        self.round = {} if round_ is None else {"round": round_}
        self.row: dict[str, float | None] = {}
        self.has_warned = False

    def after_load(self, state: State, logger: Logger) -> None:
        """Forget the batches after the checkpoint, which are about to be trained again."""
        if collectives.rank() == 0:
            batches_done = int(state.timestamp.batch)
            current_round = self.round.get("round", 0)
            rows = []
            for row in read_metrics(self.path):
                is_from_another_round = row.get("round", 0) != current_round
                if is_from_another_round or (batches_done > 0 and row["batch"] <= batches_done):
                    rows.append(row)
            files.write_text(self.path, "".join(json.dumps(row) + "\n" for row in rows))

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            try:
                number = float(value)
            except (TypeError, ValueError, RuntimeError):
                continue
            self.row[name] = number if math.isfinite(number) else None

    def flush(self, state: State, logger: Logger) -> None:
        if self.row and collectives.rank() == 0:
            header = {"version": VERSION, **self.round, "batch": int(state.timestamp.batch)}
            try:
                with self.path.open("a") as file:
                    file.write(json.dumps({**header, **self.row}) + "\n")
            except OSError as error:  # No reason to lose the training since the last checkpoint.
                if not self.has_warned:
                    log.warning("%s cannot be written, so it will have a gap: %s", self.path, first_line(error))
                self.has_warned = True
            if "checkpoint/stall_seconds" in self.row:
                self.publish(METRICS)
        self.row = {}

    def close(self, state: State, logger: Logger) -> None:
        self.flush(state, logger)
        if collectives.rank() == 0:
            self.publish(METRICS)

    batch_end = batch_checkpoint = eval_after_all = eval_standalone_end = fit_end = flush

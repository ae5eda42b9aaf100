"""Have a frozen model answer many prompts: in batches, shared among the ranks, and kept as they finish."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from composer_ext.generation import batching, sampler
from composer_ext.parallel.lockstep import lockstep_of
from composer_ext.parallel.runtime import Runtime
from composer_ext.resumable.row_store import Row, Rows

# Beyond these, a larger batch saves little, and a kill loses more.
MOST_ROWS = {"cpu": 64, "cuda": 256}
_SLACK = 32  # Tokens.


class Request(NamedTuple):
    prompt: np.ndarray
    limit: int  # Of the answer's tokens.
    seed: Sequence[int] = (0,)


def limit_beside(reference: int) -> int:
    """Return the tokens to allow an answer, given those of a good one."""
    return 2 * reference + _SLACK


def positions_of(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


@dataclass(frozen=True)
class Answerer:
    runtime: Runtime
    stops: Collection[int]
    room: int  # The tokens that a batch may hold.
    temperature: float = 0.0
    top_p: float = 1.0

    def fill(
        self, rows: Rows, model: Any, requests: Mapping[int, Request], row_of: Callable[[int, list[int]], Row]
    ) -> None:
        """Give `rows` what `row_of` makes of each request's number and answer. All ranks must call this."""

        def answer(numbers: list[int]) -> list[Row]:
            prompts, limits, seeds = zip(*(requests[number] for number in numbers), strict=True)
            with self.runtime.autocast():
                answers = sampler.generate(model, prompts, seeds, limits, self.stops, self.temperature, self.top_p)
            return list(map(row_of, numbers, answers))

        lengths = {number: len(request.prompt) for number, request in requests.items()}
        limits = {number: request.limit for number, request in requests.items()}
        most_rows = MOST_ROWS[self.runtime.device.type]
        batches = batching.by_length(lengths, limits, positions_of(model), self.room, most_rows)
        rows.fill(batches, answer, "Generating answers", lockstep_of(model, self.runtime))

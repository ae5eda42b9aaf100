"""`distill.answers`: train on what the teacher or the student answers to the data's prompts.

At each token of the student's answers, the teacher says what it would have written (Agarwal et al., arXiv 2306.13649).
But within a loop even the teacher predicts that it goes on, so repeats have a loss of their own.
All answers are stored before any is trained on, so neither a kill nor the number of ranks changes them.
"""

import bisect
import itertools
import logging
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from composer_ext import files, scores
from composer_ext.config.job import Job
from composer_ext.data.tokenizing import repeats
from composer_ext.generation.answering import MOST_ROWS, Answerer, Request, limit_beside
from composer_ext.loading.data import Data
from composer_ext.parallel import collectives
from composer_ext.resumable.row_store import Row, Rows
from composer_ext.runs import identity, names
from composer_ext.training.student import Student

log = logging.getLogger(__name__)

_MOST_ROUNDS = 4  # The student answers anew for each.
_FEWEST_BATCHES, _SHORTEST_ROUND = 16, 32  # Of a run in which `auto` generates, and of each of several rounds in it.
_STUDENTS_SLACK = 32  # The tokens by which its answer may be longer than the data's.
_CIRCLING, _BY_CHANCE = 1.5, 0.01  # Repeats are so many times the share of its tokens as of the data's, and more.


class Phase(NamedTuple):
    by: str  # `data`, `teacher` or `student`.
    batches: range
    one_in: int = 1  # So many chats are answered. The others keep the data's answers.

    def answers(self, domain: str, index: int) -> bool:
        return random.Random(f"{self.batches.stop}/{domain}/{index}").randrange(self.one_in) == 0


def answers_of(job: Job, data: Data) -> str:
    """Return `distill.answers`, which is `auto` only in a recovery whose student can answer."""
    can_answer = data.has_chats and job.pruning is not None and not job.why_not_answers_of("student")
    return "data" if job.config.answers == "auto" and not can_answer else job.config.answers


def phases(answers: str, batches: int) -> list[Phase]:
    if answers in ("data", "teacher") or (answers == "auto" and batches < _FEWEST_BATCHES):
        return [Phase("teacher" if answers == "teacher" else "data", range(batches))]
    first = batches // 3 if answers == "auto" else 0
    rounds = min(_MOST_ROUNDS, max(1, (batches - first) // _SHORTEST_ROUND) if answers == "auto" else batches)
    ends = [first + (batches - first) * number // rounds for number in range(rounds + 1)]
    own = [Phase("student", range(*each), one_in=2 if answers == "auto" else 1) for each in itertools.pairwise(ends)]
    return [Phase("data", range(first)), *own] if first else own


class GeneratedAnswers:
    """An example is known by its number among those of all domains. All ranks must call each method."""

    def __init__(self, student: Student, data: Data) -> None:
        self.student, self.data, self.config = student, data, data.config
        self.frozen, self.folder = student.frozen, student.folder
        sizes = (len(domain.train) for domain in data.domains.values())
        self._first_of = dict(zip(data.domains, itertools.accumulate(sizes, initial=0), strict=False))
        self._answerer = Answerer(self.frozen.runtime, data.closing_tokens, student.plan.generation_room)

    def data_for(self, phase: Phase, done: int) -> Data:
        """Return the data for what is left of a phase once `done` batches are trained."""
        if phase.by == "data":
            return self.data
        started_with = self.student.record.identity  # Until a run has a checkpoint, it may start anew with others.
        name = f"student-{phase.batches.start}-{files.fingerprint(started_with)}"
        if phase.by == "teacher":
            name = f"teacher-{identity.of_teachers_answers(started_with, with_data=True)}"
        store = self.folder.row_store(f"{names.ANSWERS}/{name}")
        to_come = self._asked(phase._replace(batches=range(done, phase.batches.stop)))

        def row_of(number: int, ids: list[int]) -> Row:
            domain, index = to_come[number]
            if phase.by == "teacher" and ids[-1] not in self.data.closing_tokens:
                ids = self._before_any_loop(ids)
            return {"domain": domain, "index": index, "generated": ids, "text": self.data.tokenizer.decode(ids)}

        requests = {number: self._request(phase.by, *to_come[number]) for number in to_come if number not in store.rows}
        if requests:
            log.info("The %s answers the prompts of batches %d to %d.", phase.by, done + 1, phase.batches.stop)
            self._answerer.fill(store, self.frozen.load(self._model_of(phase.by, done)), requests, row_of)
        self.frozen.release()
        if self.folder.has(names.STUDENT):
            self.folder.remove(names.STUDENT)
        answers: dict[str, dict[int, list[int]]] = defaultdict(dict)
        for row in store.rows.values():
            answers[row["domain"]][row["index"]] = row["generated"]
        are_own = phase.by == "student"
        circles = are_own and self._goes_in_circles(store.rows.values())
        if circles:
            log.info("The student repeats itself more than the data does, so repeats are discouraged.")
        return self.data.with_answers(answers, are_own, circles)

    def timed(self, by: str) -> Callable[[Phase], float]:
        """Time a batch of the usual length on each rank. Return what gives the seconds that a phase generates for."""
        size = self.config.global_train_batch_size
        count = MOST_ROWS[self.frozen.runtime.device.type] * collectives.world_size() // 2
        places = list(self._asked(Phase(by, range(-(-count // size)))).values())[:count]
        requests = [self._request(by, *place) for place in places]
        if not requests:
            return lambda phase: 0.0
        # A batch runs until its last row ends, so it costs more than one whose rows are all of the mean length.
        limits = [request.limit for request in requests]
        limit = int((statistics.fmean(limits) + max(limits)) / 2)
        usual = {
            number: Request(request.prompt[: self.data.longest - limit], limit)
            for number, request in enumerate(requests)
        }
        model, started = self.frozen.load(self._model_of(by, done=0)), time.monotonic()
        self._answerer.fill(Rows(), model, usual, lambda number, ids: {})
        seconds = max(collectives.gather(time.monotonic() - started))

        def of(phase: Phase) -> float:
            prompts = min(len(phase.batches) * size, self.data.training_samples) / phase.one_in
            return 0.0 if phase.by == "data" else seconds * max(1, prompts / len(usual))

        return of

    def _goes_in_circles(self, rows: Collection[Row]) -> bool:
        """Only then are repeats discouraged, since a job such as writing JSON needs them."""

        def share(answers: Iterable[list[int]]) -> float:
            return statistics.fmean(len(repeats.repeated(answer)) / len(answer) for answer in answers)

        references = (self._last_turn(row["domain"], row["index"])[1].tolist() for row in rows)
        return bool(rows) and share(row["generated"] for row in rows) > _CIRCLING * share(references) + _BY_CHANCE

    def _asked(self, phase: Phase) -> dict[int, tuple[str, int]]:
        """Return the domain and the index of each chat to answer, by its number."""
        order, size = self.data.new_order(self.config.seed), self.config.global_train_batch_size
        drawn = [order.draw(quietly=True) for _ in range(phase.batches.stop * size)][phase.batches.start * size :]
        chats = {name: domain.train.chats for name, domain in self.data.domains.items()}
        return {
            self._first_of[name] + index: (name, index)
            for name, index in drawn
            if index in chats[name] and phase.answers(name, index)
        }

    def _last_turn(self, domain: str, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.data.domains[domain].train[index].last_turn()

    def _request(self, by: str, domain: str, index: int) -> Request:
        """No example grows beyond the longest, for which the memory was planned.

        The student's answer need not end to be learned from, so it is kept short.
        """
        prompt, reference = self._last_turn(domain, index)
        short = min(len(reference) + _STUDENTS_SLACK, math.ceil(self.data.mean_length))
        limit = short if by == "student" else limit_beside(len(reference))
        return Request(prompt, min(limit, self.data.longest - len(prompt)))

    def _model_of(self, by: str, done: int) -> str | Path:
        if by == "teacher":
            return str(self.config.teacher)
        if done == 0:
            return self.student.path
        self.folder.export(self.folder.checkpoint_of(done), names.STUDENT, base=self.student.path)
        return self.folder.fetch_model(names.STUDENT)

    def _before_any_loop(self, ids: list[int]) -> list[int]:
        def has_looped(end: int) -> bool:
            return scores.loops(self.data.tokenizer.decode(ids[:end]))

        return ids[: max(1, bisect.bisect_left(range(1, len(ids) + 1), True, key=has_looped))]

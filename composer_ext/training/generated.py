"""`distill.answers`: train on what the teacher or the student answers to the data's prompts.

The student's answers are sampled, and the teacher says at each token what it would have written (Agarwal et al., arXiv
2306.13649). All answers are stored before any is trained on, so neither a kill nor the number of ranks changes them.
"""

import bisect
import itertools
import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from composer_ext import files, scores
from composer_ext.config.job import Job
from composer_ext.data.batching.order import Stretch
from composer_ext.generation.answering import MOST_ROWS, Answerer, Request, limit_beside
from composer_ext.loading.data import Data
from composer_ext.parallel import collectives
from composer_ext.resumable.row_store import Row, Rows
from composer_ext.runs import identity, names
from composer_ext.training.student import Student

log = logging.getLogger(__name__)

# Who answers in each of a run's equal parts. The student answers anew for each of its own.
SCHEDULES = {
    "data": ("data",),
    "teacher": ("teacher",),
    "student": ("student",) * 4,
    "auto": ("data",),
}


class Phase(NamedTuple):
    by: str  # `data`, `teacher` or `student`.
    batches: range


def schedule_of(job: Job, data: Data) -> Sequence[str]:
    schedule = SCHEDULES[job.config.answers]
    if not data.has_chats or any(job.why_not_answers_of(who) for who in set(schedule) - {"data"}):
        return SCHEDULES["data"]
    return schedule


def phases(schedule: Sequence[str], batches: int) -> list[Phase]:
    ends = [batches * part // len(schedule) for part in range(len(schedule) + 1)]
    found: list[Phase] = []
    for by, (start, stop) in zip(schedule, itertools.pairwise(ends), strict=True):
        if found and found[-1].by == by != "student":
            start = found.pop().batches.start
        if stop > start:
            found.append(Phase(by, range(start, stop)))
    return found


class GeneratedAnswers:
    """An example is known by its number among those of all domains. All ranks must call each method."""

    def __init__(self, student: Student, data: Data) -> None:
        self.student, self.data, self.config = student, data, data.config
        self.frozen, self.folder = student.frozen, student.folder
        sizes = (len(domain.train) for domain in data.domains.values())
        self._first_of = dict(zip(data.domains, itertools.accumulate(sizes, initial=0), strict=False))

    def data_for(self, phase: Phase, done: int) -> Data:
        """Return the data for what is left of a phase once `done` batches are trained."""
        if phase.by == "data":
            return self.data
        started_with = self.student.record.identity  # Until a run has a checkpoint, it may start anew with others.
        name = f"student-{phase.batches.start}-{files.fingerprint(started_with)}"
        if phase.by == "teacher":
            name = f"teacher-{identity.of_teachers_answers(started_with, with_data=True)}"
        store = self.folder.row_store(f"{names.ANSWERS}/{name}")
        drawn = self._drawn(Stretch(self.config.seed, range(done, phase.batches.stop)))

        def row_of(number: int, ids: list[int]) -> Row:
            domain, index = drawn[number]
            if ids[-1] not in self.data.closing_tokens:
                ids = self._before_any_loop(ids)
            return {"domain": domain, "index": index, "generated": ids, "text": self.data.tokenizer.decode(ids)}

        requests = {number: self._request(*drawn[number], done) for number in drawn if number not in store.rows}
        if requests:
            log.info("The %s answers the prompts of batches %d to %d.", phase.by, done + 1, phase.batches.stop)
            model = self.frozen.load(self._model_of(phase.by, done))
            self._answerer(phase.by).fill(store, model, requests, row_of)
        self.frozen.release()
        if self.folder.has(names.STUDENT):
            self.folder.remove(names.STUDENT)
        answers: dict[str, dict[int, list[int]]] = defaultdict(dict)
        for row in store.rows.values():
            answers[row["domain"]][row["index"]] = row["generated"]
        return self.data.with_answers(answers)

    def seconds_a_prompt(self, by: str) -> float:
        """Time a full batch on each rank, of the usual length."""
        if by == "data":
            return 0.0
        count = MOST_ROWS[self.frozen.runtime.device.type] * collectives.world_size()
        batches = range(-(-count // self.config.global_train_batch_size))
        places = list(self._drawn(Stretch(self.config.seed, batches)).values())[:count]
        requests = [self._request(*place, done=0) for place in places]
        if not requests:
            return 0.0
        limit = int(statistics.fmean(request.limit for request in requests))
        usual = {
            number: Request(request.prompt[: self.data.longest - limit], limit)
            for number, request in enumerate(requests)
        }
        model, started = self.frozen.load(self._model_of(by, done=0)), time.monotonic()
        self._answerer(by).fill(Rows(), model, usual, lambda number, ids: {})
        return max(collectives.gather(time.monotonic() - started)) / len(usual)

    def _drawn(self, stretch: Stretch) -> dict[int, tuple[str, int]]:
        """Return the domain and the index of each chat, by its number."""
        order, size = self.data.new_order(stretch.seed), self.config.global_train_batch_size
        drawn = [order.draw(quietly=True) for _ in range(stretch.batches.stop * size)][stretch.batches.start * size :]
        chats = {name: domain.train.chats for name, domain in self.data.domains.items()}
        return {self._first_of[name] + index: (name, index) for name, index in drawn if index in chats[name]}

    def _request(self, domain: str, index: int, done: int) -> Request:
        """No example grows beyond the longest, for which the memory was planned."""
        prompt, reference = self.data.domains[domain].train[index].last_turn()
        limit = min(limit_beside(len(reference)), self.data.longest - len(prompt))
        return Request(prompt, limit, seed=(self.config.seed, done, self._first_of[domain] + index))

    def _answerer(self, by: str) -> Answerer:
        stops, room = self.data.closing_tokens, self.student.plan.generation_room
        return Answerer(self.frozen.runtime, stops, room, temperature=float(by == "student"))

    def _model_of(self, by: str, done: int) -> str | Path:
        if by == "teacher":
            return str(self.config.teacher)
        if done == 0:
            return self.student.path
        self.folder.export(self.folder.checkpoint_of(done), names.STUDENT, base=self.student.path)
        return self.folder.fetch_model(names.STUDENT)

    def _before_any_loop(self, ids: list[int]) -> list[int]:
        """Within a loop, even the teacher predicts that it goes on."""

        def has_looped(end: int) -> bool:
            return scores.loops(self.data.tokenizer.decode(ids[:end]))

        return ids[: max(1, bisect.bisect_left(range(1, len(ids) + 1), True, key=has_looped))]

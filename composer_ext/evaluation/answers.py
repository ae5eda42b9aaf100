"""What a model writes: its greedy answers to held-out chats, which are scored, and to a few other prompts."""

import functools
import logging
from typing import Any, NamedTuple

import numpy as np

from composer_ext import scores
from composer_ext.data.batching.loaders import evenly_spaced
from composer_ext.data.tokenizing import encoding
from composer_ext.data.tokenizing.examples import Example
from composer_ext.data.tokenizing.templating import Template, say
from composer_ext.errors import first_line, is_out_of_memory
from composer_ext.generation.answering import Answerer, Request, limit_beside, positions_of
from composer_ext.loading.data import Data
from composer_ext.parallel.runtime import Runtime
from composer_ext.resumable.row_store import Rows
from composer_ext.runs.record import Answer

log = logging.getLogger(__name__)

_TEXT_PROMPTS, _TEXT_PROMPT_TOKENS = 4, 24
_ANSWER_TOKENS = 48  # Where there is no reference.
_PROMPT_CHARACTERS = 1000  # The last ones are recorded.


class _Question(NamedTuple):
    shown: str
    prompt: np.ndarray
    reference: list[int] | None = None


class Questions:
    """The same for every model. A batch may hold `room` tokens. All ranks must call `answered_by`."""

    def __init__(self, data: Data, runtime: Runtime, room: int) -> None:
        self.data, self.answerer = data, Answerer(runtime, data.closing_tokens, room)

    def answered_by(self, model: Any) -> list[Answer]:
        positions, answers = positions_of(model), Rows()
        requests = {number: self._request(question, positions) for number, question in enumerate(self._all)}
        try:
            self.answerer.fill(answers, model, requests, lambda number, ids: {"ids": ids})
        except Exception as error:  # A model's own code may not generate, which is no reason to lose its figures.
            if is_out_of_memory(error):
                raise
            log.warning("This model's answers cannot be shown or scored: %s", first_line(error))
            return []
        return [self._scored(question, answers.rows[number]["ids"]) for number, question in enumerate(self._all)]

    def _request(self, question: _Question, positions: int) -> Request:
        prompt, reference = question.prompt[-(positions - 1) :], question.reference
        if reference is None:
            limit = _ANSWER_TOKENS
        else:  # An answer is cut off where max_seq_len cut off its reference.
            limit = limit_beside(len(reference)) if self._ends(reference) else len(reference)
        return Request(prompt, min(limit, positions - len(prompt)))

    def _scored(self, question: _Question, ids: list[int]) -> Answer:
        answer, shown = self._text(ids), question.shown[-_PROMPT_CHARACTERS:]
        if question.reference is None:
            return Answer(prompt=shown, answer=answer, stopped=self._ends(ids))
        reference = self._text(question.reference)
        marks = scores.of_answer(answer, reference)
        return Answer(prompt=shown, answer=answer, stopped=self._ends(ids), reference=reference, **marks)

    def _ends(self, ids: list[int]) -> bool:
        return ids[-1] in self.answerer.stops

    def _text(self, ids: list[int]) -> str:
        """Other special tokens stay, since they may mark a tool call or the end of reasoning."""
        return self.data.tokenizer.decode(ids[:-1] if self._ends(ids) else ids, clean_up_tokenization_spaces=False)

    @functools.cached_property
    def _all(self) -> list[_Question]:
        chats = (example.last_turn() for example in self.data.chats_to_answer())
        held_out = [_Question(self._readable(prompt), prompt, answer.tolist()) for prompt, answer in chats]
        return [*map(self._of_user, self.data.config.eval_prompts), *held_out] or self._starts_of_texts()

    def _of_user(self, text: str) -> _Question:
        tokenizer = self.data.tokenizer
        formatted = Template(tokenizer).prompt([say("user", text)]) if tokenizer.chat_template else text
        [ids] = encoding.encode([formatted], tokenizer, add_special_tokens=not tokenizer.chat_template)
        return _Question(text, np.array(ids))

    def _starts_of_texts(self) -> list[_Question]:
        questions = []
        names = [name for name, domain in self.data.domains.items() if domain.held_out][:_TEXT_PROMPTS]
        for name in names:
            samples = self.data.domains[name].held_out
            for index in evenly_spaced(len(samples), _TEXT_PROMPTS // len(names)):
                if index not in self.data.held_out_chats[name]:
                    ids = Example.from_sample(samples[index]).ids
                    start = ids[: min(_TEXT_PROMPT_TOKENS, len(ids) // 2)]
                    questions.append(_Question(self._readable(start), start))
        return questions

    def _readable(self, ids: np.ndarray) -> str:
        return encoding.readable(ids.tolist(), self.data.tokenizer)

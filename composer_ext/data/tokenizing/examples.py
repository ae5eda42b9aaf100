"""Chats as tokens: an example is one document of the token cache, with its answers marked.

An empty document ends each record that has an answer, even if it gave no example. So the records can be counted, and
the same ones held out, at any `max_seq_len` and in any recipe.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from composer_ext.data.reading.chats import Chat, chat_of, require_pair
from composer_ext.data.reading.records import Record
from composer_ext.data.tokenizing import repeats
from composer_ext.data.tokenizing.cache import Encoder, Ids
from composer_ext.data.tokenizing.formatter import Formatter, start_of_last_answer, unflagged, up_to_last_answer
from composer_ext.data.tokenizing.token_file import ANSWER, REJECTED, TokenFile
from composer_ext.errors import DataError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_MESSAGES = 10_000


class Example(NamedTuple):
    ids: np.ndarray
    is_answer: np.ndarray
    rejected: np.ndarray  # The tokens of a worse last answer, if the file has one.
    own: int = 0  # So many of the last tokens are the student's own.
    avoided: Mapping[int, int] = {}  # Tokens to make less likely, by their positions in `ids`.

    @classmethod
    def of(cls, prompt: np.ndarray, answer: np.ndarray) -> Example:
        ids = np.concatenate([prompt, answer]).astype(np.int64)
        return cls(ids, is_answer=np.arange(len(ids)) >= len(prompt), rejected=np.zeros(0, np.int64))

    @classmethod
    def from_sample(cls, sample: Example | np.ndarray) -> Example:
        """All of a window of text is trained on."""
        return sample if isinstance(sample, Example) else cls.of(sample[:1], sample[1:])

    def last_turn(self) -> tuple[np.ndarray, np.ndarray]:
        """Return all that comes before the last answer, and that answer."""
        start = np.flatnonzero(~self.is_answer)[-1] + 1
        return self.ids[:start], self.ids[start:]

    def ending_in(self, answer: list[int], is_own: bool = False) -> Example:
        """Return it with another last answer."""
        prompt, _ = self.last_turn()
        is_answer = np.concatenate([self.is_answer[: len(prompt)], np.ones(len(answer), bool)])
        return self._replace(ids=np.concatenate([prompt, answer]), is_answer=is_answer, own=len(answer) * is_own)

    def avoiding_repeats(self, reference: list[int]) -> Example:
        """The student's own answer shows where it does repeat itself, and the data's where it must not."""
        prompt, answer = self.last_turn()
        found = repeats.needless(answer.tolist(), reference) if self.own else repeats.tempting(answer.tolist())
        return self._replace(avoided={len(prompt) + position: token for position, token in found.items()})


class Examples:
    """Some documents of a token file, by their numbers."""

    def __init__(self, file: TokenFile, documents: np.ndarray) -> None:
        self.file, self._documents = file, documents

    def __len__(self) -> int:
        return len(self._documents)

    def documents(self) -> np.ndarray:
        return self._documents

    def __getitem__(self, index: int) -> Example:
        start, stop = self.file.span(int(self._documents[index]))
        stored = self.file.read(start, stop - start).astype(np.int64)
        ids = stored & ~(ANSWER | REJECTED)
        is_answer = (stored & ANSWER) != 0
        is_rejected = (stored & REJECTED) != 0
        return Example(ids[~is_rejected], is_answer[~is_rejected], rejected=ids[is_rejected])


def encoder(tokenizer: PreTrainedTokenizerBase, length: int, pairs: bool, labels_are_classes: bool) -> Encoder:
    """With `pairs`, every record must have a rejected answer, and gives one example at most."""
    formatter = Formatter(tokenizer, length)

    def encode(records: list[Record], counts: Counter[str]) -> Iterator[Ids]:
        for record in records:
            chat = chat_of(record, labels_are_classes)
            if pairs:
                require_pair(record, chat)
            if len(chat.turns) > _MOST_MESSAGES:
                raise DataError(f"{record.where}: this conversation has over {_MOST_MESSAGES:,} messages. Split it.")
            try:
                yield from _documents(chat, formatter, pairs, counts)
            except Exception as error:  # A template can raise anything.
                cause = str(error) if type(error) is ValueError else first_line(error)
                raise DataError(f"{record.where}: this conversation cannot be formatted: {cause:.400}") from error

    settings = ["pairs" if pairs else "whole chats", length, tokenizer.chat_template, labels_are_classes]
    return Encoder(lambda source: source.read(chats=True), encode, settings)


def _documents(chat: Chat, formatter: Formatter, only_pairs: bool, counts: Counter[str]) -> Iterator[Ids]:
    counts.update({"read", *(f"unused/{name}" for name in chat.unused)})
    if chat.is_marked_bad:
        counts["marked_bad"] += 1
        return
    sequences, length = formatter.sequences(chat, counts), formatter.length
    if not any(sequences):
        counts["dropped"] += 1
        return
    kept = [up_to_last_answer(whole[:length]) for whole in sequences]
    truncated, worse = kept != sequences, []
    if _has_pair(chat) and (start := start_of_last_answer(sequences[-1])) < length:
        worse = _rejected_answer(chat, formatter, prompt=sequences[-1][:start], counts=counts)
        truncated = truncated or start + len(worse) > length
        worse = worse[: length - start]
        if worse == unflagged(kept[-1][start:]):
            counts["same_answers"] += 1
            worse = []
        kept[-1] += [id_ + REJECTED for id_ in worse]
    if only_pairs:
        kept = kept[-1:] if worse else []
    counts["truncated"] += any(kept) and truncated  # Adding 0 still puts the key in the stored counts.
    counts["dropped"] += not any(kept)
    yield from filter(None, kept)
    yield []


def _has_pair(chat: Chat) -> bool:
    if chat.rejected is None or chat.rejected.is_empty or len(chat.turns) < 2:
        return False
    question, answer = chat.turns[-2:]
    return not (answer.is_empty or answer.is_context or question.is_empty_question)


def _rejected_answer(chat: Chat, formatter: Formatter, prompt: list[int], counts: Counter[str]) -> list[int]:
    assert chat.rejected is not None
    turns = [*(turn._replace(is_context=True) for turn in chat.turns[:-1]), chat.rejected._replace(is_context=False)]
    [sequence] = formatter.sequences(dataclasses.replace(chat, turns=turns), counts)
    start = start_of_last_answer(sequence)
    if sequence[:start] != unflagged(prompt):
        raise ValueError("its two answers need different prompts, as when only one of them has reasoning.")
    return unflagged(sequence[start:])

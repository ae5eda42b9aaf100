"""Chats as tokens: an example is one document of the token cache, with its answers marked."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from composer_ext.data.reading.chats import chat_of, require_pair
from composer_ext.data.reading.records import Record
from composer_ext.data.tokenizing import templating
from composer_ext.data.tokenizing.cache import Encoder, Ids
from composer_ext.data.tokenizing.samples import HELD_OUT_SHARE, held_out_candidates
from composer_ext.data.tokenizing.templating import ANSWER, Formatter
from composer_ext.data.tokenizing.token_file import TokenFile
from composer_ext.errors import DataError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A stored token is its id, plus `ANSWER` or one of these flags.
_REJECTED = 1 << 30
_SAME_CHAT = 1 << 29  # On the first token of an example that is from the same conversation as the one before.
_MOST_MESSAGES = 10_000  # The template is applied anew for each answer, to all that comes before it.


class _Formatted(NamedTuple):
    """One record's flagged tokens, not yet truncated."""

    sequences: list[list[int]]
    worse: list[int] | None = None  # The last sequence again, with the rejected answer.


class Example(NamedTuple):
    ids: np.ndarray
    is_answer: np.ndarray
    rejected: np.ndarray  # The tokens of a worse last answer, if the file has one.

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


class Examples:
    """The documents of a token file: all of them, `only` some, or all but the `excluded`. Both arrays are sorted."""

    def __init__(self, file: TokenFile, *, only: np.ndarray | None = None, excluded: np.ndarray | None = None) -> None:
        self.file = file
        self._only = only
        self._excluded = np.zeros(0, int) if excluded is None else excluded
        # For each excluded document, how many documents before it are kept.
        self._kept_before = self._excluded - np.arange(len(self._excluded))

    def __len__(self) -> int:
        if self._only is not None:
            return len(self._only)
        return self.file.documents - len(self._excluded)

    def documents(self) -> np.ndarray:
        return self._only if self._only is not None else np.delete(np.arange(self.file.documents), self._excluded)

    def __getitem__(self, index: int) -> Example:
        if self._only is not None:
            document = self._only[index]
        else:
            skipped = np.searchsorted(self._kept_before, index, "right")
            document = index + skipped
        start, stop = self.file.span(int(document))
        stored = self.file.read(start, stop - start).astype(np.int64)
        ids = stored & ~(ANSWER | _REJECTED | _SAME_CHAT)
        is_answer = (stored & ANSWER) != 0
        is_rejected = (stored & _REJECTED) != 0
        return Example(ids[~is_rejected], is_answer[~is_rejected], rejected=ids[is_rejected])


def encoder(tokenizer: PreTrainedTokenizerBase, length: int, pairs: bool = False) -> Encoder:
    """With `pairs`, every record must have a rejected answer, and gives one example at most."""
    formatter = Formatter(tokenizer, length)
    return Encoder(
        read=lambda source: source.read(chats=True),
        encode=lambda records, counts: _documents(records, formatter, pairs, counts),
        settings=["pairs" if pairs else "whole chats", length, tokenizer.chat_template],
    )


def split(file: TokenFile, seed: int) -> tuple[Examples, Examples]:
    """Return the examples to train on, and those to hold out."""
    count = int(np.ceil(HELD_OUT_SHARE * file.documents))
    held_out = _with_their_chats(file, held_out_candidates(file, seed)[:count])
    return Examples(file, excluded=held_out), Examples(file, only=held_out)


def _with_their_chats(file: TokenFile, documents: np.ndarray) -> np.ndarray:
    """Add the other examples of the same conversations, which hold their answers, and sort."""

    def continues(document: int) -> bool:
        return document < file.documents and bool(file.read(file.span(document).start, 1)[0] & _SAME_CHAT)

    found: set[int] = set()
    for document in documents.tolist():
        first = last = document
        while continues(first):
            first -= 1
        while continues(last + 1):
            last += 1
        found.update(range(first, last + 1))
    return np.array(sorted(found), int)


def _format(record: Record, formatter: Formatter, only_pairs: bool, counts: Counter[str]) -> _Formatted | None:
    """Return None for a record that is not to be trained on."""
    chat = chat_of(record)
    if only_pairs:
        require_pair(record, chat)
    counts.update({f"unused/{name}" for name in chat.unused})
    if chat.is_marked_bad:
        counts["marked_bad"] += 1
        return None
    if len(chat.turns) > _MOST_MESSAGES:
        raise DataError(f"{record.where}: this conversation has over {_MOST_MESSAGES:,} messages. Split it.")
    sequences = list(formatter.sequences(chat, counts))
    if chat.rejected is None or chat.rejected.is_empty or chat.turns[-1].is_empty or chat.turns[-1].is_context:
        return _Formatted(sequences)
    other = dataclasses.replace(chat, turns=[*chat.turns[:-1], chat.rejected._replace(is_context=False)])
    *_, worse = formatter.sequences(other, Counter())
    return _Formatted(sequences, worse)


def _documents(records: list[Record], formatter: Formatter, only_pairs: bool, counts: Counter[str]) -> Iterator[Ids]:
    length = formatter.length
    for record in records:
        counts["read"] += 1
        try:
            formatted = _format(record, formatter, only_pairs, counts)
        except DataError:
            raise
        except Exception as error:  # A template can raise anything.
            raise DataError(
                f"{record.where}: this conversation cannot be formatted: {first_line(error):.300}"
            ) from error
        if formatted is None:
            continue
        kept = [templating.up_to_last_answer(whole[:length]) for whole in formatted.sequences]
        truncated = kept != formatted.sequences
        is_pair = False
        if formatted.worse is not None and kept[-1]:
            start = _start_of_last_answer(kept[-1])
            if start == _start_of_last_answer(formatted.sequences[-1]):
                kept[-1] += [id_ % ANSWER + _REJECTED for id_ in formatted.worse[start:length]]
                truncated = truncated or len(formatted.worse) > length
                is_pair = bool(kept[-1][-1] & _REJECTED)
        if only_pairs:
            kept = kept[-1:] if is_pair else []
        if not any(kept):
            counts["dropped"] += 1
            continue
        counts["truncated"] += 1 if truncated else 0  # Adding 0 still puts the key in the stored counts.
        for number, ids in enumerate(filter(None, kept)):
            yield [ids[0] + _SAME_CHAT, *ids[1:]] if number else ids


def _start_of_last_answer(flagged: list[int]) -> int:
    return max(position for position, id_ in enumerate(flagged) if id_ < ANSWER) + 1

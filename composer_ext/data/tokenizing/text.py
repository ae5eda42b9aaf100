"""Plain text as tokens: documents end to end, read in windows of one length."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from composer_ext.data.reading.records import Record
from composer_ext.data.reading.sources import Source
from composer_ext.data.tokenizing import encoding, long_text
from composer_ext.data.tokenizing.cache import Encoder, Ids
from composer_ext.data.tokenizing.token_file import Span, TokenFile
from composer_ext.errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Windows:
    """Consecutive windows of `length` tokens over some documents of a token file, or one shorter if that is all.

    With a `bos`, each window begins with that token. It takes the place of the last token of the window before.
    """

    def __init__(self, file: TokenFile, documents: np.ndarray, length: int, bos: int | None = None) -> None:
        self.file, self.bos = file, bos
        offsets, runs = file.offsets(), np.split(documents, np.flatnonzero(np.diff(documents) > 1) + 1)
        self.spans = [Span(int(offsets[run[0]]), int(offsets[run[-1] + 1])) for run in runs if len(run)]
        self.ends = np.cumsum([stop - start for start, stop in self.spans])  # As if the spans were joined end to end.
        self.tokens = int(self.ends[-1]) if self.spans else 0
        self.length = min(length, max(2, self.tokens))
        self.stride = self.length if bos is None else self.length - 1

    def __len__(self) -> int:
        return max(0, (self.tokens - self.length) // self.stride + 1)

    def __getitem__(self, index: int) -> np.ndarray:
        start = index * self.stride
        window = self._read(start)
        if self.bos is not None:
            if window[1] == self.bos and start + self.length < self.tokens:  # A document begins, with its own.
                window = self._read(start + 1)
            window[0] = self.bos
        return window

    def documents(self) -> np.ndarray:
        """Return the numbers of the documents in the spans."""
        bounds = np.searchsorted(self.file.offsets(), self.spans)
        return np.concatenate([np.arange(0), *(np.arange(first, stop) for first, stop in bounds)])

    def _read(self, position: int) -> np.ndarray:
        stop = position + self.length
        parts = []
        while position < stop:
            number = int(np.searchsorted(self.ends, position, side="right"))
            left_in_span = int(self.ends[number]) - position
            start_in_file = self.spans[number].stop - left_in_span
            part = self.file.read(start_in_file, min(left_in_span, stop - position))
            parts.append(part)
            position += len(part)
        return np.concatenate(parts).astype(np.int64)


def encoder(tokenizer: PreTrainedTokenizerBase) -> Encoder:
    def read(source: Source) -> Iterator[Record]:
        """Only the text travels to a worker."""
        return (record if record.is_tokenized else Record(record.where, record.text()) for record in source.read())

    def encode(records: list[Record], _: Counter[str]) -> Iterator[Ids]:
        for already_tokenized, run in itertools.groupby(records, lambda record: record.is_tokenized):
            to_ids = _checked if already_tokenized else _tokenized
            yield from to_ids(run, tokenizer)

    return Encoder(read, encode)


def _checked(records: Iterable[Record], tokenizer: PreTrainedTokenizerBase) -> Iterator[Ids]:
    vocabulary = len(tokenizer)
    for record in records:
        ids = record.value["tokens"]
        if ids.size and not 0 <= ids.min() <= ids.max() < vocabulary:
            raise DataError(
                f"{record.where}: its token ids do not fit a vocabulary of {vocabulary}. Another tokenizer made them."
            )
        yield ids.ravel()


def _tokenized(records: Iterable[Record], tokenizer: PreTrainedTokenizerBase) -> Iterator[Ids]:
    texts = (record.value for record in records)
    eos = tokenizer.eos_token_id

    def is_long(text: str) -> bool:
        return tokenizer.is_fast and len(text) > long_text.WINDOW

    for are_long, run in itertools.groupby((text for text in texts if text.strip()), is_long):
        if are_long:
            for text in run:
                array = long_text.tokenize(text, tokenizer)
                yield array if array[-1:].tolist() == [eos] else np.append(array, np.uint32(eos))
            continue
        for ids in encoding.encode(list(run), tokenizer, add_special_tokens=True):
            yield ids if ids[-1:] == [eos] else [*ids, eos]

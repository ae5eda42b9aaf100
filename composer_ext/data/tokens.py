"""Tokenize sources once into a cache, and read fixed-length windows back from disk."""

from __future__ import annotations

import itertools
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import xxhash

from composer_ext import files
from composer_ext.data import long_text
from composer_ext.data.records import Record
from composer_ext.data.sources import Domain, Source
from composer_ext.errors import DataError
from composer_ext.storage import inventory, locks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

Ids = list[int] | np.ndarray

_VERSION = 2
_TOKEN = np.dtype("<u4")
_OFFSET = np.dtype("<i8")
HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT_DOCUMENTS = 2000
_BATCH_CHARACTERS = 1 << 19


class Span(NamedTuple):
    """Tokens `start:stop` of a token file."""

    start: int
    stop: int


class TokenFile:
    """Documents end to end in `tokens`, with the offset of each, and of the end, in `offsets`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = json.loads((folder / "index.json").read_text())
        self.size: int = index["tokens"]
        self.documents: int = index["documents"]
        self.digest: str = index["digest"]
        self.counts: dict[str, int] = index.get("counts", {})

    def read(self, start: int, count: int) -> np.ndarray:
        return np.fromfile(self.folder / "tokens", _TOKEN, count, offset=start * _TOKEN.itemsize)

    def offsets(self) -> np.ndarray:
        return np.fromfile(self.folder / "offsets", _OFFSET)

    def span(self, document: int) -> Span:
        start, stop = np.fromfile(self.folder / "offsets", _OFFSET, 2, offset=document * _OFFSET.itemsize)
        return Span(int(start), int(stop))


class Windows:
    """Consecutive windows of `length` tokens over some spans of a token file.

    With a `bos`, each window begins with that token. It takes the place of the last token of the window before.
    """

    def __init__(
        self, file: TokenFile, length: int, spans: Sequence[Span] | None = None, bos: int | None = None
    ) -> None:
        self.file = file
        self.length = length
        self.bos = bos
        self.stride = length if bos is None else length - 1
        self.spans = [Span(0, file.size)] if spans is None else list(spans)
        self.ends = np.cumsum([stop - start for start, stop in self.spans])  # As if the spans were joined end to end.
        self.tokens = int(self.ends[-1])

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
        return np.concatenate([np.arange(first, stop) for first, stop in bounds])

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


class Samples(Protocol):
    file: TokenFile

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...

    def documents(self) -> np.ndarray: ...


@dataclass(frozen=True)
class TokenizedDomain:
    train: Samples
    held_out: Samples


def prepare(
    domain: Domain, tokenizer: PreTrainedTokenizerBase, length: int, seed: int, with_bos: bool = True
) -> TokenizedDomain:
    """Tokenize a domain unless it is cached, and divide it into training and held-out windows.

    `with_bos` begins each window with the token that the tokenizer puts before a text, if it has one.
    """
    bos = leading_bos(tokenizer) if with_bos else None

    def read(source: Source, _: Counter[str]) -> Iterator[Ids]:
        return _documents(source, tokenizer)

    def tokenized(sources: list[Source]) -> TokenFile:
        file = cached(sources, tokenizer, read)
        if not file.documents:
            raise DataError(f"{sources[0].name}, line 1: there is no text in it. Fill it or remove it.")
        return file

    file = tokenized(domain.train)
    if domain.held_out:
        train = Windows(file, length, bos=bos)
        held_out = Windows(tokenized(domain.held_out), length, bos=bos)
    else:
        if file.documents < 2:
            raise DataError(
                f"{domain.train[0].name}: one document cannot be split into training and held-out data.\n"
                "Add more documents, or put it in a folder beside a file named val*."
            )
        train, held_out = (Windows(file, length, spans, bos) for spans in _split(file, length, seed))
    for use, windows, sources in (
        ("training", train, domain.train),
        ("held-out", held_out, domain.held_out or domain.train),
    ):
        if not windows:
            raise DataError(
                f"{sources[0].name}: domain {domain.name} has {windows.tokens} {use} tokens, "
                f"too few for one sequence of {length}.\nAdd text, or lower max_seq_len."
            )
    return TokenizedDomain(train, held_out)


def leading_bos(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the BOS token if the tokenizer puts one before every text. Its model has then never seen text without."""
    return tokenizer.bos_token_id if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else None


def held_out_candidates(file: TokenFile, seed: int) -> np.ndarray:
    count = min(file.documents - 1, _MOST_HELD_OUT_DOCUMENTS)
    return np.random.default_rng(seed).choice(file.documents, count, replace=False)


def _split(file: TokenFile, length: int, seed: int) -> tuple[list[Span], list[Span]]:
    held_out: list[Span] = []
    tokens = 0
    for document in held_out_candidates(file, seed):
        if len(held_out) >= HELD_OUT_SHARE * file.documents and tokens >= length:
            break
        span = file.span(int(document))
        held_out.append(span)
        tokens += span.stop - span.start
    held_out.sort()
    train = []  # The gaps around the held-out documents.
    position = 0
    for span in held_out:
        train.append(Span(position, span.start))
        position = span.stop
    train.append(Span(position, file.size))
    return train, held_out


def cached(
    sources: list[Source],
    tokenizer: PreTrainedTokenizerBase,
    read: Callable[[Source, Counter[str]], Iterable[Ids]],
    settings: Sequence[Any] = (),
) -> TokenFile:
    """Return the file of the documents that `read` yields, with what it counts. `settings` join the cache's key."""
    key = [_VERSION, _describe(tokenizer), [(source.name, source.version()) for source in sources], *settings]
    folder = files.cache_root() / "tokens" / files.fingerprint(key)
    if folder.exists() and inventory.problem(folder) is None:
        return TokenFile(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locks.waiting_for(folder):  # Of the machines that share a cache, one does the work.
        problem = inventory.problem(folder)
        if problem is not None:
            if folder.exists():
                log.warning("The cached tokens are damaged, and are made again. %s", problem)
            others = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
            log.info("Tokenizing %s%s", sources[0].name, others)
            with files.atomic(folder) as scratch:
                counts: Counter[str] = Counter()
                _write(scratch, _of_all_sources(sources, read, counts), counts)
                inventory.write(scratch)
    return TokenFile(folder)


def _of_all_sources(
    sources: list[Source], read: Callable[[Source, Counter[str]], Iterable[Ids]], counts: Counter[str]
) -> Iterator[Ids]:
    for source in sources:
        is_empty = True
        for ids in read(source, counts):
            is_empty = False
            yield ids
        if is_empty:
            counts["empty_files"] += 1


def _describe(tokenizer: PreTrainedTokenizerBase) -> str:
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    return files.fingerprint([rules, tokenizer.eos_token_id, tokenizer("A probe.")["input_ids"]])


def _documents(source: Source, tokenizer: PreTrainedTokenizerBase) -> Iterator[Ids]:
    for already_tokenized, records in itertools.groupby(source.read(), lambda record: record.is_tokenized):
        to_ids = _checked if already_tokenized else _tokenized
        yield from to_ids(records, tokenizer)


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
    texts = (record.text() for record in records)
    eos = tokenizer.eos_token_id

    def is_long(text: str) -> bool:
        return tokenizer.is_fast and len(text) > long_text.WINDOW

    for are_long, run in itertools.groupby((text for text in texts if text.strip()), is_long):
        if are_long:
            for text in run:
                array = long_text.tokenize(text, tokenizer)
                yield array if array[-1:].tolist() == [eos] else np.append(array, np.uint32(eos))
            continue
        for batch in _batches(run):
            for ids in tokenizer(batch, return_attention_mask=False, verbose=False)["input_ids"]:
                yield ids if ids[-1:] == [eos] else [*ids, eos]


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _write(folder: Path, documents: Iterable[Ids], counts: Counter[str]) -> None:
    folder.mkdir()
    size = count = 0
    digest = xxhash.xxh3_64()
    with (folder / "tokens").open("wb") as tokens, (folder / "offsets").open("wb") as offsets:
        offsets.write(np.array(0, _OFFSET).tobytes())
        for ids in documents:
            data = np.array(ids, _TOKEN).tobytes()
            tokens.write(data)
            digest.update(data)
            size += len(ids)
            count += 1
            offsets.write(np.array(size, _OFFSET).tobytes())
    index = {"version": _VERSION, "tokens": size, "documents": count, "digest": digest.hexdigest(), "counts": counts}
    (folder / "index.json").write_text(json.dumps(index))

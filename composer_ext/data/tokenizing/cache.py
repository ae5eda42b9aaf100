"""Tokenize sources once, into the cache. All cores take part, and all machines that share it."""

from __future__ import annotations

import itertools
import logging
import os
import pickle
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import psutil
from tqdm import tqdm

from composer_ext import files
from composer_ext.data.reading.records import Record
from composer_ext.data.reading.sources import Source
from composer_ext.data.tokenizing import shards, token_file, workers
from composer_ext.data.tokenizing.shards import Piece, Position, Shard
from composer_ext.data.tokenizing.token_file import TokenFile
from composer_ext.errors import DataError
from composer_ext.progress import reporting
from composer_ext.storage import checksums, locks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

Ids = list[int] | np.ndarray

BATCH_BYTES = 1 << 16  # Of records, which go to a worker at once.


@dataclass(frozen=True)
class Encoder:
    """How records become documents. A record's documents must depend on that record alone."""

    read: Callable[[Source], Iterable[Record]]
    encode: Callable[[list[Record], Counter[str]], Iterable[Ids]]  # It also counts what it cuts or leaves out.
    settings: Sequence[Any] = ()  # What its tokens depend on, besides the tokenizer.


class Request(NamedTuple):
    sources: list[Source]
    encoder: Encoder


class _Task(NamedTuple):
    shard: Shard
    encoder: Encoder
    result: Path  # The token file that the shard is for.


class _Batch(NamedTuple):
    task: int
    file: int
    records: list[bytes]  # Pickled, which tells their size.
    end: Position


def token_files(requests: Sequence[Request], tokenizer: PreTrainedTokenizerBase) -> list[TokenFile]:
    """Return the documents of each request, in the order of its sources and their records."""
    root, rules = files.cache_folder("tokens"), _describe(tokenizer)
    folders = []
    unfinished: dict[Path, list[_Task]] = {}
    for sources, encoder in requests:
        versions = [(source.name, source.version()) for source in sources]
        folder = root / files.fingerprint([token_file.VERSION, rules, versions, *encoder.settings])
        folders.append(folder)
        if not _is_whole(folder):
            others = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
            log.info("Tokenizing %s%s", sources[0].name, others)
            pieces = files.cache_folder(f"unfinished/{folder.name}")
            unfinished[folder] = [_Task(shard, encoder, folder) for shard in shards.divide(sources, pieces)]

    tasks = [task for of_one_file in unfinished.values() for task in of_one_file]
    with _bar_for(tasks) as bar:
        _tokenize_unclaimed(tasks, bar)
    for task in tasks:
        if not task.shard.is_finished:  # Another machine had it, and may have died.
            log.info("Waiting for another process to tokenize %s", task.shard.sources[0].name)
            with locks.waiting_for(task.shard.folder), _bar_for([task]) as bar:
                _tokenize([task], _batches(0, task, bar))
    for folder, of_one_file in unfinished.items():
        _assemble(folder, [task.shard for task in of_one_file])
    return [TokenFile(folder) for folder in folders]


def _size(sources: Iterable[Source]) -> int:
    return sum(source.size for source in sources)


def _bar_for(tasks: Sequence[_Task]) -> tqdm:
    return reporting("tokenizing", total=sum(_size(task.shard.sources) for task in tasks))


def _bytes_read(source: Source) -> int:
    """Ask the system, which knows for any format and compression."""
    path = os.path.realpath(source.name)
    return max((getattr(file, "position", 0) for file in psutil.Process().open_files() if file.path == path), default=0)


def _describe(tokenizer: PreTrainedTokenizerBase) -> str:
    probe = tokenizer("A probe.")["input_ids"]  # First, since a call resets the padding and truncation in the rules.
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    return files.fingerprint([rules, tokenizer.eos_token_id, probe])


def _is_whole(folder: Path) -> bool:
    """A damaged folder is removed. So from here on, one that exists is whole."""
    if not folder.exists():
        return False
    if checksums.problem(folder) is None:
        return True
    with locks.waiting_for(folder):
        problem = checksums.problem(folder)
        if problem is not None:
            log.warning("The cached tokens are damaged, and are made again. %s", problem)
            files.remove(folder)
    return problem is None


def _tokenize_unclaimed(tasks: Sequence[_Task], bar: tqdm) -> None:
    """Each shard is claimed as the workers come to it, and let go once it is stored."""
    held: list[Shard] = []

    def batches() -> Iterator[_Batch]:
        for number, task in enumerate(tasks):
            for shard in [shard for shard in held if shard.is_finished]:
                held.remove(shard)
                shard.lock.release()
            if task.shard.lock.try_acquire():
                held.append(task.shard)
                yield from _batches(number, task, bar)
            else:
                bar.total -= _size(task.shard.sources)

    try:
        _tokenize(tasks, batches())
    finally:
        for shard in held:
            shard.lock.release()


def _batches(number: int, task: _Task, bar: tqdm) -> Iterator[_Batch]:
    """Read what is left of a shard, whose lock is held."""
    shard = task.shard
    shard.resume()
    if task.result.exists():  # Another machine has assembled it, and removed the pieces.
        shard.position = Position(files=len(shard.sources))
    first_file, done = shard.position
    bar.total -= _size(shard.sources[:first_file])
    if shard.position != Position() and not shard.is_finished:
        log.info("Resuming at record %d of %s", done + 1, shard.sources[first_file].name)
    for file, source in enumerate(shard.sources[first_file:], first_file):
        records: list[bytes] = []
        size, before = 0, bar.n
        for record in itertools.islice(task.encoder.read(source), done, None):
            records.append(_pickled(record))
            size += len(records[-1])
            done += 1
            if size >= BATCH_BYTES:
                bar.update(before + _bytes_read(source) - bar.n)
                yield _Batch(number, file, records, Position(file, done))
                records, size = [], 0
        done = 0
        bar.update(before + source.size - bar.n)
        yield _Batch(number, file, records, Position(file + 1))


def _pickled(record: Record) -> bytes:
    try:
        return pickle.dumps(tuple(record))
    except RecursionError:
        raise DataError(f"{record.where}: this record is nested too deeply.") from None


def _tokenize(tasks: Sequence[_Task], batches: Iterator[_Batch]) -> None:
    def encode(batch: _Batch) -> tuple[int, Piece]:
        counts: Counter[str] = Counter()
        records = [Record(*pickle.loads(record)) for record in batch.records]
        documents = [np.asarray(ids, token_file.TOKEN) for ids in tasks[batch.task].encoder.encode(records, counts)]
        tokens = np.concatenate([np.zeros(0, token_file.TOKEN), *documents])
        lengths = np.array([len(ids) for ids in documents], np.int64)
        return batch.task, Piece(tokens, lengths, counts, {batch.file} if len(tokens) else set(), batch.end)

    is_worth_forking = sum(_size(task.shard.sources) for task in tasks) > 2 * BATCH_BYTES
    with closing(workers.in_order(encode, batches, is_worth_forking)) as results:
        for number, piece in results:
            tasks[number].shard.add(piece)


def _assemble(folder: Path, parts: Sequence[Shard]) -> None:
    counts: Counter[str] = Counter()

    def pieces() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for shard in parts:
            filled: set[int] = set()
            end = Position()
            for piece in shard.pieces():
                counts.update(piece.counts)
                filled |= piece.files
                end = piece.end
                yield piece.tokens, piece.lengths
            if end.files < len(shard.sources):
                raise DataError(f"{shard.folder}: these tokens were damaged just now. Run the same command again.")
            if empty := len(shard.sources) - len(filled):
                counts["empty_files"] += empty

    with locks.waiting_for(folder):
        if not folder.exists():
            with files.atomic(folder) as scratch:
                token_file.write(scratch, pieces(), counts)
                checksums.write(scratch)
        for shard in parts:
            shutil.rmtree(shard.folder, ignore_errors=True)  # Another machine may be clearing it too.

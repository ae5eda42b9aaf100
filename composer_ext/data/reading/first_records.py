"""Read the first records of some data, which finds most mistakes in a moment, and needs no tokenizer."""

import itertools
from collections.abc import Sequence

from composer_ext.data.reading.chats import chat_of, require_pair
from composer_ext.data.reading.records import Record
from composer_ext.data.reading.sources import Domain, Reads
from composer_ext.errors import DataError

_RECORDS = 20  # Of each file.
_FILES = 20  # With any records, for training and for holding out, in each domain.


def check(domains: Sequence[Domain], reads: Reads) -> None:
    for sources in (part for domain in domains for part in (domain.train, domain.held_out) if part):
        filled = 0
        for source in sources:
            chats = reads != "anything" or bool(source.holds_chats())
            records = list(itertools.islice(source.read(chats), _RECORDS))
            has_data = [_has_answer(record, reads) if chats else _has_text(record) for record in records]
            filled += any(has_data) or len(records) == _RECORDS
            if filled == _FILES:
                break
        if not filled:
            raise DataError(f"{sources[0].name}, line 1: there is nothing to train on in it. Fill it or remove it.")


def _has_text(record: Record) -> bool:
    return record.is_tokenized or bool(record.text().strip())


def _has_answer(record: Record, reads: Reads) -> bool:
    chat = chat_of(record)
    if reads == "pairs":
        require_pair(record, chat)
    answers = [turn for turn in chat.turns if turn.is_answer and not (turn.is_context or turn.is_empty)]
    return not chat.is_marked_bad and bool(answers or chat.segments)

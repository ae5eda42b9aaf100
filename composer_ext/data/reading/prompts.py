"""Files of prompts with no answers. They are read with a teacher's answers, and are then chats like any other."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from composer_ext import files
from composer_ext.data.reading.chats import FIELDS, is_prompt, with_answer
from composer_ext.data.reading.records import Record
from composer_ext.data.reading.sources import Domain, Source

# Until the teacher has answered, this is checked, shown and planned for. It is about 250 tokens long.
STAND_IN = " ".join(["The teacher will write this answer."] * 36)
_RECORDS_TO_LOOK_AT = 20


def holds_prompts(source: Source) -> bool:
    first = map(is_prompt, itertools.islice(source.read(chats=True), _RECORDS_TO_LOOK_AT))
    return next(first, False) and all(first)


def number_of(record: Record) -> int:
    """Equal prompts have one answer, wherever they are."""
    return int(files.fingerprint(repr(record.value)), 16)


def unanswered(domains: Sequence[Domain]) -> Iterator[Record]:
    for source in filter(holds_prompts, (each for domain in domains for each in (*domain.train, *domain.held_out))):
        yield from filter(is_prompt, source.read(chats=True))


def answered(domains: Sequence[Domain], answers: Mapping[int, str] | None = None) -> list[Domain]:
    """Give each prompt its answer, by `number_of`. With no `answers`, each gets the `STAND_IN`."""

    def completed(source: Source) -> Source:
        def read(fields: Collection[str]) -> Iterator[Record]:
            for record in source.reader(FIELDS):
                answer = STAND_IN if answers is None else answers.get(number_of(record), "")
                yield with_answer(record, answer) if is_prompt(record) else record

        def version() -> object:
            return [source.version(), STAND_IN if answers is None else files.fingerprint(sorted(answers.items()))]

        return replace(source, reader=read, version=version) if holds_prompts(source) else source

    return [
        replace(domain, train=list(map(completed, domain.train)), held_out=list(map(completed, domain.held_out)))
        for domain in domains
    ]

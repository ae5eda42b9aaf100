"""Tokenize the domains, and divide each into training and held-out samples. A domain may mix text and chats."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from composer_ext.data.reading.sources import Domain, Reads, Source
from composer_ext.data.tokenizing import cache, encoding, examples, text
from composer_ext.data.tokenizing.examples import Examples
from composer_ext.data.tokenizing.samples import StoredSamples, drawn_to_hold_out
from composer_ext.data.tokenizing.text import Windows
from composer_ext.data.tokenizing.token_file import TokenFile
from composer_ext.errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Joined:
    """A domain's windows of text, and then its examples. Most domains have only one of the two."""

    parts: list[StoredSamples]

    @property
    def digest(self) -> str:
        return "+".join(part.file.digest for part in self.parts)

    @property
    def chats(self) -> range:
        """The indices of its examples."""
        return range(sum(len(part) for part in self.parts if isinstance(part, Windows)), len(self))

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, index: int) -> Any:
        for part in self.parts:
            if index < len(part):
                return part[index]
            index -= len(part)
        raise IndexError(index)


@dataclass(frozen=True)
class Answered(Joined):
    answers: Mapping[int, list[int]]  # In place of some examples' last, by their indices.
    are_own: bool  # The student wrote them.
    avoids_repeats: bool

    def __getitem__(self, index: int) -> Any:
        given = super().__getitem__(index)
        if not isinstance(given, examples.Example):
            return given
        example = given.ending_in(self.answers[index], self.are_own) if index in self.answers else given
        return example.avoiding_repeats(given.last_turn()[1].tolist()) if self.avoids_repeats else example


@dataclass(frozen=True)
class TokenizedDomain:
    train: Joined
    held_out: Joined  # It may be empty.
    held_out_also_trained: int  # The documents that are left out of it for that reason.

    @property
    def files(self) -> list[TokenFile]:
        return list({part.file.folder: part.file for part in (*self.train.parts, *self.held_out.parts)}.values())


@dataclass(frozen=True)
class Group:
    """Those of a domain's files that have one use and one kind, and so make one token file."""

    domain: Domain
    is_held_out: bool
    holds_chats: bool
    sources: list[Source]


def groups_of(domains: Sequence[Domain], reads: Reads) -> list[Group]:
    """An empty file goes with the first that is not."""
    groups = []
    for domain in domains:
        for is_held_out, sources in ((False, domain.train), (True, domain.held_out)):
            kinds = [source.holds_chats() if reads == "anything" else True for source in sources]
            usual = next((kind for kind in kinds if kind is not None), False)
            kinds = [usual if kind is None else kind for kind in kinds]
            for holds_chats in sorted(map(bool, set(kinds))):
                members = [source for source, kind in zip(sources, kinds, strict=True) if kind == holds_chats]
                groups.append(Group(domain, is_held_out, holds_chats, members))
    return groups


class _Part(NamedTuple):
    """Some documents of a group's token file."""

    group: Group
    file: TokenFile
    documents: np.ndarray
    is_held_out: bool


def prepare(
    groups: Sequence[Group], tokenizer: PreTrainedTokenizerBase, length: int, seed: int, pairs: bool = False
) -> dict[str, TokenizedDomain]:
    """Tokenize what is not cached, and return the domains by name."""
    stored = zip(groups, _token_files(groups, tokenizer, length, pairs), strict=True)
    parts = [part for group, file in stored for part in _divided(group, file, length, seed)]
    trained = np.concatenate(
        [np.zeros(0, np.uint64), *(part.file.digests()[part.documents] for part in parts if not part.is_held_out)]
    )
    bos = encoding.leading_bos(tokenizer)

    def samples(part: _Part, documents: np.ndarray) -> StoredSamples:
        return Examples(part.file, documents) if part.group.holds_chats else Windows(part.file, documents, length, bos)

    domains = {}
    for name in dict.fromkeys(group.domain.name for group in groups):
        train, held_out, left_out = Joined([]), Joined([]), 0
        for part in (part for part in parts if part.group.domain.name == name):
            if part.is_held_out:
                digests = part.file.digests()[part.documents]
                is_trained = np.isin(digests, trained[np.isin(trained, digests)])
                held_out.parts.append(samples(part, part.documents[~is_trained]))
                left_out += int(is_trained.sum())
            else:
                train.parts.append(samples(part, part.documents))
                _require_a_sequence(part.group, train.parts[-1], length)
        domains[name] = TokenizedDomain(train, held_out, left_out)
    return domains


def _token_files(
    groups: Sequence[Group], tokenizer: PreTrainedTokenizerBase, length: int, pairs: bool
) -> list[TokenFile]:
    def tokenized(with_classes: Collection[str]) -> list[tuple[Group, TokenFile]]:
        def encoder(group: Group) -> cache.Encoder:
            if group.holds_chats:
                return examples.encoder(tokenizer, length, pairs, group.domain.name in with_classes)
            return text.encoder(tokenizer)

        files = cache.token_files([cache.Request(group.sources, encoder(group)) for group in groups], tokenizer)
        return list(zip(groups, files, strict=True))

    # A label of 0 marks a record as bad, unless other records show that the labels name classes.
    stored = tokenized(with_classes=())
    marked, classed = (
        {group.domain.name for group, file in stored if file.counts.get(key)} for key in ("marked_bad", "unused/label")
    )
    return [file for _, file in (tokenized(marked & classed) if marked & classed else stored)]


def _divided(group: Group, file: TokenFile, length: int, seed: int) -> list[_Part]:
    _require_documents(group, file, length)
    documents = records = np.arange(file.documents)
    count = file.documents
    if group.holds_chats:
        ends_a_record = np.diff(file.offsets()) == 0
        documents, records, count = (
            documents[~ends_a_record],
            ends_a_record.cumsum()[~ends_a_record],
            ends_a_record.sum(),
        )
    if group.domain.held_out:
        return [_Part(group, file, documents, group.is_held_out)]
    if count < 2:
        raise DataError(
            f"{group.sources[0].name}: one {'example' if group.holds_chats else 'document'} cannot be split into "
            "training and held-out data.\nAdd more, or put it in a folder beside a file named val*."
        )
    is_drawn = np.isin(records, drawn_to_hold_out(int(count), seed))
    return [_Part(group, file, documents[~is_drawn], False), _Part(group, file, documents[is_drawn], True)]


def _require_documents(group: Group, file: TokenFile, length: int) -> None:
    if file.size:
        return
    where = f"{group.sources[0].name}, line 1"
    if not group.holds_chats:
        raise DataError(f"{where}: there is no text in it. Fill it or remove it.")
    causes = {
        "marked_bad": "are marked bad",
        "empty_prompts": "have no prompt",
        "same_answers": "have two equal answers",
    }
    others = "".join(f", and {file.counts[key]} {cause}" for key, cause in causes.items() if file.counts.get(key))
    raise DataError(
        f"{where}: none of its {file.counts.get('read', 0)} examples has an answer to train on within {length} "
        f"tokens{others}.\nFill it or remove it, or raise max_seq_len."
    )


def _require_a_sequence(group: Group, samples: StoredSamples, length: int) -> None:
    where = f"{group.sources[0].name}: domain {group.domain.name}"
    if isinstance(samples, Windows) and samples.tokens < length:
        raise DataError(
            f"{where} has {samples.tokens} training tokens of text, too few for one sequence of {length}.\n"
            "Add text, or lower max_seq_len."
        )
    if not samples:
        raise DataError(f"{where} has no example within {length} tokens but those held out.\nRaise max_seq_len.")

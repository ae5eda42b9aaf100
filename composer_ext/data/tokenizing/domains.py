"""Tokenize the domains, and divide each into training and held-out samples. A domain may mix text and chats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from composer_ext.data.reading.sources import Domain, Reads, Source
from composer_ext.data.tokenizing import cache, encoding, examples, text
from composer_ext.data.tokenizing.examples import Examples
from composer_ext.data.tokenizing.samples import StoredSamples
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

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, index: int) -> Any:
        for part in self.parts:
            if index < len(part):
                return part[index]
            index -= len(part)
        raise IndexError(index)


@dataclass(frozen=True)
class TokenizedDomain:
    train: Joined
    held_out: Joined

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


def prepare(
    groups: Sequence[Group], tokenizer: PreTrainedTokenizerBase, length: int, seed: int, pairs: bool = False
) -> dict[str, TokenizedDomain]:
    """Tokenize what is not cached, and return the domains by name."""
    requests = [
        cache.Request(
            group.sources,
            examples.encoder(tokenizer, length, pairs) if group.holds_chats else text.encoder(tokenizer),
        )
        for group in groups
    ]
    bos = encoding.leading_bos(tokenizer)
    stored = list(zip(groups, cache.token_files(requests, tokenizer), strict=True))
    domains = {group.domain.name: group.domain for group in groups}
    return {
        name: _divided(domain, [(group, file) for group, file in stored if group.domain is domain], length, seed, bos)
        for name, domain in domains.items()
    }


def _divided(
    domain: Domain, stored: list[tuple[Group, TokenFile]], length: int, seed: int, bos: int | None
) -> TokenizedDomain:
    result = TokenizedDomain(Joined([]), Joined([]))
    for group, file in stored:
        _require_documents(group, file, length)
        if domain.held_out:
            samples = Examples(file) if group.holds_chats else Windows(file, length, bos=bos)
            (result.held_out if group.is_held_out else result.train).parts.append(samples)
        else:
            train, held_out = _split(group, file, length, seed, bos)
            result.train.parts.append(train)
            result.held_out.parts.append(held_out)
    for use, joined, sources in (
        ("training", result.train, domain.train),
        ("held-out", result.held_out, domain.held_out or domain.train),
    ):
        for part in joined.parts:
            if isinstance(part, Windows) and not part:
                raise DataError(
                    f"{sources[0].name}: domain {domain.name} has {part.tokens} {use} tokens of text, "
                    f"too few for one sequence of {length}.\nAdd text, or lower max_seq_len."
                )
    return result


def _require_documents(group: Group, file: TokenFile, length: int) -> None:
    if file.documents:
        return
    where = f"{group.sources[0].name}, line 1"
    if not group.holds_chats:
        raise DataError(f"{where}: there is no text in it. Fill it or remove it.")
    bad = f", and {file.counts['marked_bad']} are marked bad" if file.counts.get("marked_bad") else ""
    raise DataError(
        f"{where}: none of its {file.counts.get('read', 0)} examples has an answer to train on within {length} "
        f"tokens{bad}.\nFill it or remove it, or raise max_seq_len."
    )


def _split(
    group: Group, file: TokenFile, length: int, seed: int, bos: int | None
) -> tuple[StoredSamples, StoredSamples]:
    name = group.sources[0].name
    if group.holds_chats:
        train, held_out = examples.split(file, seed)
        if not (train and held_out):
            raise DataError(f"{name}: one example cannot be split into training and held-out data.")
        return train, held_out
    if file.documents < 2:
        raise DataError(
            f"{name}: one document cannot be split into training and held-out data.\n"
            "Add more documents, or put it in a folder beside a file named val*."
        )
    train_spans, held_out_spans = text.split(file, length, seed)
    return Windows(file, length, train_spans, bos), Windows(file, length, held_out_spans, bos)

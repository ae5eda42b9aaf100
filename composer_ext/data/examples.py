"""Fine-tuning examples as tokens: one document of the token cache each, with its answers marked."""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from composer_ext.data import long_text, tokens
from composer_ext.data.chats import Messages, chat_of
from composer_ext.data.sources import Domain, Source
from composer_ext.errors import DataError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

# For templates that write the date, so that a run that is resumed tomorrow gets the same tokens. Llama 3.1's default.
TEMPLATE_DATE = "26 Jul 2024"
# For a tokenizer with no chat template. It is saved with the result, so generation formats prompts as training did.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt else '' }}"
)
# A stored token is its id, plus one of these flags if it is part of an answer or of a rejected answer.
_ANSWER = 1 << 31
_REJECTED = 1 << 30
_CHARACTERS_PER_TOKEN = 32  # Far more than any text averages.
_MOST_MESSAGES = 10_000  # The template is applied anew for each answer, to all that comes before it.


class Example(NamedTuple):
    ids: np.ndarray
    is_answer: np.ndarray
    rejected: np.ndarray  # The tokens of a worse last answer, if the file has one.

    @classmethod
    def of(cls, prompt: np.ndarray, answer: np.ndarray) -> Example:
        ids = np.concatenate([prompt, answer]).astype(np.int64)
        return cls(ids, is_answer=np.arange(len(ids)) >= len(prompt), rejected=np.zeros(0, np.int64))

    def last_turn(self) -> tuple[np.ndarray, np.ndarray]:
        """Return all that comes before the last answer, and that answer."""
        start = np.flatnonzero(~self.is_answer)[-1] + 1
        return self.ids[:start], self.ids[start:]


class Examples:
    """The documents of a token file: all of them, `only` some, or all but the `excluded`. Both arrays are sorted."""

    def __init__(
        self, file: tokens.TokenFile, *, only: np.ndarray | None = None, excluded: np.ndarray | None = None
    ) -> None:
        self.file = file
        self._only = only
        self._excluded = np.zeros(0, int) if excluded is None else excluded
        # For each excluded document, how many documents before it are kept.
        self._kept_before = self._excluded - np.arange(len(self._excluded))

    def __len__(self) -> int:
        if self._only is not None:
            return len(self._only)
        return self.file.documents - len(self._excluded)

    def __getitem__(self, index: int) -> Example:
        if self._only is not None:
            document = self._only[index]
        else:
            skipped = np.searchsorted(self._kept_before, index, "right")
            document = index + skipped
        start, stop = self.file.span(int(document))
        stored = self.file.read(start, stop - start).astype(np.int64)
        ids = stored & ~(_ANSWER | _REJECTED)
        is_answer = (stored & _ANSWER) != 0
        is_rejected = (stored & _REJECTED) != 0
        return Example(ids[~is_rejected], is_answer[~is_rejected], rejected=ids[is_rejected])


def ensure_template(tokenizer: PreTrainedTokenizerBase) -> None:
    if not tokenizer.chat_template:
        log.info("The tokenizer has no chat template, so turns are headed '### User:' and '### Assistant:'.")
        prefix = "" if tokens.leading_bos(tokenizer) is None else "{{ bos_token }}"
        tokenizer.chat_template = prefix + PLAIN_TEMPLATE


def closing_tokens(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Return the tokens at which a generated answer ends: the one that closes a real answer, and the end of text."""
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    flagged = _flagged(messages, tokenizer, _special_tokens(tokenizer), "tokenizer")
    end_of_answer = flagged[-1] - _ANSWER
    return {tokenizer.eos_token_id, end_of_answer}


def _special_tokens(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    return {tokenizer.eos_token_id, *(id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special)}


def prepare(domain: Domain, tokenizer: PreTrainedTokenizerBase, length: int, seed: int) -> tokens.TokenizedDomain:
    """Tokenize a domain unless it is cached, and divide it into training and held-out examples."""

    def cached(sources: list[Source]) -> tokens.TokenFile:
        return tokens.cached(
            sources,
            tokenizer,
            lambda source, counts: _documents(source, tokenizer, length, counts),
            ["examples", length, tokenizer.chat_template],
        )

    file = cached(domain.train)
    if domain.held_out:
        return tokens.TokenizedDomain(Examples(file), Examples(cached(domain.held_out)))
    if file.documents < 2:
        raise DataError(f"{domain.train[0].name}: one example cannot be split into training and held-out data.")
    count = int(np.ceil(tokens.HELD_OUT_SHARE * file.documents))
    held_out = np.sort(tokens.held_out_candidates(file, seed)[:count])
    return tokens.TokenizedDomain(Examples(file, excluded=held_out), Examples(file, only=held_out))


def _documents(
    source: Source, tokenizer: PreTrainedTokenizerBase, length: int, counts: Counter[str]
) -> Iterator[tokens.Ids]:
    before = counts.copy()
    closers = _special_tokens(tokenizer)
    for record in source.read():
        messages, rejected = chat_of(record)
        counts["read"] += 1
        if not messages or not messages[-1]["content"].strip():
            counts["dropped"] += 1
            continue
        if len(messages) > _MOST_MESSAGES:
            raise DataError(f"{record.where}: this conversation has over {_MOST_MESSAGES:,} messages. Split it.")
        whole = _flagged(_shortened(messages, length), tokenizer, closers, record.where)
        ids = whole[:length]
        while ids and not _is_answer(ids[-1]):
            ids.pop()
        if not ids:
            counts["dropped"] += 1
            continue
        truncated = len(ids) < len(whole)
        start = _start_of_last_answer(ids)
        if rejected is not None and start == _start_of_last_answer(whole):
            other = [*messages[:-1], {"role": "assistant", "content": rejected}]
            worse = _flagged(_shortened(other, length), tokenizer, closers, record.where)
            ids += [id_ - _ANSWER + _REJECTED for id_ in worse[start:length]]
            truncated = truncated or len(worse) > length
        counts["truncated"] += 1 if truncated else 0  # Adding 0 still puts the key in the stored counts.
        yield ids
    in_source = counts - before
    if in_source["read"] == in_source["dropped"]:
        raise DataError(
            f"{source.name}, line 1: none of its {in_source['read']} examples has an answer within {length} tokens.\n"
            "Fill it or remove it, or raise max_seq_len."
        )


def _shortened(messages: Messages, length: int) -> Messages:
    """Cut away text that lies far beyond the first `length` tokens. Tokenizing takes 200 bytes a character."""
    left = max(long_text.WINDOW, _CHARACTERS_PER_TOKEN * length)
    shortened = []
    for message in messages:
        content = message["content"][: max(left, _CHARACTERS_PER_TOKEN)]
        shortened.append({**message, "content": content})
        left -= len(content)
    return shortened


def _is_answer(flagged_id: int) -> bool:
    return flagged_id >= _ANSWER


def _start_of_last_answer(flagged: list[int]) -> int:
    return max(position for position, id_ in enumerate(flagged) if not _is_answer(id_)) + 1


def _turns(messages: Messages, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, list[int]]]:
    """Return the tokens of each answer, as `labels`, and of all between it and the one before, as `input_ids`."""
    render = partial(tokenizer.apply_chat_template, tokenize=False, date_string=TEMPLATE_DATE)
    answers = [position for position, message in enumerate(messages) if message["role"] == "assistant"]
    texts = [(render(messages[:end], add_generation_prompt=True), render(messages[: end + 1])) for end in answers]
    in_order = itertools.pairwise(text for pair in texts for text in pair)
    if not all(longer.startswith(shorter) for shorter, longer in in_order):
        # The template rewrites an answer once another follows it, as Qwen3's does. Only the last can be trained on.
        texts = texts[-1:]
    turns, before = [], ""
    for prompt, whole in texts:
        if not whole.startswith(prompt):
            raise ValueError("its template writes a prompt in two ways. Set tokenizer.kwargs.chat_template.")
        turns.append(tokenizer(text=prompt[len(before) :], text_target=whole[len(prompt) :], add_special_tokens=False))
        before = whole
    return turns


def _flagged(messages: Messages, tokenizer: PreTrainedTokenizerBase, closers: set[int], where: str) -> list[int]:
    """Return a conversation's tokens, with `_ANSWER` added to those of its answers.

    An answer includes the token that closes it, one of `closers`, so that a model learns to stop.
    """
    try:
        turns = _turns(messages, tokenizer)
    except Exception as error:  # A template can raise anything.
        raise DataError(f"{where}: this conversation cannot be formatted: {first_line(error):.300}") from error
    flagged: list[int] = []
    for turn in turns:
        answer = turn["labels"]
        end = max((position + 1 for position, id_ in enumerate(answer) if id_ in closers), default=0)
        if end == 0 or tokenizer.decode(answer[end:]).strip():  # The template closes no turn.
            answer = [*answer, tokenizer.eos_token_id]
            end = len(answer)
        flagged += turn["input_ids"]
        flagged += [id_ + _ANSWER for id_ in answer[:end]]
        flagged += answer[end:]
    while not _is_answer(flagged[-1]):
        flagged.pop()
    return flagged

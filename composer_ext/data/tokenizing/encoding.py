"""Call a tokenizer."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def encode(texts: list[str], tokenizer: PreTrainedTokenizerBase, add_special_tokens: bool) -> list[list[int]]:
    """Return the ids that `tokenizer(texts)` does. That call also works out offsets and masks, which takes long."""
    backend = tokenizer.backend_tokenizer if tokenizer.is_fast else None
    # The tokenizer's own call sets these on its backend, so only the first call goes the long way.
    if (
        backend is None
        or backend.truncation
        or backend.padding
        or backend.encode_special_tokens != tokenizer.split_special_tokens
    ):
        return list(tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])
    return [encoded.ids for encoded in backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]


def readable(ids: Iterable[int], tokenizer: PreTrainedTokenizerBase) -> str:
    """Decode without the special tokens. A space stands in for those between two words, as after a chat's role."""

    def is_special(token: int) -> bool:
        return bool(tokenizer.decode([token]) != tokenizer.decode([token], skip_special_tokens=True))

    text = ""
    for part in (tokenizer.decode(list(run)) for special, run in itertools.groupby(ids, is_special) if not special):
        text += f" {part}" if text[-1:].strip() and part[:1].strip() else part
    return text


def leading_bos(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the BOS token if the tokenizer puts one before every text. Its model has then never seen text without."""
    return tokenizer.bos_token_id if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else None

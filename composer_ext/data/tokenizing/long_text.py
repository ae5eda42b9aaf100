"""Tokenize a very long document a window at a time, to the same tokens. Whole, it takes 200 bytes a character."""

from __future__ import annotations

import bisect
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

WINDOW = 1 << 18  # Characters.
_CONTEXT = 256  # Tokens. Those this near to a window's edge may depend on the text beyond it, so they are not used.


class _Window(NamedTuple):
    ids: list[int]
    ends: list[int]  # Where each token ends, in the whole text.


def tokenize(text: str, tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """It needs a fast tokenizer, which says where each token lies."""

    def window_from(start: int) -> _Window:
        encoded = tokenizer(
            text[start : start + WINDOW],
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        return _Window(encoded["input_ids"], [start + end for _, end in encoded["offset_mapping"]])

    before, after = _special_tokens(tokenizer)
    parts = [before]
    start = done = 0  # The tokens that end at or before `done` are in `parts`.
    while True:
        ids, ends = window_from(start)
        if start < done and done not in ends:  # The windows disagree, as within one endless word. Cut the text there.
            start = done
            continue
        first = bisect.bisect_right(ends, done) if start < done else 0
        if start + WINDOW >= len(text):
            return np.concatenate([np.array(part, np.uint32) for part in (*parts, ids[first:], after)])
        if len(ids) - first <= 2 * _CONTEXT:  # The tokenizer drops most of this text, so there is nothing to align.
            parts.append(ids[first:])
            start = done = start + WINDOW
            continue
        start, done = ends[-2 * _CONTEXT], ends[-_CONTEXT]
        parts.append(np.array(ids[first : bisect.bisect_right(ends, done)], np.uint32))


def _special_tokens(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int] | np.ndarray, list[int]]:
    """Return what the tokenizer puts before a text, and after it."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    own = [position for position, is_special in enumerate(probe["special_tokens_mask"]) if not is_special]
    return probe["input_ids"][: own[0]], probe["input_ids"][own[-1] + 1 :]

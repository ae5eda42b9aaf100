"""Keep some of a BPE tokenizer's tokens, and their rows of a model's tables. Any text still encodes.

A tokenizer here is the contents of tokenizer.json, and `kept` lists the source's ids in their order.
"""

import copy
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from composer_ext.errors import ConfigError

KEY = "prune.target.vocab_size"
_STEP = 64  # `auto` fills up to a multiple of it.
# `auto` leaves out a token that is rarer, or that only one sample has. So training meets split words, as new text will.
_RAREST = 1e-6
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_NAMES_TOKENS = re.compile(r"token_(ids?|index)$|^(begin_)?suppress_tokens$")


def _merges(tokenizer: Mapping[str, Any]) -> list[tuple[str, str]]:
    pairs = (each.split(" ") if isinstance(each, str) else each for each in tokenizer["model"]["merges"])
    return [(left, right) for left, right in pairs]


def needed(tokenizer: Mapping[str, Any] | None, config: Mapping[str, Any]) -> set[int]:
    """Return the bytes, the added tokens, and those that the model's config names."""
    model = tokenizer["model"] if tokenizer else {}
    if tokenizer is None or "merges" not in model or model.get("continuing_subword_prefix"):
        raise ConfigError(f"{KEY}: only a BPE tokenizer with a tokenizer.json can be trimmed. Remove this key.")
    if model.get("byte_fallback"):
        ids = {
            id_
            for text, id_ in model["vocab"].items()
            if _BYTE.fullmatch(text) or text in ("▁", model.get("unk_token"))
        }
    else:
        ids = {id_ for text, id_ in model["vocab"].items() if len(text) == 1 or text == model.get("unk_token")}
    ids |= {token["id"] for token in tokenizer["added_tokens"]}
    return ids | (set(_named_tokens(config)) & set(model["vocab"].values()))


def choose(tokenizer: Mapping[str, Any], needed: set[int], counts: Sequence[int], size: int | str) -> list[int]:
    """Take the data's tokens from the commonest on, each with those that its merges pass through. Then others."""
    ids, ranks = tokenizer["model"]["vocab"], {pair: rank for rank, pair in enumerate(_merges(tokenizer))}
    texts, kept = {id_: text for text, id_ in ids.items()}, set(needed)
    fewest = max(2, _RAREST * sum(counts))
    most = size if isinstance(size, int) else None
    for token in sorted(texts, key=lambda id_: (-counts[id_], id_)):
        if most is None and counts[token] < fewest:
            most = -(-len(kept) // _STEP) * _STEP
        if len(kept) == most:
            break
        if token not in kept:
            new = {token, *(ids[text] for text in _on_the_way(texts[token], ranks) if text in ids)} - kept
            kept |= new if most is None or len(kept) + len(new) <= most else set()
    return sorted(kept)


def _on_the_way(text: str, ranks: Mapping[tuple[str, str], int]) -> Iterator[str]:
    pieces = list(text)
    yield from pieces
    while found := [(ranks[pair], place) for place, pair in enumerate(itertools.pairwise(pieces)) if pair in ranks]:
        _, place = min(found)
        pieces[place : place + 2] = [pieces[place] + pieces[place + 1]]
        yield pieces[place]


def lost_merges(tokenizer: Mapping[str, Any], words: Mapping[str, int]) -> list[tuple[int, int]]:
    """Return the pairs of kept `words`, by their new ids, that no longer merge."""
    pairs = (pair for pair in _merges(tokenizer) if "".join(pair) not in words)
    return [(words[left], words[right]) for left, right in pairs if left in words and right in words]


def trimmed_tokenizer(tokenizer: Mapping[str, Any], kept: Sequence[int]) -> dict[str, Any]:
    new_ids = {old: new for new, old in enumerate(kept)}
    words = {text: new_ids[id_] for text, id_ in tokenizer["model"]["vocab"].items() if id_ in new_ids}
    merges = [list(pair) for pair in _merges(tokenizer) if all(text in words for text in (*pair, "".join(pair)))]
    processor = copy.deepcopy(tokenizer.get("post_processor"))
    for each in processor.get("processors", [processor]) if processor else ():
        for token in each.get("special_tokens", {}).values():
            token["ids"] = [new_ids[id_] for id_ in token["ids"]]
    return {
        **tokenizer,
        "added_tokens": [{**token, "id": new_ids[token["id"]]} for token in tokenizer["added_tokens"]],
        "model": {**tokenizer["model"], "vocab": words, "merges": merges},
        "post_processor": processor,
        "padding": None,
    }


def _named_tokens(settings: Mapping[str, Any]) -> Iterator[int]:
    for key, value in settings.items():
        if key == "text_config" and value:
            yield from _named_tokens(value)
        elif _NAMES_TOKENS.search(key) and value is not None:
            yield from value if isinstance(value, list) else [value]


def changed_settings(settings: Mapping[str, Any], kept: Sequence[int]) -> dict[str, Any]:
    """Return what changes in a config or a generation config, apart from its `text_config`."""
    new_ids = {old: new for new, old in enumerate(kept)}
    changes: dict[str, Any] = {}
    for key, value in settings.items():
        if key.startswith("vocab_size") and value:
            changes[key] = len(kept)
        elif _NAMES_TOKENS.search(key) and isinstance(value, list):
            changes[key] = [new_ids[id_] for id_ in value if id_ in new_ids]
        elif _NAMES_TOKENS.search(key) and value is not None and value >= 0:
            changes[key] = new_ids.get(value, len(kept) if settings.get("text_config") else None)
    return changes


def trimmed_config(config: Mapping[str, Any], kept: Sequence[int]) -> dict[str, Any]:
    inner = {"text_config": trimmed_config(config["text_config"], kept)} if config.get("text_config") else {}
    return {**config, **changed_settings(config, kept), **inner}

"""A tokenizer as llama.cpp reads it, from its tokenizer.json alone."""

import json
import re
from collections.abc import Sequence
from typing import Any

import gguf
from gguf import TokenType

from composer_ext.models import llama_cpp

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, rows: int, stops: Sequence[int]) -> None:
    """`rows` are those of the embedding. Generation ends at any of `stops`, of which a file can name three."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    splitter, ids = llama_cpp.splitter_of(rules), rules["model"]["vocab"]
    is_sentencepiece = splitter == llama_cpp.SENTENCEPIECE
    texts, types = [f"[PAD{id_}]" for id_ in range(rows)], [TokenType.UNUSED] * rows
    for text, id_ in ids.items():
        texts[id_], types[id_] = (
            text,
            TokenType.BYTE if is_sentencepiece and _BYTE.fullmatch(text) else TokenType.NORMAL,
        )
    for token in rules["added_tokens"]:
        text = token["content"] if token["special"] or not is_sentencepiece else token["content"].replace("▁", " ")
        texts[token["id"]], types[token["id"]] = text, TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED

    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    writer.add_tokenizer_pre(str(splitter))
    writer.add_token_list(texts)
    writer.add_token_types(types)
    if is_sentencepiece:  # It merges whichever neighbours make the token with the highest score.
        scores = [-1e9] * rows
        for rank, pair in reversed(list(enumerate(rules["model"]["merges"]))):
            scores[ids["".join(pair)]] = -float(rank)
        writer.add_token_scores(scores)
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    else:
        writer.add_token_merges([" ".join(pair) for pair in rules["model"]["merges"]] or ["  "])
    _add_special_tokens(writer, tokenizer, stops)


def adds_bos(tokenizer: Any) -> bool:
    return bool(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)


def _add_special_tokens(writer: gguf.GGUFWriter, tokenizer: Any, stops: Sequence[int]) -> None:
    """A template's `eos_token` is the first stop."""
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(adders, dict.fromkeys([tokenizer.eos_token_id, *stops]), strict=False):
        add(token)
    writer.add_bos_token_id(tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    for add, token in (
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
    ):
        if token is not None:
            add(token)
    writer.add_add_bos_token(adds_bos(tokenizer))
    writer.add_add_eos_token(False)
    if template := tokenizer.chat_template:
        named = isinstance(template, dict)
        writer.add_chat_template(
            [{"name": name, "template": text} for name, text in template.items()] if named else template
        )

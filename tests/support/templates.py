"""Tokenizers with a chat's special tokens, and a reading of the rule that needs nothing but stock transformers."""

import functools

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.models import documents

TAGS = ["<eos>", "<system>", "<user>", "<assistant>", "<tool>", "<start>", "<end>", "<wait>", "<call>", "</call>"]
KINDS = ("bytes", "metaspace first", "metaspace always")


@functools.cache
def _trained(kind):
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        scheme = {"prepend_scheme": kind.split()[1]}
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(**scheme), decoders.Metaspace(**scheme)
        alphabet = [*map(chr, range(33, 127)), "\n"]
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=TAGS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*documents("pets", 50), *["\n\nthe\nthe cat:\n\n"] * 200], trainer)
    return tokenizer.to_str()


def chat_tokenizer(template, kind="bytes"):
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(kind)),
        eos_token="<eos>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )


def exchanges(example):
    """Yield the tokens before each answer, and the answer's."""
    edges = np.flatnonzero(np.diff(example.is_answer, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2):
        yield example.ids[:start].tolist(), example.ids[start:stop].tolist()


def prompt_ids(tokenizer, messages, **options):
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    return tokenizer(text, add_special_tokens=False)["input_ids"]

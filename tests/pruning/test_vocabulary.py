"""A trimmed tokenizer encodes any text, and the data as before."""

import copy
import json
import random

import numpy as np
import pytest
import torch

from composer_ext import stack
from composer_ext.loading import trimming
from composer_ext.models.llama_cpp import SENTENCEPIECE
from composer_ext.pruning import vocabulary
from tests.support.llama_cpp import TEXTS, tokenizer_like
from tests.support.models import VOCABULARY, documents, tiny_model
from tests.support.recent import recent_model


def trimmed(name, size):
    tokenizer, data = tokenizer_like(name), documents("pets", 30)
    tokenizer.other_files = {"tokenizer.model": b"stale"}
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    counts = np.bincount([id_ for ids in tokenizer(2 * data)["input_ids"] for id_ in ids], minlength=len(tokenizer))
    kept = vocabulary.choose(rules, vocabulary.needed(rules, {}), counts.tolist(), size)
    return tokenizer, trimming.trim_tokenizer(tokenizer, kept), kept, data


@pytest.mark.parametrize("name", [SENTENCEPIECE, "smollm", "llama-bpe"])
@pytest.mark.parametrize("size", ["auto", 270, 324])
def test_any_text_still_encodes(name, size):
    source, tokenizer, kept, data = trimmed(name, size)
    assert len(tokenizer) == len(kept) < len(source) and size in ("auto", len(kept)) and not tokenizer.other_files
    assert kept[tokenizer.eos_token_id] == source.eos_token_id
    rng = random.Random(0)
    for text in [*TEXTS, *("".join(rng.choices("the cat 12\n猫🦉é", k=20)) for _ in range(50))]:
        assert tokenizer.decode(tokenizer(text)["input_ids"], skip_special_tokens=True) == text
    if size != 270:
        for text in data:
            assert [kept[id_] for id_ in tokenizer(text)["input_ids"]] == source(text)["input_ids"]


def test_a_sample_is_given_back_in_the_sources_tokens():
    source, tokenizer, _, data = trimmed("smollm", 262)
    sample = np.array([tokenizer.eos_token_id, *tokenizer(data[0])["input_ids"]])
    example = trimming.Retokenized([sample], tokenizer, source)[0]
    assert example.ids.tolist() == [source.eos_token_id, *source(data[0])["input_ids"]] and len(example.ids) < len(
        sample
    )
    assert example.is_answer.tolist() == [False] + [True] * (len(example.ids) - 1)


@pytest.mark.parametrize("name", ["llama", "phi", "gpt2", *["gemma4"] * stack.IS_CURRENT])
def test_a_trimmed_model_gives_the_sources_logits_for_the_tokens_that_stay(name):
    source = recent_model(name) if name == "gemma4" else tiny_model(name, eos_token_id=VOCABULARY - 1).eval()
    kept, model = [0, *range(100, VOCABULARY)], copy.deepcopy(source)
    trimming.trim_model(model, kept)
    ids = torch.arange(1, 20)[None]
    torch.testing.assert_close(model(input_ids=ids).logits, source(input_ids=torch.tensor(kept)[ids]).logits[..., kept])
    assert kept[model.generation_config.eos_token_id] == source.generation_config.eos_token_id

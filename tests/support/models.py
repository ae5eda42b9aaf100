"""Tiny stock models, a tokenizer and a corpus, all made on the spot."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from composer_ext.models.families import FAMILIES

VOCABULARY = 300
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "intermediate_size": 48,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
}
# What else to turn on in a family's tiny model. A family needs no line here.
_GEMMA = {"pad_token_id": None, "sliding_window": 8, "num_hidden_layers": 4, "query_pre_attn_scalar": 8}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.3, "logits_scaling": 2.0}
_OPTIONS = {
    "llama": {"tie_word_embeddings": True, "rope_theta": 5000.0},
    "mistral": {"sliding_window": 8},
    "gemma2": {**_GEMMA, "final_logit_softcapping": 3.0},
    "gemma3_text": {**_GEMMA, "sliding_window_pattern": 3},
    "phi3": {"partial_rotary_factor": 0.5},
    "olmo3": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "smollm3": {"no_rope_layers": [1, 0, 1], "bos_token_id": 0, "eos_token_id": 0},
    "granite": _GRANITE,
    "granitemoe": {**_GRANITE, "tie_word_embeddings": True},
}
# Those that the installed transformers has, and that can be cut on every axis. `recent.py` has the others.
KNOWN_FAMILIES = {
    name: family for name, family in FAMILIES.items() if name in transformers.CONFIG_MAPPING and not family.is_surveyed
}


def tiny_sizes(name):
    """Return sizes that use what the family's entry says it can do."""
    sizes, family = dict(SIZES), FAMILIES.get(name)
    if family is not None and family.grouped_queries:
        sizes["num_key_value_heads"] = 2
    if family is not None and family.derived_head_dim is True:
        sizes["num_attention_heads"] = 4
    elif family is not None:
        sizes["head_dim"] = 8
    if family is not None and family.experts:
        sizes |= {family.experts.count: 6, family.experts.width: 48, "num_experts_per_tok": 2}
    if transformers.AutoConfig.for_model(name).pad_token_id not in (None, *range(VOCABULARY)):
        sizes["pad_token_id"] = None
    return {**sizes, **_OPTIONS.get(name, {})}


def tiny_model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **{**tiny_sizes(family), **changes})
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # Norms of one and biases of zero would hide a wrong slice.
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def token_ids(rows=4, length=16, seed=0):
    return torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def documents(domain, count, seed=0):
    rng = random.Random(f"{domain}{seed}")
    if domain == "sums":
        pairs = [[(rng.randrange(30), rng.randrange(30)) for _ in range(6)] for _ in range(count)]
        return [" ".join(f"{a} + {b} = {a + b}." for a, b in row) for row in pairs]
    parts = (["the cat", "a dog", "my owl"], ["sees", "likes", "chases"], ["the ball.", "a tree.", "the moon."])
    return [" ".join(rng.choice(words) for _ in range(6) for words in parts) for _ in range(count)]


def tiny_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<eos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(documents("pets", 50) + documents("sums", 50), trainer)
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<eos>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )


def save_model(folder, family="llama", **changes):
    model = tiny_model(family, **changes)
    model.generation_config.update(do_sample=True, temperature=0.7)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def write_jsonl(path, texts):
    return write_records(path, [{"text": text} for text in texts])


def save_corpus(folder):
    for domain in ("pets", "sums"):
        write_jsonl(folder / domain / "train.jsonl", documents(domain, 100))
        write_jsonl(folder / domain / "val.jsonl", documents(domain, 10, seed=1))
    return folder


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def questions(count, seed=0):
    """Prompts and responses of many lengths."""
    rng = random.Random(seed)
    sums = [[rng.randrange(20) for _ in range(rng.randint(2, 4))] for _ in range(count)]
    return [
        {"prompt": " + ".join(map(str, terms)), "response": f"{sum(terms)}.{' the cat' * (terms[0] % 4)}"}
        for terms in sums
    ]


def largest_difference(first, second):
    """Weights that cannot be compared fail the test, whichever way it bounds the result."""
    assert first and first.keys() == second.keys()
    differences = []
    for name in first:
        assert first[name].shape == second[name].shape, name
        assert first[name].isfinite().all() and second[name].isfinite().all(), f"{name} is not finite"
        differences.append(float((first[name].detach().double() - second[name].detach().double()).abs().max()))
    return max(differences)

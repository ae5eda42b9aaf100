"""The models and tokenizers that llama.cpp computes as transformers does, and its names for them."""

from collections.abc import Mapping
from typing import Any

from composer_ext.models import serving
from composer_ext.models.architecture import Architecture

# By `model_type`.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **{name: name for name in ("qwen2", "qwen3", "gemma2", "phi3", "granite", "granitemoe")},
    "ministral3": "mistral3",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
}
# What llama.cpp takes for granted: the values that a key may have, besides None.
_OF_ALL: dict[str, tuple[Any, ...]] = {"mlp_only_layers": ([],), "decoder_sparse_step": (1,)}
_OF_GEMMA = {"hidden_activation": ("gelu_pytorch_tanh",), "attention_bias": (False,)}
_ASSUMED: dict[str, dict[str, tuple[Any, ...]]] = {
    "gemma2": {**_OF_GEMMA, "tie_word_embeddings": (True,)},
    "gemma3": _OF_GEMMA,
    "gemma4": _OF_GEMMA,
    "qwen3": {"attention_bias": (False,)},
    "qwen3moe": {"attention_bias": (False,)},
}
_RENORMALISES = {"qwen2moe": False, "qwen3moe": True}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _MARKS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_LLAMA_3 = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+%s|{_LEAD}{_UPPER}+{_LOWER}*%s"
# By the pattern that splits a text, and by whether a piece that is a token skips the merges.
_SPLITTERS = {
    (_LLAMA_3, True): "llama-bpe",
    (_LLAMA_3, False): "dbrx",
    (_LLAMA_3.replace("{1,3}", ""), False): "qwen2",
    (
        rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
        False,
    ): "qwen35",
    (_CASED % ("", "") + rf"|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}", True): "tekken",
    (_CASED % ((f"{_CONTRACTIONS}?",) * 2) + rf"|\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|{_SPACES}", False): "gpt-4o",
    ("bytes", False): "gpt-2",
    ("digits bytes", False): "smollm",
}
SENTENCEPIECE = "default"


def architecture_of(model: Architecture) -> str:
    return ARCHITECTURES[model.config["model_type"]]


def rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of the layers that attend to all tokens, in either spelling."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = {"rope_theta": config.get("rope_theta"), **rope.get("full_attention", rope)}
    return {**rope, "rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def problem(model: Architecture, tokenizer: Mapping[str, Any] | None) -> str | None:
    """`tokenizer` is the contents of tokenizer.json."""
    config, name, rope = model.config, architecture_of(model), rope_of(model.config)
    assumed = {**_OF_ALL, **_ASSUMED.get(name, {}), **({} if "gemma" in name else {"hidden_act": ("silu",)})}
    for key, values in assumed.items():
        if config.get(key) is not None and config[key] not in values:
            return f"llama.cpp cannot compute this model with {key}={config[key]}"
    if name in _RENORMALISES and bool(config.get("norm_topk_prob")) != _RENORMALISES[name]:
        return "llama.cpp weighs this family's experts otherwise than its norm_topk_prob says"
    if rope["rope_type"] not in _ROPE_TYPES or rope.get("attention_factor") or rope.get("truncate") is False:
        return f"llama.cpp cannot compute this model's {rope['rope_type']} RoPE"
    if model.family.window_period != 1 and model.shape.window_period == 1:
        return "llama.cpp needs the kinds of its layers to come in a regular order"
    if splitter_of(tokenizer) is None:
        return "llama.cpp has no rules for this tokenizer" if tokenizer else "it has no tokenizer.json"
    return next(iter(serving.problems(model).values()), None)


def splitter_of(tokenizer: Mapping[str, Any] | None) -> str | None:
    """Return llama.cpp's name for the rules that come before the merges. It goes by those, and not by the tokens."""
    if tokenizer is None or tokenizer["model"].get("type", "BPE") != "BPE":
        return None
    if tokenizer["model"].get("byte_fallback"):
        return SENTENCEPIECE if all(f"<0x{byte:02X}>" in tokenizer["model"]["vocab"] for byte in range(256)) else None
    whole = tokenizer.get("pre_tokenizer") or {}
    rules = whole.get("pretokenizers", [whole])
    changes_text = (tokenizer.get("normalizer") or {}).get("type") not in (None, "NFC")
    if changes_text or rules[-1].get("type") != "ByteLevel" or rules[-1].get("add_prefix_space"):
        return None
    patterns = [
        "digits" if rule.get("individual_digits") else rule.get("pattern", {}).get("Regex") for rule in rules[:-1]
    ]
    pattern = " ".join([*map(str, patterns), *["bytes"] * rules[-1].get("use_regex", True)])
    return _SPLITTERS.get((pattern, bool(tokenizer["model"].get("ignore_merges"))))

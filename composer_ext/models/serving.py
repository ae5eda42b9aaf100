"""The shapes that stock transformers 5, llama.cpp and vLLM load and compute rightly."""

import math

from composer_ext.models.architecture import Architecture

_GEMMA_27B_DEPTHS = {"gemma2": 46, "gemma3_text": 62}  # llama.cpp knows them by their layers.


def problems(model: Architecture) -> dict[str, str]:
    """Return what keeps a model of this shape from being served, by a name for each rule."""
    family, shape, config = model.family, model.shape, model.config
    hidden, heads, depth = shape.hidden_size, shape.num_attention_heads, shape.num_hidden_layers
    found = {}
    if family.heads_divide_hidden and hidden % heads:
        found["multiple"] = f"hidden size {hidden} is not a multiple of {heads} heads, so transformers 5 will refuse it"
    if family.served_with_derived_head_dim and hidden != heads * shape.head_dim:
        found["derived"] = f"llama.cpp or vLLM needs a hidden size of {shape.head_dim} for each of its {heads} heads"
    if not family.served_with_groups and shape.group_size > 1:
        found["groups"] = "llama.cpp needs as many key-value heads as heads"
    if family.served_with_windows and depth < shape.window_period:
        found["global"] = f"llama.cpp needs a layer that attends to all tokens, and so {shape.window_period} layers"
    if "query_pre_attn_scalar" in config:
        is_27b = depth == _GEMMA_27B_DEPTHS.get(config["model_type"])
        if not math.isclose(config["query_pre_attn_scalar"], hidden // heads if is_27b else shape.head_dim):
            found["scale"] = "llama.cpp works out the scale of its attention from its sizes, and will get that wrong"
    return found


def new_problems(source: Architecture, cut: Architecture) -> list[str]:
    """Return those that the source does not have itself."""
    known = problems(source)
    return [problem for rule, problem in problems(cut).items() if rule not in known]

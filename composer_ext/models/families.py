"""The model families that have an entry. All that the other packages know about a family is its entry here."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from composer_ext.models.family import MLP, Attention, Experts, Family, Layout, Norm, Uncut

_UNBIASED = Family(attention_in_bias=False, attention_out_bias=False, mlp_bias=False)
_GEMMA_ATTENTION = Attention(post_norm="post_attention_layernorm")
_GEMMA_MLP = MLP(norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm")
_GEMMA = Family(
    sublayers=(_GEMMA_ATTENTION, _GEMMA_MLP),
    norm=Norm(offset=1.0, epsilon="eps"),
    embedding_grows=True,
    mlp_bias=False,
    heads_divide_hidden=True,
    served_with_windows=True,
    defaults={"head_dim": 256, "num_key_value_heads": 4, "tie_word_embeddings": True, "sliding_window_pattern": 6},
)
_DEPTH_AND_FFN = ("num_hidden_layers", "intermediate_size")
_WITH_EXPERTS = (*_DEPTH_AND_FFN, "num_experts")
_WITH_HEADS = (*_WITH_EXPERTS, "num_attention_heads", "num_key_value_heads")
_WHOLE_ATTENTION = Uncut(path="self_attn", output="o_proj", norm="input_layernorm")
_DENSE_LAYER = Uncut(path="mlp", output="down_proj", norm="post_attention_layernorm")  # Among layers of experts.
_QWEN_EXPERTS = Experts(width="moe_intermediate_size", renormalised="norm_topk_prob")
_GROUPED_EXPERTS = replace(_QWEN_EXPERTS, count="n_routed_experts", sigmoid=True, groups="n_group")
_DEEPSEEK_EXPERTS = replace(_GROUPED_EXPERTS, shared="n_shared_experts")
_QWEN_MIXERS = (Uncut(path="linear_attn", output="out_proj", norm="input_layernorm"), _WHOLE_ATTENTION)
_QWEN_HYBRID = Family(
    axes=_WITH_EXPERTS, norm=Norm(offset=1.0), window_period=4, served_with_windows=True, is_recurrent=True
)
_LFM_MIXERS = tuple(Uncut(path=path, output="out_proj", norm="operator_norm") for path in ("conv", "self_attn"))
_LFM_MLP = MLP(path="feed_forward", inputs=("w1", "w3"), output="w2", norm="ffn_norm")
_NEMOTRON_MIXERS = tuple(Uncut(path="mixer", output=output, norm="norm") for output in ("out_proj", "o_proj"))
_NEMOTRON_MLP = MLP(path="mixer", inputs=("up_proj",), norm="norm")
_GRANITE_MIXERS = (Uncut(path="mamba", output="out_proj", norm="input_layernorm"), _WHOLE_ATTENTION)
_GRANITE_MLP = MLP(
    path="shared_mlp",
    inputs=("input_linear",),
    output="output_linear",
    layout=Layout.STACKED,
    width="shared_intermediate_size",
)
_OLMO = Family(
    sublayers=(replace(_GEMMA_ATTENTION, norm=None, head_norms="across"), replace(_GEMMA_MLP, norm=None)),
    mlp_bias=False,
    served_with_derived_head_dim=True,
)


def _whole(mlp: MLP, parallel: bool = False) -> Uncut:
    return Uncut(path=mlp.path, output=mlp.output, norm=mlp.norm, parallel=parallel)


def _with_dense_layers(family: Family, config: Mapping[str, Any]) -> Family:
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        return replace(family, sublayers=(*family.sublayers, _DENSE_LAYER), axes=_WITH_HEADS)
    return family


def _nemotron(family: Family, config: Mapping[str, Any]) -> Family:
    if "E" in config.get("hybrid_override_pattern", "") or "moe" in (config.get("layers_block_type") or ()):
        return family
    return replace(family, sublayers=(*_NEMOTRON_MIXERS, _NEMOTRON_MLP), axes=_DEPTH_AND_FFN)


def _granite_4(family: Family, config: Mapping[str, Any]) -> Family:
    dense = replace(family, sublayers=(*_GRANITE_MIXERS, _GRANITE_MLP), axes=_DEPTH_AND_FFN)
    return family if config.get("num_local_experts", 8) else dense


# By the `model_type` in config.json, or in a wrapper's `text_config`.
FAMILIES = {
    "llama": Family(heads_divide_hidden=True),
    "mistral": _UNBIASED,
    "qwen2": replace(_UNBIASED, attention_in_bias=True, served_with_derived_head_dim=True),
    "qwen3": Family(sublayers=(Attention(head_norms="each"), MLP()), mlp_bias=False, defaults={"head_dim": 128}),
    "gpt_neox": Family(
        embedding="gpt_neox.embed_in",
        layers="gpt_neox.layers",
        final_norm="gpt_neox.final_layer_norm",
        sublayers=(
            Attention(path="attention", inputs=("query_key_value",), output="dense", layout=Layout.INTERLEAVED),
            MLP(inputs=("dense_h_to_4h",), output="dense_4h_to_h", parallel="use_parallel_residual"),
        ),
        norm=Norm(centred=True, epsilon="eps"),
        mlp_bias=True,
        grouped_queries=False,
        derived_head_dim=True,
        needs_float32=True,
        defaults={"attention_bias": True, "use_parallel_residual": True},
    ),
    "gemma2": replace(_GEMMA, window_period=2),
    "gemma3_text": replace(
        _GEMMA,
        sublayers=(replace(_GEMMA_ATTENTION, head_norms="each"), _GEMMA_MLP),
        window_period="sliding_window_pattern",
    ),
    "phi": Family(
        final_norm="model.final_layernorm",
        sublayers=(
            Attention(output="dense"),
            MLP(inputs=("fc1",), output="fc2", norm="input_layernorm", parallel=True),
        ),
        norm=Norm(centred=True, epsilon="eps"),
        attention_in_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        head_bias=True,
        served_with_derived_head_dim=True,
        requires={"qk_layernorm": False},
    ),
    "phi3": replace(
        _UNBIASED,
        sublayers=(
            Attention(inputs=("qkv_proj",), layout=Layout.STACKED),
            MLP(inputs=("gate_up_proj",), layout=Layout.STACKED),
        ),
        derived_head_dim="rope_scaling",  # The config checks the lengths of its factors so.
        served_with_derived_head_dim=True,
    ),
    "olmo2": _OLMO,
    "olmo3": replace(_OLMO, window_period=4, served_with_windows=True),
    "granite": Family(
        residual_scale="residual_multiplier", served_with_derived_head_dim=True, defaults={"residual_multiplier": 1.0}
    ),
    "smollm3": Family(window_period=4, served_with_derived_head_dim=True, defaults={"tie_word_embeddings": True}),
    "mixtral": replace(_UNBIASED, sublayers=(Attention(), Experts(count="num_local_experts"))),
    "qwen3_moe": Family(sublayers=(Attention(head_norms="each"), _QWEN_EXPERTS), variant=_with_dense_layers),
    "olmoe": Family(
        sublayers=(Attention(head_norms="across"), Experts(renormalised="norm_topk_prob")),
        derived_head_dim=True,
        served_with_groups=False,
    ),
    "granitemoe": Family(
        sublayers=(Attention(), Experts(count="num_local_experts")),
        residual_scale="residual_multiplier",
        derived_head_dim=True,
        defaults={"residual_multiplier": 1.0},
    ),
    "ministral3": replace(_UNBIASED, defaults={"head_dim": 128}),
    "qwen3_5_text": replace(_QWEN_HYBRID, sublayers=(*_QWEN_MIXERS, MLP()), axes=_DEPTH_AND_FFN),
    "qwen3_5_moe_text": replace(_QWEN_HYBRID, sublayers=(*_QWEN_MIXERS, replace(_QWEN_EXPERTS, renormalised=True))),
    "qwen3_next": replace(_QWEN_HYBRID, sublayers=(*_QWEN_MIXERS, _QWEN_EXPERTS, _DENSE_LAYER)),
    "gemma4_text": Family(
        sublayers=(replace(_WHOLE_ATTENTION, post_norm="post_attention_layernorm"), _GEMMA_MLP),
        axes=_DEPTH_AND_FFN,
        per_layer_tables=("model.embed_tokens_per_layer", "model.per_layer_model_projection"),
        layer_scale="layer_scalar",
        requires={"enable_moe_block": False},
    ),
    "qwen2_moe": Family(
        sublayers=(Attention(), _QWEN_EXPERTS, _DENSE_LAYER),
        axes=_WITH_HEADS,
        attention_in_bias="qkv_bias",
        attention_out_bias=False,
        served_with_derived_head_dim=True,
    ),
    "deepseek_v3": Family(sublayers=(_WHOLE_ATTENTION, _DEEPSEEK_EXPERTS, _DENSE_LAYER), axes=_WITH_EXPERTS),
    "glm4_moe": Family(
        sublayers=(Attention(), _DEEPSEEK_EXPERTS, _DENSE_LAYER), axes=_WITH_HEADS, attention_out_bias=False
    ),
    "gpt_oss": Family(
        sublayers=(_WHOLE_ATTENTION, Experts(count="num_local_experts")),
        axes=_WITH_EXPERTS,
        window_period=2,
        mlp_bias=True,
    ),
    "lfm2": Family(
        final_norm="model.embedding_norm",
        sublayers=(*_LFM_MIXERS, _LFM_MLP),
        axes=_DEPTH_AND_FFN,
        is_recurrent=True,
        after_cut={"block_auto_adjust_ff_dim": False},
    ),
    "lfm2_moe": Family(
        final_norm="model.embedding_norm",
        sublayers=(
            *_LFM_MIXERS,
            replace(_QWEN_EXPERTS, path="feed_forward", norm="ffn_norm", sigmoid=True),
            _whole(_LFM_MLP),
        ),
        is_recurrent=True,
        axes=_WITH_EXPERTS,
    ),
    "nemotron_h": Family(
        embedding="model.embeddings",
        final_norm="model.norm_f",
        sublayers=(
            *_NEMOTRON_MIXERS,
            replace(_GROUPED_EXPERTS, path="mixer", inputs=("up_proj",), norm="norm"),
            _whole(_NEMOTRON_MLP),
        ),
        axes=_WITH_EXPERTS,
        is_recurrent=True,
        variant=_nemotron,
        requires={"moe_latent_size": None},
    ),
    "granitemoehybrid": Family(
        sublayers=(*_GRANITE_MIXERS, Experts(count="num_local_experts"), _whole(_GRANITE_MLP, parallel=True)),
        axes=_WITH_EXPERTS,
        is_recurrent=True,
        variant=_granite_4,
        residual_scale="residual_multiplier",
    ),
}

# The optimizer takes any model, so it also needs the names that are used outside these families.
_OTHER_QUERY_AND_KEY_MODULES = {
    **dict.fromkeys(("wq", "wk", "query", "key", "q", "k", "q_lin", "k_lin"), Layout.SEPARATE),
    **dict.fromkeys(("c_attn", "wqkv", "qkv_proj", "qkv", "in_proj_weight"), Layout.STACKED),
}


def query_and_key_modules() -> dict[str, Layout]:
    """Return the layout of each module that computes queries or keys, by the module's name in lower case."""
    layouts = dict(_OTHER_QUERY_AND_KEY_MODULES)
    for sublayer in (each for family in FAMILIES.values() for each in family.sublayers if isinstance(each, Attention)):
        for name in sublayer.inputs[:2]:  # A third would be the values.
            layouts[name.lower()] = sublayer.layout
    return layouts

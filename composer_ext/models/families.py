"""The model families that can be pruned. All that the other packages know about a family is its entry here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal, NamedTuple


class Layout(Enum):
    """How the projections into the attention, or into the MLP, are divided among weights."""

    SEPARATE = auto()  # Each has its own weight.
    STACKED = auto()  # One weight holds all queries, then all keys, then all values; or the gate, then the up rows.
    INTERLEAVED = auto()  # One weight holds, for each key-value group in turn, its queries, its key and its value.


@dataclass(frozen=True)
class Norm:
    """What the norms on the residual stream compute. The defaults are those of Llama's RMSNorm."""

    centred: bool = False  # LayerNorm: it subtracts the mean, and has a bias.
    offset: float = 0.0  # The output is scaled by `offset + weight`.
    epsilon: str = "variance_epsilon"  # The attribute of the module that holds it.


@dataclass(frozen=True)
class Experts:
    """A mixture of gated MLPs in the place of one MLP. `models/experts.py` finds their weights."""

    count: str = "num_experts"  # The config key that says how many a layer has.
    width: str = "intermediate_size"  # The one that says how many neurons each has.
    renormalised: bool | str = True  # The chosen experts' weights are scaled to add up to 1.


@dataclass(frozen=True)
class Family:
    """Where a family keeps each module, and how its weights are laid out. The defaults are Llama's.

    A fact that may be a constant or a string is, as a string, the config key that states it.
    """

    # Paths from the model.
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    # Paths from a layer. Each of the two blocks may have a norm before it, a norm after it, or both.
    attention_norm: str | None = "input_layernorm"
    attention_in: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    attention_post_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    mlp_post_norm: str | None = None
    experts: Experts | None = None  # They take the place of `mlp_in` and `mlp_out`.

    attention_layout: Layout = Layout.SEPARATE
    mlp_layout: Literal[Layout.SEPARATE, Layout.STACKED] = Layout.SEPARATE
    norm: Norm = Norm()
    # The attention's `q_norm` and `k_norm`, if it has them: one that each head takes in turn, or one over all at once.
    head_norms: Literal["each", "across"] | None = None
    parallel: bool | str = False  # The MLP reads the layer's input, and not what the attention made of it.
    residual_scale: float | str = 1.0  # Each block's output is multiplied by it.
    embedding_grows: bool = False  # The embedding is multiplied by the square root of the hidden size.
    # Every so many layers, one attends to all, and the others to a window. A layer's place is all that says which.
    window_period: int | str = 1

    attention_in_bias: bool | str = "attention_bias"
    attention_out_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = "mlp_bias"
    head_bias: bool = False

    grouped_queries: bool = True  # The class reads `num_key_value_heads`. If not, each head has its own key and value.
    derived_head_dim: bool | str = False  # The class ignores `head_dim` and takes hidden_size / heads.
    heads_divide_hidden: bool = False  # transformers 5 refuses a hidden_size that is no multiple of the heads.
    served_with_derived_head_dim: bool = False  # The class takes any `head_dim`, but llama.cpp or vLLM does not.
    needs_float32: bool = False  # Its logits are too large for bfloat16, so `precision: auto` avoids that.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # For keys that config.json may omit.
    requires: Mapping[str, Any] = field(default_factory=dict)  # With other values, this entry does not describe it.

    @property
    def rows_per_neuron(self) -> int:
        """The number of rows that one neuron has in each weight of `mlp_in`."""
        return 2 if self.mlp_layout is Layout.STACKED else 1

    @property
    def norms(self) -> set[str]:
        """The paths of a layer's norms that are as wide as the residual stream."""
        paths = (self.attention_norm, self.attention_post_norm, self.mlp_norm, self.mlp_post_norm)
        return {path for path in paths if path is not None}


_UNBIASED = Family(attention_in_bias=False, attention_out_bias=False, mlp_bias=False)
_POST_NORMED = Family(
    attention_post_norm="post_attention_layernorm", mlp_post_norm="post_feedforward_layernorm", mlp_bias=False
)
_GEMMA = replace(
    _POST_NORMED,
    mlp_norm="pre_feedforward_layernorm",
    norm=Norm(offset=1.0, epsilon="eps"),
    embedding_grows=True,
    heads_divide_hidden=True,
    defaults={"head_dim": 256, "num_key_value_heads": 4, "tie_word_embeddings": True, "sliding_window_pattern": 6},
)
_OLMO = replace(
    _POST_NORMED, attention_norm=None, mlp_norm=None, head_norms="across", served_with_derived_head_dim=True
)

# By the `model_type` in config.json.
FAMILIES = {
    "llama": Family(heads_divide_hidden=True),
    "mistral": _UNBIASED,
    "qwen2": replace(_UNBIASED, attention_in_bias=True, served_with_derived_head_dim=True),
    "qwen3": Family(mlp_bias=False, head_norms="each", defaults={"head_dim": 128}),
    "gpt_neox": Family(
        embedding="gpt_neox.embed_in",
        layers="gpt_neox.layers",
        final_norm="gpt_neox.final_layer_norm",
        attention_in=("attention.query_key_value",),
        attention_out="attention.dense",
        mlp_in=("mlp.dense_h_to_4h",),
        mlp_out="mlp.dense_4h_to_h",
        attention_layout=Layout.INTERLEAVED,
        norm=Norm(centred=True, epsilon="eps"),
        parallel="use_parallel_residual",
        mlp_bias=True,
        grouped_queries=False,
        derived_head_dim=True,
        needs_float32=True,
        defaults={"attention_bias": True, "use_parallel_residual": True},
    ),
    "gemma2": replace(_GEMMA, window_period=2),
    "gemma3_text": replace(_GEMMA, head_norms="each", window_period="sliding_window_pattern"),
    "phi": Family(
        final_norm="model.final_layernorm",
        attention_out="self_attn.dense",
        mlp_norm="input_layernorm",
        mlp_in=("mlp.fc1",),
        mlp_out="mlp.fc2",
        norm=Norm(centred=True, epsilon="eps"),
        parallel=True,
        attention_in_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        head_bias=True,
        served_with_derived_head_dim=True,
        requires={"qk_layernorm": False},
    ),
    "phi3": replace(
        _UNBIASED,
        attention_in=("self_attn.qkv_proj",),
        attention_layout=Layout.STACKED,
        mlp_in=("mlp.gate_up_proj",),
        mlp_layout=Layout.STACKED,
        derived_head_dim="rope_scaling",  # The config checks the lengths of its factors so.
        served_with_derived_head_dim=True,
    ),
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "granite": Family(residual_scale="residual_multiplier", defaults={"residual_multiplier": 1.0}),
    "smollm3": Family(served_with_derived_head_dim=True, defaults={"tie_word_embeddings": True}),
    "mixtral": replace(_UNBIASED, experts=Experts(count="num_local_experts")),
    "qwen3_moe": Family(
        head_norms="each",
        experts=Experts(width="moe_intermediate_size", renormalised="norm_topk_prob"),
        requires={"decoder_sparse_step": 1, "mlp_only_layers": []},
    ),
    "olmoe": Family(head_norms="across", experts=Experts(renormalised="norm_topk_prob"), derived_head_dim=True),
    "granitemoe": Family(
        experts=Experts(count="num_local_experts"),
        residual_scale="residual_multiplier",
        derived_head_dim=True,
        defaults={"residual_multiplier": 1.0},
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
    for family in FAMILIES.values():
        for path in family.attention_in[:2]:  # A third would be the values.
            layouts[path.rpartition(".")[2].lower()] = family.attention_layout
    return layouts


class Head(NamedTuple):
    role: Literal["query", "key", "value"]
    number: int


def fused_heads(layout: Layout, query_heads: int, key_value_heads: int) -> list[Head]:
    """List the heads of a stacked or interleaved weight, in the order of its rows."""
    queries = [Head("query", number) for number in range(query_heads)]
    keys = [Head("key", number) for number in range(key_value_heads)]
    values = [Head("value", number) for number in range(key_value_heads)]
    if layout is Layout.STACKED:
        return queries + keys + values
    group_size = query_heads // key_value_heads
    heads = []
    for group in range(key_value_heads):
        heads += [*queries[group * group_size : (group + 1) * group_size], keys[group], values[group]]
    return heads

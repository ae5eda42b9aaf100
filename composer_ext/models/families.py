"""The model families that can be pruned. All that the other packages know about a family is its entry here."""

from collections.abc import Callable, Mapping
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
    """What the norms on the hidden states compute. The defaults are those of Llama's RMSNorm."""

    centred: bool = False  # LayerNorm: it subtracts the mean, and has a bias.
    offset: float = 0.0  # The output is scaled by `offset + weight`.
    epsilon: str = "variance_epsilon"  # The attribute of the module that holds it.


@dataclass(frozen=True, kw_only=True)
class Sublayer:
    """A module that reads a layer's hidden states, and whose output is added to them."""

    path: str  # From the layer, as those of the norms are.
    inputs: tuple[str, ...]  # From that module: the projections that read the hidden states.
    output: str
    norm: str | None  # Before it.
    post_norm: str | None = None
    parallel: bool | str = False  # It reads what the sublayer before it read, and not what that made of it.
    layer_type: str | None = None  # If only some layers have it: what the config's `layer_types` calls those.


@dataclass(frozen=True, kw_only=True)
class Attention(Sublayer):
    """Its axes are heads and key-value groups."""

    path: str = "self_attn"
    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    norm: str | None = "input_layernorm"
    layout: Layout = Layout.SEPARATE
    # Its `q_norm` and `k_norm`, if it has them: one that each head takes in turn, or one over all at once.
    head_norms: Literal["each", "across"] | None = None


@dataclass(frozen=True, kw_only=True)
class MLP(Sublayer):
    """Gated or plain. Its axis is neurons."""

    path: str = "mlp"
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"
    norm: str | None = "post_attention_layernorm"
    layout: Literal[Layout.SEPARATE, Layout.STACKED] = Layout.SEPARATE

    @property
    def rows_per_neuron(self) -> int:
        """In each of its `inputs`."""
        return 2 if self.layout is Layout.STACKED else 1


@dataclass(frozen=True, kw_only=True)
class Experts(MLP):
    """A mixture of gated MLPs, whose axes are experts and neurons. `models/experts.py` finds their weights."""

    count: str = "num_experts"  # The config key that says how many a layer has.
    width: str = "intermediate_size"  # The one that says how many neurons each has.
    renormalised: bool | str = True  # The chosen experts' weights are scaled to add up to 1.


@dataclass(frozen=True, kw_only=True)
class Uncut(Sublayer):
    """One with no axis of its own, such as a state-space block or a shared expert. It loses only hidden channels."""

    parameters: Callable[[Mapping[str, Any]], int]  # Given the config, it counts them, without the norms.


@dataclass(frozen=True)
class Family:
    """Where a family keeps each module, and how its weights are laid out. The defaults are Llama's.

    A fact that may be a constant or a string is, as a string, the config key that states it.
    """

    # Paths from the model. What lies elsewhere, such as a vision tower, is copied whole.
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    sublayers: tuple[Sublayer, ...] = (Attention(), MLP())  # In the order in which they run.
    norm: Norm = Norm()
    residual_scale: float | str = 1.0  # Each sublayer's output is multiplied by it.
    embedding_grows: bool = False  # The embedding is multiplied by the square root of the hidden size.
    # Every so many layers, one attends to all and not to a window, or has no RoPE. llama.cpp goes by its place alone.
    window_period: int | str = 1

    attention_in_bias: bool | str = "attention_bias"
    attention_out_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = "mlp_bias"
    head_bias: bool = False

    grouped_queries: bool = True  # The class reads `num_key_value_heads`. If not, each head has its own key and value.
    derived_head_dim: bool | str = False  # The class ignores `head_dim` and takes hidden_size / heads.
    heads_divide_hidden: bool = False  # transformers 5 refuses a hidden_size that is no multiple of the heads.
    served_with_derived_head_dim: bool = False  # The class takes any `head_dim`, but llama.cpp or vLLM does not.
    served_with_groups: bool = True  # llama.cpp takes fewer key-value heads than heads.
    served_with_windows: bool = False  # llama.cpp aborts unless at least one layer attends to all.
    needs_float32: bool = False  # Its logits are too large for bfloat16, so `precision: auto` avoids that.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # For keys that config.json may omit.
    requires: Mapping[str, Any] = field(default_factory=dict)  # With other values, this entry does not describe it.

    @property
    def attention(self) -> Attention:
        return next(sublayer for sublayer in self.sublayers if isinstance(sublayer, Attention))

    @property
    def mlp(self) -> MLP:
        """The sublayer whose width is `intermediate_size`."""
        return next(sublayer for sublayer in self.sublayers if isinstance(sublayer, MLP))

    @property
    def experts(self) -> Experts | None:
        return self.mlp if isinstance(self.mlp, Experts) else None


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
_OLMO = Family(
    sublayers=(replace(_GEMMA_ATTENTION, norm=None, head_norms="across"), replace(_GEMMA_MLP, norm=None)),
    mlp_bias=False,
    served_with_derived_head_dim=True,
)

# By the `model_type` in config.json.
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
    "qwen3_moe": Family(
        sublayers=(Attention(head_norms="each"), Experts(width="moe_intermediate_size", renormalised="norm_topk_prob")),
        requires={"decoder_sparse_step": 1, "mlp_only_layers": []},
    ),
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
        for name in family.attention.inputs[:2]:  # A third would be the values.
            layouts[name.lower()] = family.attention.layout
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

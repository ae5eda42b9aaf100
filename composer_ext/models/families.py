"""The model families that can be pruned. All that the other packages know about a family is its entry here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
class Family:
    """Where a family keeps each module, and how its weights are laid out. The defaults are Llama's."""

    # Paths from the model.
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    # Paths from a layer.
    attention_norm: str = "input_layernorm"
    attention_in: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"

    attention_layout: Layout = Layout.SEPARATE
    mlp_layout: Literal[Layout.SEPARATE, Layout.STACKED] = Layout.SEPARATE
    norm: Norm = Norm()
    # Whether projections have biases: a constant, or the config key that says.
    attention_in_bias: bool | str = "attention_bias"
    attention_out_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = "mlp_bias"
    grouped_queries: bool = True  # The class reads `num_key_value_heads`. If not, each head has its own key and value.
    head_norms: bool = False  # Queries and keys have a norm of their own, shared by all heads.
    derived_head_dim: bool = False  # The class ignores `head_dim` and takes hidden_size / heads.
    heads_divide_hidden: bool = False  # transformers 5 refuses a hidden_size that is no multiple of the heads.
    served_with_derived_head_dim: bool = False  # The class takes any `head_dim`, but llama.cpp and vLLM do not.
    needs_float32: bool = False  # Its logits are too large for bfloat16, so `precision: auto` avoids that.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # For keys that config.json may omit.

    @property
    def rows_per_neuron(self) -> int:
        """The number of rows that one neuron has in each weight of `mlp_in`."""
        return 2 if self.mlp_layout is Layout.STACKED else 1


# By the `model_type` in config.json.
FAMILIES = {
    "llama": Family(heads_divide_hidden=True),
    "mistral": Family(attention_in_bias=False, attention_out_bias=False, mlp_bias=False),
    "qwen2": Family(
        attention_in_bias=True, attention_out_bias=False, mlp_bias=False, served_with_derived_head_dim=True
    ),
    "qwen3": Family(mlp_bias=False, head_norms=True, defaults={"head_dim": 128}),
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
        mlp_bias=True,
        grouped_queries=False,
        derived_head_dim=True,
        needs_float32=True,
        defaults={"attention_bias": True},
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

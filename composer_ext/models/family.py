"""What an entry in `FAMILIES` can say of a family: where its modules are, and how their weights are laid out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

AXES = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "num_experts",
)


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
    """A module that reads a layer's hidden states, and whose output is added to them. A layer may lack some."""

    path: str  # From the layer, as those of the norms are.
    inputs: tuple[str, ...] = ()  # From that module: the projections that read the hidden states.
    output: str
    norm: str | None  # Before it.
    post_norm: str | None = None
    parallel: bool | str = False  # It reads what the sublayer before it read, and not what that made of it.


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
    width: str = "intermediate_size"  # The config key that says how many neurons it has.

    @property
    def rows_per_neuron(self) -> int:
        """In each of its `inputs`."""
        return 2 if self.layout is Layout.STACKED else 1


@dataclass(frozen=True, kw_only=True)
class Experts(MLP):
    """A mixture of MLPs, whose axes are experts and neurons. `models/experts.py` finds their weights."""

    count: str = "num_experts"  # The config key that says how many a layer has.
    renormalised: bool | str = True  # The chosen experts' weights are scaled to add up to 1.
    sigmoid: bool = False  # The router scores each expert alone, and not by a softmax.
    groups: int | str = 1  # A token first chooses among so many runs of experts, which must stay of one size.
    shared: int | str = 0  # A shared expert is as wide as so many others. If 0, it has a width of its own, which stays.


@dataclass(frozen=True, kw_only=True)
class Uncut(Sublayer):
    """One with no axis of its own, such as a state-space block. It stays whole, or goes with its layer."""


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
    axes: tuple[str, ...] = AXES  # Those that can be cut.
    variant: "Callable[[Family, Mapping[str, Any]], Family] | None" = None  # Given a config, the entry that fits it.
    norm: Norm = Norm()
    residual_scale: float | str = 1.0  # Each sublayer's output is multiplied by it.
    embedding_grows: bool = False  # The embedding is multiplied by the square root of the hidden size.
    # Every so many layers, one attends to all and not to a window, or has no RoPE. llama.cpp goes by its place alone.
    window_period: int | str = 1
    # Gemma 4's: the paths of tables with a run of columns or rows for each layer, and of a layer's output factor.
    per_layer_tables: tuple[str, ...] = ()
    layer_scale: str | None = None
    is_recurrent: bool = False  # Some layer mixes tokens by a state or a convolution, so rows cannot be packed.
    is_opaque: bool = False  # Nothing is known of a layer but its MLP.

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
    after_cut: Mapping[str, Any] = field(default_factory=dict)  # What else a cut model's config must say.

    @property
    def is_surveyed(self) -> bool:
        """Whether a model with no weights must be built to count its parameters."""
        return self.is_opaque or any(isinstance(sublayer, Uncut) for sublayer in self.sublayers)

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

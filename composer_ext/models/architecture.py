"""The model families that can be pruned: their sizes, and the role of each module."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from composer_ext.errors import ConfigError

AXES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")


@dataclass(frozen=True)
class Shape:
    """A decoder's sizes, under their transformers names."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    intermediate_size: int
    head_dim: int

    @property
    def group_size(self) -> int:
        """The number of query heads that share one key-value head."""
        return self.num_attention_heads // self.num_key_value_heads

    def __str__(self) -> str:
        return (
            f"{self.num_hidden_layers} layers, hidden {self.hidden_size}, {self.num_attention_heads} heads, "
            f"{self.num_key_value_heads} KV heads, FFN {self.intermediate_size}"
        )


@dataclass(frozen=True)
class Family:
    """Where a family keeps each module. The defaults are Llama's."""

    # Paths from the model.
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    # Paths from a layer. A single `attention_in` is fused: its rows are query, key and value, head by head.
    attention_norm: str = "input_layernorm"
    attention_in: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    # Whether projections have biases: a constant, or the config key that says.
    attention_in_bias: bool | str = "attention_bias"
    attention_out_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = "mlp_bias"
    layer_norm: bool = False  # LayerNorm, which centres and has a bias, in place of RMSNorm.
    head_norms: bool = False  # Queries and keys have a norm of their own, shared by all heads.
    derived_head_dim: bool = False  # The class ignores `head_dim` and takes hidden_size / heads.
    needs_float32: bool = False  # Its logits are too large for bfloat16, so `precision: auto` avoids that.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # For keys that config.json may omit.

    @property
    def fused(self) -> bool:
        return len(self.attention_in) == 1


FAMILIES = {
    "llama": Family(),
    "mistral": Family(attention_in_bias=False, attention_out_bias=False, mlp_bias=False),
    "qwen2": Family(attention_in_bias=True, attention_out_bias=False, mlp_bias=False),
    "qwen3": Family(mlp_bias=False, head_norms=True, defaults={"head_dim": 128}),
    "gpt_neox": Family(
        embedding="gpt_neox.embed_in",
        layers="gpt_neox.layers",
        final_norm="gpt_neox.final_layer_norm",
        head="embed_out",
        attention_in=("attention.query_key_value",),
        attention_out="attention.dense",
        mlp_in=("mlp.dense_h_to_4h",),
        mlp_out="mlp.dense_4h_to_h",
        mlp_bias=True,
        layer_norm=True,
        derived_head_dim=True,
        needs_float32=True,
        defaults={"attention_bias": True},
    ),
}


@dataclass(frozen=True)
class Architecture:
    """One model's family and sizes, read from the contents of its config.json."""

    family: Family
    shape: Shape
    config: Mapping[str, Any]

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Architecture":
        name = config.get("model_type")
        if name not in FAMILIES:
            raise ConfigError(
                f"model.pretrained_model_name_or_path: {name} models cannot be pruned.\n"
                f"The families that can: {', '.join(FAMILIES)}."
            )
        family = FAMILIES[name]
        config = {**family.defaults, **config}
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        shape = Shape(
            hidden_size=hidden,
            num_hidden_layers=config["num_hidden_layers"],
            num_attention_heads=heads,
            num_key_value_heads=config.get("num_key_value_heads") or heads,
            intermediate_size=config["intermediate_size"],
            head_dim=config.get("head_dim") or hidden // heads,
        )
        return cls(family, shape, config)

    def resized(self, shape: Shape) -> "Architecture":
        return replace(self, shape=shape)

    @property
    def parameters(self) -> int:
        """The number of weights, counting tied embeddings once."""
        family, shape = self.family, self.shape

        def has(bias: bool | str) -> bool:
            return bool(self.config.get(bias)) if isinstance(bias, str) else bias

        hidden = shape.hidden_size
        queries, keys = shape.num_attention_heads * shape.head_dim, shape.num_key_value_heads * shape.head_dim
        norm = hidden * (1 + family.layer_norm)
        layer = (
            (queries + 2 * keys) * (hidden + has(family.attention_in_bias))
            + hidden * (queries + has(family.attention_out_bias))
            + len(family.mlp_in) * shape.intermediate_size * (hidden + has(family.mlp_bias))
            + hidden * (shape.intermediate_size + has(family.mlp_bias))
            + 2 * norm
            + 2 * shape.head_dim * family.head_norms
        )
        tables = 1 if self.config.get("tie_word_embeddings") else 2
        return int(shape.num_hidden_layers * layer + norm + tables * self.config["vocab_size"] * hidden)

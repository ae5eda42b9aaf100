"""One model's family and sizes, from its config alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from composer_ext.errors import ConfigError
from composer_ext.models.families import FAMILIES, Family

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
    def loads_in_transformers_5(self) -> bool:
        return not self.family.heads_divide_hidden or self.shape.hidden_size % self.shape.num_attention_heads == 0

    @property
    def kv_cache_bytes(self) -> int:
        """For each token, in 16 bits."""
        return 2 * 2 * self.shape.num_hidden_layers * self.shape.num_key_value_heads * self.shape.head_dim

    @property
    def parameters(self) -> int:
        """The number of weights, counting tied embeddings once."""
        family, shape = self.family, self.shape
        hidden = shape.hidden_size

        def linear(inputs: int, outputs: int, bias: bool | str) -> int:
            has_bias = self.config.get(bias) if isinstance(bias, str) else bias
            return inputs * outputs + (outputs if has_bias else 0)

        queries = shape.num_attention_heads * shape.head_dim
        keys = values = shape.num_key_value_heads * shape.head_dim
        attention = linear(hidden, queries + keys + values, family.attention_in_bias)
        attention += linear(queries, hidden, family.attention_out_bias)
        if family.head_norms:
            attention += 2 * shape.head_dim
        mlp_rows = len(family.mlp_in) * family.rows_per_neuron * shape.intermediate_size
        mlp = linear(hidden, mlp_rows, family.mlp_bias) + linear(shape.intermediate_size, hidden, family.mlp_bias)
        norm = 2 * hidden if family.norm.centred else hidden
        embeddings = self.config["vocab_size"] * hidden * (1 if self.config.get("tie_word_embeddings") else 2)
        return int(shape.num_hidden_layers * (attention + mlp + 2 * norm) + norm + embeddings)

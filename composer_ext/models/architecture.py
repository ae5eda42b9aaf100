"""One model's family and sizes, from its config alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from composer_ext.errors import ConfigError
from composer_ext.models.families import FAMILIES, Attention, Family, Sublayer, Uncut
from composer_ext.models.hub import MODEL_KEY
from composer_ext.stack import configs

AXES = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "num_experts",
)
_OTHER_MODALITIES = ("text_config", "vision_config", "audio_config")


@dataclass(frozen=True)
class Shape:
    """A decoder's sizes, under their transformers names."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    intermediate_size: int  # Of each expert, if there are several.
    head_dim: int
    num_experts: int = 1  # A dense MLP counts as one.
    window_period: int = field(default=1, compare=False)  # See `Family`.

    @property
    def group_size(self) -> int:
        """The number of query heads that share one key-value head."""
        return self.num_attention_heads // self.num_key_value_heads

    def as_dict(self) -> dict[str, int]:
        """Return the sizes, without those that this model has no use for."""
        return {
            size.name: getattr(self, size.name) for size in fields(self) if getattr(self, size.name) != size.default
        }

    def __str__(self) -> str:
        experts = f"{self.num_experts} experts of " if self.num_experts > 1 else ""
        return (
            f"{self.num_hidden_layers} layers, hidden {self.hidden_size}, {self.num_attention_heads} heads, "
            f"{self.num_key_value_heads} KV heads, {experts}FFN {self.intermediate_size}"
        )


@dataclass(frozen=True)
class Architecture:
    """One model's family and sizes, read from the contents of its config.json."""

    family: Family
    shape: Shape
    config: Mapping[str, Any]

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Architecture":
        family = _family_of(config)
        config = configs.portable(config)
        config = {**family.defaults, **(config.get("text_config") or {}), **config}

        def size(key: str) -> Any:
            if not config.get(key):
                raise ConfigError(f"{MODEL_KEY}: its config.json does not give {key}.")
            return config[key]

        hidden, heads, experts = size("hidden_size"), size("num_attention_heads"), family.experts
        shape = Shape(
            hidden_size=hidden,
            num_hidden_layers=size("num_hidden_layers"),
            num_attention_heads=heads,
            num_key_value_heads=config.get("num_key_value_heads") or heads,
            intermediate_size=size(experts.width if experts else "intermediate_size"),
            head_dim=config.get("head_dim") or hidden // heads,
            num_experts=size(experts.count) if experts else 1,
            window_period=_period(family, config),
        )
        return cls(family, shape, config)

    @classmethod
    def if_known(cls, config: Mapping[str, Any]) -> "Architecture | None":
        try:
            return cls.of(config)
        except ConfigError:
            return None

    def resized(self, shape: Shape) -> "Architecture":
        return replace(self, shape=shape)

    def value_of(self, fact: bool | float | str) -> Any:
        """Return one of the family's facts, which may be a constant or a config key."""
        return self.config.get(fact) if isinstance(fact, str) else fact

    def config_values(self) -> dict[str, int]:
        """Return the sizes within a layer, by this family's config keys."""
        shape, experts = self.shape, self.family.experts
        values = {key: getattr(shape, key) for key in ("hidden_size", "num_attention_heads", "head_dim")}
        if self.family.grouped_queries:
            values["num_key_value_heads"] = shape.num_key_value_heads
        if experts is None:
            return {**values, "intermediate_size": shape.intermediate_size}
        return {**values, experts.width: shape.intermediate_size, experts.count: shape.num_experts}

    @property
    def derives_head_dim(self) -> bool:
        return bool(self.value_of(self.family.derived_head_dim))

    @property
    def experts_per_token(self) -> int:
        return int(self.config["num_experts_per_tok"]) if self.family.experts else 1

    @property
    def width_step(self) -> int:
        """What the hidden size and the FFN must be multiples of. transformers 5 multiplies experts in 16-byte runs."""
        return 8 if self.family.experts else 1

    @property
    def kv_cache_bytes(self) -> int:
        """For each token, in 16 bits."""
        return 2 * 2 * self.shape.num_hidden_layers * self.shape.num_key_value_heads * self.shape.head_dim

    @property
    def parameters(self) -> int:
        """The number of the language model's weights, counting tied embeddings once."""
        return self._parameters(self.shape.num_experts)

    @property
    def active_parameters(self) -> int | None:
        """The same without the experts that a token is not routed to, or None for a dense model."""
        return self._parameters(self.experts_per_token) if self.family.experts else None

    def as_dict(self) -> dict[str, int]:
        active = {"active_parameters": self.active_parameters} if self.active_parameters else {}
        return {**self.shape.as_dict(), "parameters": self.parameters, **active}

    def describe(self) -> str:
        active = f", {self.active_parameters:,} active" if self.active_parameters else ""
        return f"{self.shape}; {self.parameters:,} parameters{active}"

    def _parameters(self, experts: int) -> int:
        family, hidden, depth = self.family, self.shape.hidden_size, self.shape.num_hidden_layers
        layers_with_norm: dict[str | None, int] = {}
        total = 0
        for sublayer in family.sublayers:
            layers = self.config["layer_types"][:depth].count(sublayer.layer_type) if sublayer.layer_type else depth
            total += layers * self._sublayer_parameters(sublayer, experts)
            for path in filter(None, (sublayer.norm, sublayer.post_norm)):  # Sublayers may share one.
                layers_with_norm[path] = min(depth, layers_with_norm.get(path, 0) + layers)
        norms = (sum(layers_with_norm.values()) + 1) * (2 * hidden if family.norm.centred else hidden)
        vocabulary = self.config["vocab_size"]
        tables = vocabulary * hidden * (1 if self.config.get("tie_word_embeddings") else 2)
        return int(total + norms + tables + (vocabulary if family.head_bias else 0))

    def _sublayer_parameters(self, sublayer: Sublayer, experts: int) -> int:
        family, shape, hidden = self.family, self.shape, self.shape.hidden_size

        def linear(inputs: int, outputs: int, bias: bool | str) -> int:
            return inputs * outputs + (outputs if self.value_of(bias) else 0)

        if isinstance(sublayer, Uncut):
            return sublayer.parameters({**self.config, **self.config_values()})
        if isinstance(sublayer, Attention):
            queries, keys = shape.num_attention_heads * shape.head_dim, shape.num_key_value_heads * shape.head_dim
            head_norms = {None: 0, "each": 2 * shape.head_dim, "across": queries + keys}[sublayer.head_norms]
            inward = linear(hidden, queries + 2 * keys, family.attention_in_bias)
            return inward + linear(queries, hidden, family.attention_out_bias) + head_norms
        rows = len(sublayer.inputs) * family.mlp.rows_per_neuron * shape.intermediate_size
        mlp = linear(hidden, rows, family.mlp_bias) + linear(shape.intermediate_size, hidden, family.mlp_bias)
        return experts * mlp + (shape.num_experts * hidden if family.experts else 0)


def _period(family: Family, config: Mapping[str, Any]) -> int:
    """Where the config lists its layers' kinds in another pattern, no engine goes by their places."""
    period = config[family.window_period] if isinstance(family.window_period, str) else family.window_period
    kinds = (config.get("no_rope_layers") or config.get("layer_types") or [])[: config["num_hidden_layers"]]
    by_place = {((place + 1) % period == 0, kind) for place, kind in enumerate(kinds)}
    return int(period) if len(by_place) == len({is_last for is_last, _ in by_place}) == len(set(kinds)) else 1


def _family_of(config: Mapping[str, Any]) -> Family:
    name = config.get("model_type")
    if name not in FAMILIES:
        problem = f"{name} models cannot be pruned."
        if any(config.get(key) for key in _OTHER_MODALITIES):
            inner = (config.get("text_config") or {}).get("model_type", "language")
            problem = (
                f"{name} is a multimodal wrapper, and cannot be pruned. Save the {inner} model in it as a causal "
                "model of its own, and name that."
            )
        raise ConfigError(
            f"{MODEL_KEY}: {problem}\nThe families that can: {', '.join(FAMILIES)}.\n"
            "To add one, see docs/architecture.md#add-a-family."
        )
    for key, value in FAMILIES[name].requires.items():
        if config.get(key) not in (None, value):
            raise ConfigError(f"{MODEL_KEY}: {name} models can be pruned only if {key} is {value}, not {config[key]}.")
    return FAMILIES[name]

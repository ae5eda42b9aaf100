"""One model's family and sizes, from its config. Only some families need torch for that."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from composer_ext import stack
from composer_ext.errors import ConfigError
from composer_ext.models.families import FAMILIES
from composer_ext.models.family import Attention, Family, Sublayer
from composer_ext.models.hub import MODEL_KEY
from composer_ext.models.layers import Kind, Layers, kept_kinds
from composer_ext.stack import configs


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
    layers: Layers = field(default=Layers(), compare=False, repr=False)  # Of the source that it is cut from.

    @property
    def neurons(self) -> int:
        """The most that a layer has, in all of its experts."""
        return (self.num_experts * self.layers.ffn_widths + self.layers.shared_experts) * self.intermediate_size

    @property
    def group_size(self) -> int:
        """The number of query heads that share one key-value head."""
        return self.num_attention_heads // self.num_key_value_heads

    def with_sizes(self, sizes: Mapping[str, Any]) -> "Shape":
        return replace(self, **sizes)

    def as_dict(self) -> dict[str, int]:
        """Return the sizes, without those that this model has no use for."""
        return {
            size.name: getattr(self, size.name)
            for size in fields(self)
            if size.name != "layers" and getattr(self, size.name) != size.default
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
    def of(cls, config: Mapping[str, Any], model: Any = None) -> "Architecture":
        """If the `model` is at hand, none need be built to survey it."""
        text = config.get("text_config") or config
        family = _entry_for(text)
        if family is not None and text is config and not family.is_surveyed:
            settings = {**family.defaults, **configs.portable(config)}
            return cls(family, _shape(family, settings), settings)
        if (family is not None or text is not config) and not stack.IS_CURRENT:
            raise ConfigError(f"{MODEL_KEY}: {config.get('model_type')} needs transformers 5.\n{stack.USE_CURRENT}")
        return cls._surveyed(family, config, model)

    @classmethod
    def _surveyed(cls, family: Family | None, config: Mapping[str, Any], model: Any) -> "Architecture":
        from composer_ext.models import survey

        model = model or survey.model_of(config)
        if family is not None and config.get("text_config"):
            family = survey.in_wrapper(family, model)
        family = family or survey.general_entry(model)
        if family is None:
            raise ConfigError(
                f"{MODEL_KEY}: this {config.get('model_type')} model has no entry, and no plain or gated MLP whose "
                f"width its config sets.\nThe families with an entry: {', '.join(FAMILIES)}.\n"
                "To add one, see docs/architecture.md#add-a-family."
            )
        settings, layers = survey.text_settings(model), survey.layers_of(model, family)
        if widths := [layer.width for layer in layers if layer.width]:
            settings[family.mlp.width] = min(widths)
        result = cls(family, _shape(family, settings), settings)
        shape, towers = result.shape, survey.towers(model)
        kinds = []
        for name, layer in zip(_layer_names(family, settings), layers, strict=True):
            kind = Kind(
                f"{name} {[family.sublayers.index(entry) for entry in layer.sublayers]}",
                has_heads=any(isinstance(entry, Attention) for entry in layer.sublayers),
                ffn_widths=layer.width // shape.intermediate_size or int(family.mlp in layer.sublayers),
                is_needed="!" in name,
            )
            kinds.append(
                kind._replace(other_parameters=layer.parameters - result._cut_parameters(kind, shape.num_experts))
            )
        outside = survey.count(model) - towers - sum(layer.parameters for layer in layers)
        found = replace(shape.layers, kinds=_with_needed(kinds), outside=outside, towers=towers)
        period = shape.window_period
        is_periodic = all(kind.name == kinds[place % period].name for place, kind in enumerate(kinds))
        return result.resized(replace(shape, window_period=period if is_periodic else 1), found)

    @classmethod
    def if_known(cls, config: Mapping[str, Any], model: Any = None) -> "Architecture | None":
        """Return None for a family that has no entry."""
        try:
            return cls.of(config, model) if _entry_for(config.get("text_config") or config) else None
        except ConfigError:
            return None

    def resized(self, shape: Shape, layers: Layers | None = None) -> "Architecture":
        return replace(self, shape=replace(shape, layers=layers or self.shape.layers))

    def value_of(self, fact: bool | float | str) -> Any:
        """Return one of the family's facts, which may be a constant or a config key."""
        return self.config.get(fact) if isinstance(fact, str) else fact

    def config_values(self) -> dict[str, Any]:
        """Return the sizes within a layer that can be cut, by this family's config keys."""
        shape, family = self.shape, self.family
        values: dict[str, Any] = {
            axis: getattr(shape, axis) for axis in ("hidden_size", "num_attention_heads") if axis in family.axes
        }
        if "num_attention_heads" in family.axes:
            values["head_dim"] = shape.head_dim
        if "num_key_value_heads" in family.axes and family.grouped_queries:
            values["num_key_value_heads"] = shape.num_key_value_heads
        if family.experts:
            values[family.experts.count] = shape.num_experts
        return {**values, family.mlp.width: shape.intermediate_size, **family.after_cut}

    @property
    def derives_head_dim(self) -> bool:
        return bool(self.value_of(self.family.derived_head_dim))

    @property
    def experts_per_token(self) -> int:
        return int(self.config["num_experts_per_tok"]) if self.family.experts else 1

    def takes_experts(self, count: int) -> bool:
        """Whether each token can still choose its experts among so many, in groups of one size."""
        groups = self.shape.layers.expert_groups
        within_reach = count // groups * (self.config.get("topk_group") or 1) if groups > 1 else count
        return count % groups == 0 and within_reach >= self.experts_per_token and (groups == 1 or count >= 2 * groups)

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
        towers = {"tower_parameters": self.shape.layers.towers} if self.shape.layers.towers else {}
        return {**self.shape.as_dict(), "parameters": self.parameters, **active, **towers}

    def describe(self) -> str:
        active = f", {self.active_parameters:,} active" if self.active_parameters else ""
        towers = f", and {self.shape.layers.towers:,} in its towers" if self.shape.layers.towers else ""
        return f"{self.shape}; {self.parameters:,} parameters{active}{towers}"

    def _parameters(self, experts: int) -> int:
        family, shape, hidden, depth = self.family, self.shape, self.shape.hidden_size, self.shape.num_hidden_layers
        if shape.layers.kinds:
            kinds = kept_kinds(shape.layers.kinds, depth, shape.window_period).items()
            in_layers = sum(
                count * (kind.other_parameters + self._cut_parameters(kind, experts)) for kind, count in kinds
            )
            return shape.layers.outside + in_layers
        total = depth * self._cut_parameters(Kind(""), experts)
        in_layer = {path for sublayer in family.sublayers for path in (sublayer.norm, sublayer.post_norm) if path}
        norms = (depth * len(in_layer) + 1) * (2 * hidden if family.norm.centred else hidden)
        vocabulary = self.config["vocab_size"]
        tables = vocabulary * hidden * (1 if self.config.get("tie_word_embeddings") else 2)
        return int(total + norms + tables + (vocabulary if family.head_bias else 0))

    def _cut_parameters(self, kind: Kind, experts: int) -> int:
        """Count those of a layer's attention and FFN, where they can be cut."""
        attention = self._sublayer_parameters(self.family.attention, experts) if kind.has_heads else 0
        return attention + kind.ffn_widths * self._sublayer_parameters(self.family.mlp, experts)

    def _sublayer_parameters(self, sublayer: Sublayer, experts: int) -> int:
        family, shape, hidden = self.family, self.shape, self.shape.hidden_size

        def linear(inputs: int, outputs: int, bias: bool | str) -> int:
            return inputs * outputs + (outputs if self.value_of(bias) else 0)

        if isinstance(sublayer, Attention):
            queries, keys = shape.num_attention_heads * shape.head_dim, shape.num_key_value_heads * shape.head_dim
            head_norms = {None: 0, "each": 2 * shape.head_dim, "across": queries + keys}[sublayer.head_norms]
            inward = linear(hidden, queries + 2 * keys, family.attention_in_bias)
            return inward + linear(queries, hidden, family.attention_out_bias) + head_norms
        rows = len(sublayer.inputs) * family.mlp.rows_per_neuron * shape.intermediate_size
        mlp = linear(hidden, rows, family.mlp_bias) + linear(shape.intermediate_size, hidden, family.mlp_bias)
        router = linear(hidden, shape.num_experts, family.mlp_bias) if family.experts else 0
        return (experts + shape.layers.shared_experts) * mlp + router


def _period(family: Family, config: Mapping[str, Any]) -> int:
    """Where the config lists its layers' kinds in another pattern, no engine goes by their places."""
    period = (
        config.get(family.window_period) or family.defaults[family.window_period]
        if isinstance(family.window_period, str)
        else family.window_period
    )
    kinds = (config.get("no_rope_layers") or config.get("layer_types") or [])[: config["num_hidden_layers"]]
    by_place = {((place + 1) % period == 0, kind) for place, kind in enumerate(kinds)}
    return int(period) if len(by_place) == len({is_last for is_last, _ in by_place}) == len(set(kinds)) else 1


def _entry_for(config: Mapping[str, Any]) -> Family | None:
    family = FAMILIES.get(config.get("model_type", ""))
    if family is None or any(config.get(key) not in (None, value) for key, value in family.requires.items()):
        return None
    return family.variant(family, config) if family.variant else family


def _shape(family: Family, config: Mapping[str, Any]) -> Shape:
    def size(key: int | str) -> Any:
        if isinstance(key, str) and not config.get(key):
            raise ConfigError(f"{MODEL_KEY}: its config.json does not give {key}.")
        return config[key] if isinstance(key, str) else key

    hidden, heads, experts = size("hidden_size"), size("num_attention_heads"), family.experts
    layers = Layers()
    if experts:
        shared = config.get(experts.shared) if isinstance(experts.shared, str) else experts.shared
        layers = Layers(expert_groups=size(experts.groups), shared_experts=shared or 0)
    return Shape(
        hidden_size=hidden,
        num_hidden_layers=size("num_hidden_layers"),
        num_attention_heads=heads,
        num_key_value_heads=config.get("num_key_value_heads") or heads,
        intermediate_size=size(family.mlp.width),
        head_dim=config.get("head_dim") or hidden // heads,
        num_experts=size(experts.count) if experts else 1,
        window_period=_period(family, config),
        layers=layers,
    )


def _layer_names(family: Family, config: Mapping[str, Any]) -> list[str]:
    """A layer that others depend on has a name of its own, with an exclamation mark."""
    depth = config["num_hidden_layers"]
    names = list(config.get("layer_types") or config.get("layers_block_type") or [""] * depth)[:depth]
    if family.layer_scale:  # Later layers reuse the keys of the last of each type before them, and the last sees all.
        own = depth - (config.get("num_kv_shared_layers") or 0)
        lenders = {name: place for place, name in enumerate(names[:own])}.values()
        names = [
            f"{name}!{place}" if place in (0, depth - 1, *lenders) else f"{name} {place < own}"
            for place, name in enumerate(names)
        ]
    return names


def _with_needed(kinds: list[Kind]) -> tuple[Kind, ...]:
    """A model keeps a layer that attends to all tokens, and one whose FFN is cut."""
    by_frequency = [kind for kind, _ in Counter(kinds).most_common()]
    needed = {kind for kind in kinds if kind.is_needed}
    for trait in (lambda kind: "full_attention" in kind.name, lambda kind: kind.ffn_widths):
        if not any(map(trait, needed)):
            needed.update([kind for kind in by_frequency if trait(kind)][:1])
    return tuple(kind._replace(is_needed=kind in needed) for kind in kinds)

"""Check a target shape against its source, or list the shapes that meet a parameter count."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from composer_ext.errors import ConfigError, suggest
from composer_ext.models.architecture import AXES, Architecture, Shape

_KEY = "prune.target"
_MULTIPLES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9}
_FRACTIONS = (1, 0.93, 0.87, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0)
_MOST_CANDIDATES = 10


def shapes_for(source: Architecture, target: Mapping[str, Any]) -> list[Shape]:
    """Return the one shape that `target` names or, if it gives `parameters`, the candidates to measure."""
    for key in target:
        if key not in (*AXES, "parameters"):
            raise ConfigError(f"{_KEY}.{key}: unknown key. {suggest(key, (*AXES, 'parameters'))}")
    if target.get("parameters") is not None:
        return _candidates(source, _count(target["parameters"]))
    return [_exact(source, {axis: target[axis] for axis in AXES if target.get(axis) is not None})]


def loading_warning(source: Architecture, shape: Shape) -> str | None:
    """If stock transformers 5 would refuse a model of this shape, say so, with the nearest that it loads."""
    if _loads_everywhere(source, shape):
        return None
    hidden, heads, groups = shape.hidden_size, shape.num_attention_heads, shape.num_key_value_heads
    options = {
        "num_attention_heads": [
            n for n in range(groups, source.shape.num_attention_heads + 1, groups) if hidden % n == 0
        ],
        "hidden_size": list(range(heads, source.shape.hidden_size + 1, heads)),
    }
    nearest = [
        f"{_KEY}.{axis}={min(sizes, key=lambda size: abs(size - getattr(shape, axis)))}"
        for axis, sizes in options.items()
        if sizes
    ]
    return (
        f"{_KEY}: hidden size {hidden} is not a multiple of {heads} heads, so transformers 5 will refuse the result. "
        f"The nearest that it loads: {', or '.join(nearest)}."
    )


def _loads_everywhere(source: Architecture, shape: Shape) -> bool:
    return not source.family.heads_divide_hidden or shape.hidden_size % shape.num_attention_heads == 0


def _exact(source: Architecture, sizes: dict[str, int]) -> Shape:
    for axis, size in sizes.items():
        most = getattr(source.shape, axis)
        if type(size) is not int or not 1 <= size <= most:
            raise ConfigError(
                f"{_KEY}.{axis}: {size!r} is impossible, as the source has {most}.\n"
                f"Use a whole number from 1 to {most}, or null to keep {most}."
            )
    if not source.family.grouped_queries:  # Every head has its own key and value.
        heads = sizes.get("num_attention_heads", sizes.get("num_key_value_heads", source.shape.num_attention_heads))
        sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, **sizes}
    shape = replace(source.shape, **sizes)
    heads, groups = shape.num_attention_heads, shape.num_key_value_heads

    if not source.family.grouped_queries and heads != groups:
        raise ConfigError(
            f"{_KEY}.num_key_value_heads: this family has one for each attention head.\nUse {heads}, or null."
        )
    if heads % groups:
        multiples = range(groups, source.shape.num_attention_heads + 1, groups)
        divisor = max(count for count in range(1, groups) if heads % count == 0)
        raise ConfigError(
            f"{_KEY}.num_attention_heads: {heads} is not a multiple of the {groups} key-value heads.\n"
            f"Use {_nearest(heads, multiples)}, or set {_KEY}.num_key_value_heads={divisor}."
        )
    if source.family.derived_head_dim and shape.hidden_size != heads * shape.head_dim:
        fewer = max(1, min(heads, shape.hidden_size // shape.head_dim))
        raise ConfigError(
            f"{_KEY}.hidden_size: in this family it must be {shape.head_dim} for each head, "
            f"but it is {shape.hidden_size} for {heads} heads.\n"
            f"Set {_KEY}.hidden_size={fewer * shape.head_dim} and {_KEY}.num_attention_heads={fewer}."
        )
    return shape


def _nearest(value: int, choices: Iterable[int]) -> str:
    below = [choice for choice in choices if choice < value][-1:]
    above = [choice for choice in choices if choice > value][:1]
    return " or ".join(map(str, below + above))


def _count(text: object) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:E\+?\d+)?) ?([KMB]?)", re.sub("[_,]", "", str(text)).upper())
    if match is None:
        raise ConfigError(f"{_KEY}.parameters: {text!r} is not a count. Write it like 90M or 1.3B.")
    return round(float(match[1]) * _MULTIPLES[match[2]])


def _candidates(source: Architecture, budget: int) -> list[Shape]:
    """Return the shapes just within `budget` that shrink the axes most evenly."""
    if budget > source.parameters:
        raise ConfigError(f"{_KEY}.parameters: {budget:,} is more than the source's {source.parameters:,}.")
    if budget == source.parameters:
        return [source.shape]
    outlines = [outline for outline in dict.fromkeys(_outlines(source)) if _loads_everywhere(source, outline)]
    shapes = [shape for shape in (_widest(source, outline, budget) for outline in outlines) if shape is not None]
    if not shapes:
        least = min(source.resized(replace(shape, intermediate_size=1)).parameters for shape in outlines)
        raise ConfigError(f"{_KEY}.parameters: {budget:,} is too few. This model cannot go below {least:,}.")
    closest = max(source.resized(shape).parameters for shape in shapes)
    shapes = [shape for shape in shapes if source.resized(shape).parameters >= 0.98 * closest]

    def damage(shape: Shape) -> float:
        # Losing a share of the hidden channels or of the layers costs far more than the same share of neurons.
        weights = dict(zip(AXES, (8, 4, 1, 1, 1), strict=True))
        return sum(w * math.log(getattr(shape, axis) / getattr(source.shape, axis)) ** 2 for axis, w in weights.items())

    return sorted(shapes, key=damage)[:_MOST_CANDIDATES]


def _outlines(source: Architecture) -> Iterator[Shape]:
    full = source.shape

    def steps(size: int, multiple: int = 1) -> list[int]:
        return sorted({size, *(min(size, max(1, round(size * part / multiple)) * multiple) for part in _FRACTIONS)})

    hidden_sizes = steps(full.hidden_size, min(64, max(1, full.hidden_size // 8)))
    for layers, hidden, groups, group_size in itertools.product(
        steps(full.num_hidden_layers), hidden_sizes, steps(full.num_key_value_heads), steps(full.group_size)
    ):
        heads = groups * group_size
        hidden = heads * full.head_dim if source.family.derived_head_dim else hidden
        yield Shape(hidden, layers, heads, groups, full.intermediate_size, full.head_dim)


def _widest(source: Architecture, outline: Shape, budget: int) -> Shape | None:
    """Give `outline` the widest FFN within the budget, in a size that suits matrix kernels."""
    without_neurons = source.resized(replace(outline, intermediate_size=0)).parameters
    per_neuron = source.resized(replace(outline, intermediate_size=1)).parameters - without_neurons
    size = min(outline.intermediate_size, (budget - without_neurons) // per_neuron)
    if size >= 512:
        size -= size % 32
    return replace(outline, intermediate_size=size) if size >= 1 else None

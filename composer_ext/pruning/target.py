"""Check a target shape against its source."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from composer_ext.errors import ConfigError, suggest
from composer_ext.models import serving
from composer_ext.models.architecture import Architecture, Shape
from composer_ext.models.family import AXES
from composer_ext.pruning.candidates import Budget, candidates, of_parameters

_KEY = "prune.target"


def shapes_for(
    source: Architecture,
    target: Mapping[str, Any],
    keep: Collection[str] = (),
    multiple_of: int | None = None,
    budget: Budget | None = None,
) -> list[Shape]:
    """Return the one shape that `target` names or, with `parameters` or a `budget`, all that a search may choose."""
    for key in target:
        if key not in (*AXES, "parameters"):
            raise ConfigError(f"{_KEY}.{key}: unknown key. {suggest(key, (*AXES, 'parameters'))}")
    sizes = {axis: target[axis] for axis in AXES if target.get(axis) is not None}
    if target.get("parameters") is not None:
        budget = of_parameters(target["parameters"], source.parameters)
    if budget is None:
        return [_exact(source, sizes)]
    _check_each(source, sizes)
    for axis in sizes.keys() & set(keep):
        raise ConfigError(f"{_KEY}.{axis}: prune.search.keep leaves this size alone. Remove it from one of them.")
    return candidates(source, budget, {**{axis: getattr(source.shape, axis) for axis in keep}, **sizes}, multiple_of)


def serving_warning(source: Architecture, shape: Shape) -> str | None:
    """If an engine would refuse or miscompute a model of this shape, say so, with the nearest that they all serve."""
    problems = serving.new_problems(source, source.resized(shape))
    if not problems:
        return None
    nearest = []
    for axis in ("num_attention_heads", "hidden_size", "num_hidden_layers"):
        if axis not in source.family.axes:
            continue
        others = (shape.with_sizes({axis: size}) for size in range(1, getattr(source.shape, axis) + 1))
        sizes = [
            getattr(other, axis)
            for other in others
            if other.num_attention_heads % other.num_key_value_heads == 0
            and not serving.new_problems(source, source.resized(other))
        ]
        if sizes:
            nearest.append(f"{_KEY}.{axis}={min(sizes, key=lambda size: abs(size - getattr(shape, axis)))}")
    cure = (
        f"The nearest that is served: {', or '.join(nearest)}." if nearest else f"{_KEY}.parameters finds one that is."
    )
    return f"{_KEY}: this shape cannot be served: {'; '.join(problems)}. {cure}"


def _check_each(source: Architecture, sizes: dict[str, int]) -> None:
    if source.family.experts is None and sizes.get("num_experts", 1) != 1:
        raise ConfigError(f"{_KEY}.num_experts: this model has no experts. Remove this key.")
    for axis, size in sizes.items():
        most = getattr(source.shape, axis)
        if axis not in source.family.axes and size != most:
            others = ", ".join(
                axis for axis in AXES if axis in source.family.axes and (source.family.experts or axis != "num_experts")
            )
            raise ConfigError(f"{_KEY}.{axis}: this cannot be cut in this model. Those that can: {others}.")
        if type(size) is not int or not 1 <= size <= most:
            raise ConfigError(
                f"{_KEY}.{axis}: {size!r} is impossible, as the source has {most}.\n"
                f"Use a whole number from 1 to {most}, or null to keep {most}."
            )
        if axis in ("hidden_size", "intermediate_size") and size < most and size % source.width_step:
            raise ConfigError(
                f"{_KEY}.{axis}: transformers 5 cannot run experts unless this is a multiple of {source.width_step}.\n"
                f"Use {_nearest(size, range(source.width_step, most + 1, source.width_step))}."
            )
    experts, layers = sizes.get("num_experts", source.shape.num_experts), source.shape.layers
    if not source.takes_experts(experts):
        groups = f", in {layers.expert_groups} groups of one size" if layers.expert_groups > 1 else ""
        possible = filter(source.takes_experts, range(1, source.shape.num_experts + 1))
        raise ConfigError(
            f"{_KEY}.num_experts: each token goes to {source.experts_per_token} experts{groups}.\n"
            f"Use {_nearest(experts, list(possible))}."
        )
    if sizes.get("num_hidden_layers", layers.fewest) < layers.fewest:
        raise ConfigError(
            f"{_KEY}.num_hidden_layers: this model needs {layers.fewest}, as its layers are of several kinds."
        )


def _exact(source: Architecture, sizes: dict[str, int]) -> Shape:
    _check_each(source, sizes)
    if not source.family.grouped_queries:  # Every head has its own key and value.
        heads = sizes.get("num_attention_heads", sizes.get("num_key_value_heads", source.shape.num_attention_heads))
        sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, **sizes}
    elif source.shape.num_attention_heads % sizes.get("num_key_value_heads", 1):  # Then whole groups go.
        sizes = {"num_attention_heads": sizes["num_key_value_heads"] * source.shape.group_size, **sizes}
    shape = source.shape.with_sizes(sizes)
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
    if source.derives_head_dim and shape.hidden_size != heads * shape.head_dim:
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

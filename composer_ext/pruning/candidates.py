"""The shapes that meet a count of parameters or of bytes, and which of them lie next to each other."""

import bisect
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from composer_ext.errors import ConfigError
from composer_ext.models import serving
from composer_ext.models.architecture import Architecture, Shape
from composer_ext.models.family import AXES

_KEY = "prune.target.parameters"
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9}
_FRACTIONS = (0.93, 0.87, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0)
_OF_HEADS = ("group_size", "num_key_value_heads")
_ALIGNED = ("hidden_size", "intermediate_size")
LEAST_SHARE = 0.95  # Of the largest candidate's parameters, that any other has.
# The sizes that vary on their own. The first that is free to takes up whatever the others leave of the budget.
_SIZES = ("intermediate_size", "num_hidden_layers", "hidden_size", "group_size", "num_key_value_heads", "num_experts")


class Budget(NamedTuple):
    """The most that a model may have of some measure, and how an error words that."""

    key: str
    most: int
    measure: Callable[[Architecture], int]
    text: Callable[[int], str]
    too_little: str


def of_parameters(parameters: object, of_source: int) -> Budget:
    count = _count(parameters, of_source)
    if count > of_source:
        raise ConfigError(f"{_KEY}: {count:,} is more than the source's {of_source:,}.")
    return Budget(_KEY, count, lambda model: model.parameters, "{:,}".format, "too few")


def candidates(source: Architecture, budget: Budget, fixed: Mapping[str, int], multiple_of: int | None) -> list[Shape]:
    """Return the shapes just within the budget that have the `fixed` sizes. The first cuts least apart from the FFN."""

    def size(shape: Shape) -> int:
        return budget.measure(source.resized(shape))

    if size(source.shape) <= budget.most and source.shape.with_sizes(fixed) == source.shape:
        return [source.shape]
    grid = _Grid(source, fixed, multiple_of, size)
    shapes = list(grid.largest_within(budget.most))
    if not shapes:
        limits = " with the sizes in prune.target and prune.search" if fixed else ""
        least = min(map(size, grid.smallest()), default=None)
        if least is None:
            raise ConfigError(f"{budget.key}: no shape that the engines serve goes{limits}. Name fewer sizes.")
        raise ConfigError(
            f"{budget.key}: {budget.text(budget.most)} is {budget.too_little}. "
            f"This model cannot go below {budget.text(least)}{limits}."
        )
    closest = max(map(size, shapes))
    near_the_budget = [shape for shape in dict.fromkeys(shapes) if size(shape) >= LEAST_SHARE * closest]
    return sorted(near_the_budget, key=lambda shape: _distance(shape, source.shape, _SIZES[1:]))


def short_cuts(shapes: Sequence[Shape], source: Shape) -> list[Shape]:
    """Return shapes to try in case the best is far from the first: the most even cut, and one of whole experts."""
    to_spare = [_SIZES, _SIZES[:-1]] if source.num_experts > 1 else [_SIZES]
    return [min(shapes, key=partial(_distance, second=source, sizes=sizes)) for sizes in to_spare]


def neighbours(shape: Shape, shapes: Sequence[Shape]) -> list[Shape]:
    """Return, for each size but the FFN's, the nearest shape with less of it and the nearest with more."""
    by_distance = sorted(shapes, key=lambda other: _distance(other, shape, _SIZES[1:]))
    found = []
    for name in _SIZES[1:]:
        found += [other for other in by_distance if getattr(other, name) < getattr(shape, name)][:1]
        found += [other for other in by_distance if getattr(other, name) > getattr(shape, name)][:1]
    return list(dict.fromkeys(found))


def _distance(first: Shape, second: Shape, sizes: Sequence[str]) -> float:
    return sum(math.log(getattr(first, name) / getattr(second, name)) ** 2 for name in sizes)


def _count(text: object, of_source: int) -> int:
    plain = re.sub(r"(?<=\d)[_,](?=\d{3}(?![\d%B]))", "", str(text).upper())  # Any other comma may be a decimal one.
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:E\+?\d+)?) ?([KMB%]?)", plain)
    if match is None or (not match[2] and float(match[1]) < 1):
        raise ConfigError(f"{_KEY}: {text!r} is not a count or a share. Write it like 90M, 1.3B or 7.5%.")
    if match[2] == "%":
        return int(float(match[1]) * of_source / 100)
    return round(float(match[1]) * _UNITS[match[2]])


def _alignment(size: int) -> int:
    """Quantisers work on blocks of up to 256 weights. A narrow model needs finer steps, to come near its budget."""
    return max(step for step in (2**power for power in range(9)) if step == 1 or 16 * step <= size)


class _Grid:
    """One size, the `filling` one, takes every aligned value. The others take a few, and make an outline."""

    def __init__(
        self, source: Architecture, fixed: Mapping[str, int], multiple_of: int | None, size: Callable[[Shape], int]
    ) -> None:
        fixed = {**{axis: getattr(source.shape, axis) for axis in AXES if axis not in source.family.axes}, **fixed}
        self.source, self.fixed, self.size = source, fixed, size
        full, family = source.shape, source.family
        self.steps = {
            name: math.lcm(multiple_of or _alignment(getattr(full, name)), source.width_step) for name in _ALIGNED
        }
        heads_fill_hidden = full.hidden_size == full.num_attention_heads * full.head_dim
        self.derives_hidden = (
            heads_fill_hidden
            and "hidden_size" in family.axes
            and (source.derives_head_dim or family.served_with_derived_head_dim)
        )
        bound = {
            *fixed,
            *(["hidden_size"] if self.derives_hidden else []),
            *([] if family.experts else ["num_experts"]),
        }
        self.free = [name for name in _SIZES if name not in bound]
        self.filling = self.free[0]
        self.steps["num_experts"] = full.layers.expert_groups

    def largest_within(self, budget: int) -> Iterator[Shape]:
        """Yield one shape for each outline that has any, unless it is sure to fall far short of an earlier one."""
        sizes, closest = self._options(self.filling), 0
        for outline in self._outlines():
            if self._measure(outline, sizes[-1]) < LEAST_SHARE * closest:
                continue
            fitting = bisect.bisect_right(sizes, budget, key=partial(self._measure, outline))
            for shape in self._first_allowed(map(outline, reversed(sizes[:fitting]))):
                closest = max(closest, self.size(shape))
                yield shape

    def smallest(self) -> Iterator[Shape]:
        for outline in self._outlines():
            yield from self._first_allowed(map(outline, self._options(self.filling)))

    def _measure(self, outline: Callable[[int], Shape], size: int) -> int:
        return self.size(outline(size))

    def _first_allowed(self, shapes: Iterator[Shape]) -> Iterator[Shape]:
        if self.filling == "intermediate_size":  # It has no bearing on what is allowed.
            shapes = itertools.islice(shapes, 1)
        return itertools.islice(filter(self._is_allowed, shapes), 1)

    def _options(self, name: str) -> list[int]:
        size, step = getattr(self.source.shape, name), self.steps.get(name, 1)
        if name in self.fixed:
            return [self.fixed[name]]
        if name == "group_size" and self.fixed.keys() >= {"num_attention_heads", "num_key_value_heads"}:
            return [max(1, self.fixed["num_attention_heads"] // self.fixed["num_key_value_heads"])]
        if name == self.filling or (name in _OF_HEADS and self.fixed.keys() & {"num_attention_heads", "hidden_size"}):
            return [*range(step, size, step), size]
        fractions = _FRACTIONS if name in self.free else ()
        return sorted({size, *(min(size, max(1, round(size * part / step)) * step) for part in fractions)})

    def _outlines(self) -> Iterator[Callable[[int], Shape]]:
        others = [name for name in _SIZES if name != self.filling]
        for sizes in itertools.product(*map(self._options, others)):
            yield partial(self._shape, dict(zip(others, sizes, strict=True)))

    def _shape(self, outline: dict[str, int], filling: int) -> Shape:
        sizes, head_dim = {**outline, self.filling: filling}, self.source.shape.head_dim
        groups = sizes["num_key_value_heads"]
        heads = groups * sizes["group_size"]
        hidden = heads * head_dim if self.derives_hidden else sizes["hidden_size"]
        del sizes["group_size"]
        return self.source.shape.with_sizes({**sizes, "hidden_size": hidden, "num_attention_heads": heads})

    def _is_allowed(self, shape: Shape) -> bool:
        source = self.source
        is_given = shape.hidden_size in (source.shape.hidden_size, self.fixed.get("hidden_size"))
        return (
            all(getattr(shape, axis) == size for axis, size in self.fixed.items())
            and (is_given or shape.hidden_size % self.steps["hidden_size"] == 0)
            and not serving.new_problems(source, source.resized(shape))
            and source.takes_experts(shape.num_experts)
            and shape.num_hidden_layers >= source.shape.layers.fewest
        )

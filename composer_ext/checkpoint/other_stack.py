"""Read a checkpoint from the other version of transformers, which stacks experts and names some weights differently."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from composer_ext.checkpoint.tree import Stored
from composer_ext.stack.weights import parts_of_stacked

Shape = tuple[int, ...]


def as_held(state: dict[str, Any], shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """Return a checkpoint's `state` with its weights, and its optimizers' state, under the names of `shapes`."""
    saved = state.get("model", {})
    layouts = _Layouts(parts_of_stacked(saved, shapes), parts_of_stacked(shapes, saved), saved, shapes)
    if not (layouts.to_join or layouts.to_split):
        return state
    result = {**state, "model": layouts.convert(saved)}
    if "optimizers" in state:
        result["optimizers"] = {name: _optimizer(held, layouts) for name, held in state["optimizers"].items()}
    return result


def _optimizer(saved: dict[str, Any], layouts: "_Layouts") -> dict[str, Any]:
    groups = []
    for group in saved["param_groups"]:
        converted = {**group, "params": list(layouts.convert(dict.fromkeys(group["params"])))}
        for key, value in group.items():
            if isinstance(value, dict) and "weights" in value:  # AdamMini's second moments, one for each row.
                converted[key] = {**value, "weights": layouts.convert(value["weights"])}
        groups.append(converted)
    return {"state": layouts.convert(saved.get("state", {})), "param_groups": groups}


class _Layouts:
    """`to_join` and `to_split` list the parts of each stacked weight: one that the model has, or the checkpoint."""

    def __init__(
        self,
        to_join: dict[str, list[str]],
        to_split: dict[str, list[str]],
        saved: Mapping[str, Stored],
        shapes: Mapping[str, Shape],
    ) -> None:
        def fits(stacked: Shape, part: Shape, count: int) -> bool:
            return math.prod(stacked) == count * math.prod(part)

        self.to_join = {
            name: parts for name, parts in to_join.items() if fits(shapes[name], saved[parts[0]].shape, len(parts))
        }
        self.to_split = {
            name: parts for name, parts in to_split.items() if fits(saved[name].shape, shapes[parts[0]], len(parts))
        }
        self.saved, self.shapes = saved, shapes

    def convert(self, by_weight: Mapping[str, Any]) -> dict[str, Any]:
        """Convert anything that is kept for each weight: the weight itself, or a dict of its optimizer state."""
        result = dict(by_weight)
        for name, parts in self.to_join.items():
            if all(part in result for part in parts):
                result[name] = _joined(
                    [result.pop(part) for part in parts], self.saved[parts[0]].shape, self.shapes[name]
                )
        for name, parts in self.to_split.items():
            if name in result:
                whole = result.pop(name)
                for number, part in enumerate(parts):
                    result[part] = _part(whole, number, len(parts), self.saved[name].shape, self.shapes[part])
        return result


def _joined(parts: list[Any], part_shape: Shape, shape: Shape) -> Any:
    first = parts[0]
    if isinstance(first, dict):
        return {key: _joined([part[key] for part in parts], part_shape, shape) for key in first}
    if not (isinstance(first, Stored) and first.shape):  # Such as the number of steps.
        return first
    size = math.prod(first.shape)

    def read(start: int, stop: int) -> Tensor:
        touched = range(start // size, math.ceil(stop / size))
        return torch.cat([parts[i].read(max(start - i * size, 0), min(stop - i * size, size)) for i in touched])

    return Stored(shape if first.shape == part_shape else (size * len(parts),), first.dtype, read)


def _part(whole: Any, number: int, count: int, whole_shape: Shape, shape: Shape) -> Any:
    if isinstance(whole, dict):
        return {key: _part(value, number, count, whole_shape, shape) for key, value in whole.items()}
    if not (isinstance(whole, Stored) and whole.shape):
        return whole
    size = math.prod(whole.shape) // count

    def read(start: int, stop: int) -> Tensor:
        return whole.read(number * size + start, number * size + stop)

    return Stored(shape if whole.shape == whole_shape else (size,), whole.dtype, read)

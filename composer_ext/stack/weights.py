"""How the two versions of transformers hold and name weights. They differ mostly for a mixture of experts.

Version 4 has a module for each expert, and model files are laid out so. Version 5 stacks a layer's experts in two
weights: `gate_up_proj`, with each expert's gate rows and then its up rows, and `down_proj`.
"""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from composer_ext import stack
from composer_ext.tensors.streaming import LazyTensor

_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<number>\d+)\.(?P<projection>\w+)\.weight")
# The stacked weight that each projection is in, and its place within its expert.
_PROJECTIONS = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1)),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj", 0)),
}
# What version 5 may call a part of a name, in GPT-NeoX, Granite MoE, Mixtral and PhiMoE.
_RENAMED = (
    ("embed_out.", "lm_head."),
    (".input_linear.weight", ".experts.gate_up_proj"),
    (".output_linear.weight", ".experts.down_proj"),
    (".router.layer.", ".router."),
    (".block_sparse_moe.", ".mlp."),
    (".gate.weight", ".router.weight"),
)


def parts_of_stacked(names_in_4: Collection[str], names_in_5: Collection[str]) -> dict[str, list[str]]:
    """For each weight that only version 5 has, list version 4's weights whose elements it holds, end to end."""
    places: dict[str, list[tuple[int, int, str]]] = {}
    for name in names_in_4:
        if name in names_in_5:
            continue
        new_name, number, place = name, 0, 0
        match = _EXPERT.fullmatch(name)
        if match and match["projection"] in _PROJECTIONS:
            weight, place = _PROJECTIONS[match["projection"]]
            new_name, number = f"{match['experts']}.{weight}", int(match["number"])
        for old, new in _RENAMED:
            if new_name not in names_in_5:
                new_name = new_name.replace(old, new)
        if new_name in names_in_5:
            places.setdefault(new_name, []).append((number, place, name))
    return {new_name: [name for *_, name in sorted(parts)] for new_name, parts in places.items()}


def restacked(model: Any) -> int:
    """Return how many of a model's weights version 5 stacks as it loads them, since the files hold them apart."""
    if not stack.IS_CURRENT:
        return 0
    from transformers.core_model_loading import revert_weight_conversion

    stacks = {
        name: weight.detach() for name, weight in model.named_parameters() if weight.ndim == 3 and ".experts." in name
    }
    in_files = revert_weight_conversion(model, dict(stacks)) if stacks else {}
    return sum(weight.numel() for weight in in_files.values() if weight.ndim == 2)


def as_in_files(model: Any, weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Lay a model's weights out as `save_pretrained` would, which is what version 4 and serving engines read."""
    if not stack.IS_CURRENT:
        return dict(weights)
    from transformers.core_model_loading import revert_weight_conversion

    @functools.lru_cache(1)  # The parts of one weight are written one after another.
    def parts_of(name: str) -> dict[str, torch.Tensor]:
        return revert_weight_conversion(model, {name: weights[name].produce().view(weights[name].shape)})

    def part(name: str, part_name: str) -> torch.Tensor:
        return parts_of(name)[part_name]

    placeholders = {name: torch.empty(weight.shape, device="meta") for name, weight in weights.items()}
    in_files = revert_weight_conversion(model, placeholders)
    result = {name: weight for name, weight in weights.items() if name in in_files}
    for name in (name for name in weights if name not in in_files):
        for part_name, placeholder in revert_weight_conversion(model, {name: placeholders[name]}).items():
            produce = functools.partial(part, name, part_name)
            result[part_name] = LazyTensor(tuple(placeholder.shape), weights[name].dtype, produce)
    # A weight that the files hold joined with another cannot be written alone. Version 5 also loads its own layout.
    is_complete = all(name in result and result[name].shape == whole.shape for name, whole in in_files.items())
    return result if is_complete else dict(weights)


def origins_in_files(model: Any, name: str) -> dict[str, torch.Tensor]:
    """Return views of a weight, by the names that `as_in_files` gives its parts."""
    weight = model.get_parameter(name).detach()
    if not stack.IS_CURRENT:
        return {name: weight}
    from transformers.core_model_loading import revert_weight_conversion

    parts = revert_weight_conversion(model, {name: weight.to("meta")})
    if len(parts) == 1:
        return dict.fromkeys(parts, weight)

    def place(part: str) -> tuple[int, int]:
        found = _EXPERT.fullmatch(part)
        assert found is not None
        return int(found["number"]), _PROJECTIONS[found["projection"]][1]

    return dict(zip(sorted(parts, key=place), weight.flatten(0, 1).chunk(len(parts)), strict=True))

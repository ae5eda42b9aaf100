"""Multimodal wrappers: a language model beside towers for images or audio, which come out as they went in."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def is_wrapper(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get("text_config"), dict)


def tower_modules(model: Any) -> dict[str, nn.Module]:
    """Return, by path, all but the language model, its output layer and what we have added."""
    if model.config.get_text_config() is model.config:
        return {}
    ours = [model.get_decoder(), model.get_output_embeddings(), getattr(model, "token_rows", None)]
    own = {module for part in ours if part is not None for module in part.modules()}
    return {path: module for path, module in model.named_modules() if module not in own}


def tower_weights(model: Any) -> dict[str, Tensor]:
    frozen = getattr(model, "tower_names", ())
    found = {name: model.get_buffer(name) for name in frozen}
    for path, module in tower_modules(model).items():
        found.update(module.named_parameters(path, recurse=False))
    return found


def freeze_towers(model: Any, dtype: torch.dtype) -> None:
    """Make their weights buffers, which are saved, but are neither trained, sharded nor rounded to `dtype`."""
    weights = tower_weights(model)
    for name, weight in weights.items():
        path, _, own_name = name.rpartition(".")
        delattr(model.get_submodule(path), own_name)
        model.get_submodule(path).register_buffer(
            own_name, weight.detach().to(torch.promote_types(weight.dtype, dtype))
        )
    model.tower_names = tuple(weights)


def sizes(model: Any) -> dict[str, Any]:
    """Return the model's `parameters`, and a wrapper's `language_parameters` too."""
    towers = sum(weight.numel() for weight in tower_weights(model).values())
    total = model.num_parameters() + towers * bool(getattr(model, "tower_names", ()))
    return {"parameters": total, **({"language_parameters": total - towers} if towers else {})}

"""Whether a model can train on packed rows, in which each example must see only itself."""

import inspect
from typing import Any

import numpy as np
import torch

from composer_ext.data.batching.microbatches import collate
from composer_ext.errors import ConfigError, first_line
from composer_ext.models.families import FAMILIES
from composer_ext.models.packed_attention import needs_mask
from composer_ext.models.placement import placement_of
from composer_ext.objectives.causal_lm import inputs_of


def is_known_to_pack(model: Any, longest: int) -> bool:
    """Whether that is exact and fast, by its family. The model needs no weights."""
    family = FAMILIES.get(model.config.get_text_config().model_type)
    return family is not None and not (family.is_recurrent or needs_mask(model) or _has_shorter_window(model, longest))


def require_packable(model: Any, longest: int) -> None:
    """Try any other model on a few tokens."""
    problem = None if is_known_to_pack(model, longest) else _problem(model, longest)
    if problem:
        raise ConfigError(f"finetune.packing: this model cannot be packed: {problem}.\nSet finetune.packing=auto.")


def _has_shorter_window(model: Any, longest: int) -> bool:
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    return bool(window and window < longest and getattr(config, "use_sliding_window", True))


@torch.no_grad()
def _problem(model: Any, longest: int) -> str | None:
    if _has_shorter_window(model, longest):
        return "its sliding window would be lost"
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return "it takes no positions"

    def logits_after(other: list[int]) -> torch.Tensor:
        batch, device = collate([[np.array(other), np.array([7, 8, 9])]]), placement_of(model).device
        moved = {key: value.to(device) for key, value in batch.items() if torch.is_tensor(value)}
        return model(**inputs_of(model, moved), use_cache=False).logits[0, 3:].float()

    was_training = model.training
    model.eval()
    try:
        first, second = logits_after([1, 2, 3]), logits_after([4, 5, 6])
    except Exception as error:  # Such as ALiBi, which is built from a mask of two dimensions.
        return f"it takes no mask for each pair of tokens ({first_line(error)})"
    model.train(was_training)
    if not torch.allclose(first, second, rtol=0, atol=1e-4 * float(first.abs().max())):
        return "its examples would see each other"
    return None

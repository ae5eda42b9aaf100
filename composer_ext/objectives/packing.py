"""Whether a model can train on packed rows, in which each example must see only itself."""

import inspect

import torch
from transformers import PreTrainedModel

from composer_ext.errors import ConfigError, first_line
from composer_ext.models.placement import placement_of
from composer_ext.objectives.causal_lm import inputs_of


def require_packable(model: PreTrainedModel, row_length: int) -> None:
    problem = _problem(model.eval(), row_length)
    model.train()
    if problem:
        raise ConfigError(f"finetune.packing: this model cannot be packed: {problem}.\nSet finetune.packing=false.")


@torch.no_grad()
def _problem(model: PreTrainedModel, row_length: int) -> str | None:
    window = getattr(model.config.get_text_config(), "sliding_window", None)
    if window and window < row_length and getattr(model.config.get_text_config(), "use_sliding_window", True):
        return "its sliding window would be lost"
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return "it takes no positions"

    # Two rows of two examples each. They end in the same one, whose logits must not depend on the other.
    rows = torch.tensor([[1, 2, 3, 7, 8, 9], [4, 5, 6, 7, 8, 9]], device=placement_of(model).device)
    lengths = torch.tensor([[3, 3], [3, 3]], device=placement_of(model).device)
    try:
        logits = model(**inputs_of(model, {"input_ids": rows, "lengths": lengths}), use_cache=False).logits
    except Exception as error:  # Such as ALiBi, which is built from a mask of two dimensions.
        return f"it takes no mask for each pair of tokens ({first_line(error)})"
    first, second = logits[:, 3:].float()
    if not torch.allclose(first, second, rtol=0, atol=1e-4 * float(first.abs().max())):
        return "its examples would see each other"
    return None

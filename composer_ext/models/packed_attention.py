"""Run a stock model on a row of several examples, each of which sees only itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from composer_ext import stack
from composer_ext.models.placement import placement_of


@dataclass(frozen=True)
class _ByExample:
    """Stock SDPA, with a row for each example if the row is packed. It needs no mask, so a GPU's flash kernel runs."""

    stock: Callable[..., Any]

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any) -> Any:
        if "by_example" not in options:
            return self.stock(module, query, key, value, *mask, **options)
        by_example, in_row = options.pop("by_example"), options.pop("in_row")
        options.pop("attention_mask", None)
        if query.is_cpu:
            return self._one_by_one(module, (query, key, value), by_example, options), None
        apart = [
            states[0]
            .transpose(0, 1)
            .index_select(0, by_example.flatten())
            .unflatten(0, by_example.shape)
            .transpose(1, 2)
            for states in (query, key, value)
        ]
        outputs, _ = self.stock(module, *apart, None, **options)
        return outputs.flatten(0, 1).index_select(0, in_row)[None], None

    @torch.compiler.disable
    def _one_by_one(self, module: Any, states: tuple[Tensor, ...], by_example: Tensor, options: Any) -> Tensor:
        """On a CPU, padding costs more than calls do."""
        lengths = (by_example[:, -1] - by_example[:, 0] + 1).tolist()
        examples = zip(*(each.split(lengths, dim=2) for each in states), strict=True)
        return torch.cat([self.stock(module, *example, None, **options)[0] for example in examples], dim=1)


def needs_mask(model: Any) -> bool:
    """Whether its attention is eager, or its own, and so cannot be told where the examples are."""
    config = model.config.get_text_config()
    takes_options = model.is_backend_compatible() and config.model_type not in stack.DROPS_ATTENTION_OPTIONS
    return not (config._attn_implementation in ("sdpa", "flash_attention_2") and takes_options)


def packed_inputs(model: Any, batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """`batch` is one that `microbatches.collate` packed."""
    inputs = {"position_ids": batch["position_ids"]}
    if needs_mask(model):
        return {**inputs, "attention_mask": _mask(model, batch["position_ids"][0])}
    if model.config.get_text_config()._attn_implementation == "flash_attention_2":  # It goes by the positions.
        return inputs
    if not isinstance(ALL_ATTENTION_FUNCTIONS["sdpa"], _ByExample):  # For good: the backward pass may recompute.
        ALL_ATTENTION_FUNCTIONS["sdpa"] = _ByExample(ALL_ATTENTION_FUNCTIONS["sdpa"])
    return {**inputs, "by_example": batch["by_example"], "in_row": batch["in_row"]}


def _mask(model: Any, positions: Tensor) -> Tensor:
    device = positions.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else placement_of(model).dtype
    places = torch.arange(len(positions), device=positions.device)
    is_hidden = (places > places[:, None]) | (places < (places - positions)[:, None])
    return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, torch.finfo(dtype).min)[None, None]

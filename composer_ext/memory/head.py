"""Run a stock causal model up to its output layer, so that the loss can do without the full logits."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.memory.loss import Logits
from composer_ext.models import token_rows
from composer_ext.models.logits import Transform
from composer_ext.parallel import compat

# By output layer: whether its model does to its outputs just what the config says.
_is_understood: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def at_head(model: Any, inputs: Mapping[str, Tensor], use: Callable[[Logits], Tensor]) -> Tensor:
    """Return `use(logits)`. It runs in the output layer's place, which is while FSDP has that layer's weights whole."""
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and _is_understood.get(head, True):
        result = _in_place_of_head(model, head, inputs, use)
        if _is_understood.setdefault(head, False):
            return result
    return use(Logits(model(**inputs, use_cache=False).logits.flatten(0, -2)))


def _in_place_of_head(
    model: Any, head: nn.Linear, inputs: Mapping[str, Tensor], use: Callable[[Logits], Tensor]
) -> Tensor:
    """The model gets a few known numbers from its output layer, and what it makes of them shows its transform."""
    transform = Transform.of(model.config)
    results: list[Tensor] = []

    def forward(hidden: Tensor) -> Tensor:
        logits = Logits(hidden.flatten(0, -2), head.weight, head.bias, transform)
        if rows := token_rows.of(model):
            logits = logits._replace(added=rows.logits(logits.hidden), added_to=rows.ids)
        results.append(use(logits))
        return _known_outputs(hidden.device)

    def put_result_in(_: nn.Module, __: Any, output: Any) -> None:
        if not results:
            return
        if head not in _is_understood:
            expected = transform(_known_outputs(output.logits.device))
            _is_understood[head] = output.logits.shape == expected.shape and output.logits.float().allclose(expected)
        output.logits = results.pop()  # FSDP starts its backward pass from the outputs that it saw.

    vars(head)["forward"] = forward
    try:
        with compat.unwrapped(model).register_forward_hook(put_result_in, prepend=True):
            return model(**inputs, use_cache=False).logits
    finally:
        del head.forward


def _known_outputs(device: torch.device) -> Tensor:
    return torch.linspace(-64, 64, 8, device=device).view(1, 1, -1)


def logits_of(model: Any, inputs: Mapping[str, Tensor]) -> Logits:
    """Return the logits of a model whose output layer is not sharded, not yet multiplied out."""
    found: list[Logits] = []

    def keep(logits: Logits) -> Tensor:
        found.append(logits)
        return logits.hidden.new_zeros(())

    at_head(model, inputs, keep)
    return found.pop()

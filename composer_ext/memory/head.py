"""Run a stock causal model up to its output layer, so that the loss can do without the full logits."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from composer_ext.memory.loss import Logits

_alters_its_logits: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _HeadOutput(NamedTuple):
    tensor: Tensor
    version: int  # The tensor's version counter as the output layer returned it. Any in-place change raises it.

    def reached_unchanged(self, model_output: Tensor) -> bool:
        # Not `is`: backward hooks, which a callback may add, return a view of the tensor.
        return model_output.is_set_to(self.tensor) and self.tensor._version == self.version


def at_head(model: Any, inputs: Mapping[str, Tensor], use: Callable[[Logits], Tensor]) -> Tensor:
    """Return `use(logits)`. It runs in the output layer's place, which is while FSDP has that layer's weights whole."""
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and head not in _alters_its_logits:
        head_outputs: list[_HeadOutput] = []

        def in_place_of_head(hidden: Tensor) -> Tensor:
            result = use(Logits(hidden.flatten(0, -2), head.weight, head.bias))
            head_outputs.append(_HeadOutput(result, result._version))
            return result

        vars(head)["forward"] = in_place_of_head
        try:
            output = model(**inputs, use_cache=False).logits
        finally:
            del head.forward
        if head_outputs and head_outputs[0].reached_unchanged(output):
            return output
        _alters_its_logits.add(head)  # It scales or caps them, as Gemma 2 does, so they must be computed whole.
    return use(Logits(model(**inputs, use_cache=False).logits.flatten(0, -2)))


def logits_of(model: Any, inputs: Mapping[str, Tensor]) -> Logits:
    """Return the logits of a model whose output layer is not sharded, not yet multiplied out."""
    found: list[Logits] = []

    def keep(logits: Logits) -> Tensor:
        found.append(logits)
        return logits.hidden.new_zeros(1, 1, 1).float()

    at_head(model, inputs, keep)
    return found[-1]

"""Run calibration text through a model one layer at a time, and look inside the layers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

from torch import Tensor, nn

from composer_ext import stack
from composer_ext.calibration.activations import ActivationCache
from composer_ext.calibration.text import Calibration
from composer_ext.models.decoder import DecoderModules

Arguments = dict[int, dict[str, Any]]  # What a model passes to a layer besides the hidden states, by their length.


def first_states(decoder: DecoderModules, calibration: Calibration) -> ActivationCache:
    """Return what enters the first layer. Some families scale it after the embedding."""
    return calibration.hold(
        input_of(decoder.layers[0].module, partial(decoder.model.base_model, batch.ids, use_cache=False))
        for batch in calibration.on_this_rank(decoder.device)
    )


def layer_arguments(decoder: DecoderModules, calibration: Calibration) -> list[Arguments]:
    """Layers that differ in their window get different masks. The layers themselves are not run."""
    arguments: list[Arguments] = [{} for _ in decoder.layers]

    def note(index: int, hidden: Tensor, **given: Any) -> Any:
        arguments[index][hidden.shape[1]] = given
        return stack.as_layer_output(hidden)

    with ExitStack() as patches:
        for index, layer in enumerate(decoder.layers):
            patches.enter_context(patch.object(layer.module, "forward", partial(note, index)))
        for row in {batch.ids.shape[1]: batch.ids[:1] for batch in calibration.on_this_rank(decoder.device)}.values():
            decoder.model.base_model(row, use_cache=False)
    return arguments


class _Reached(Exception):
    """Ends a forward pass at the module of interest."""


def input_of(module: nn.Module, run: Callable[[], Any]) -> Tensor:
    found: list[Tensor] = []

    def stop(_: nn.Module, inputs: tuple[Tensor]) -> None:
        found.append(inputs[0])
        raise _Reached

    with module.register_forward_pre_hook(stop), suppress(_Reached):
        run()
    return found.pop()


class Call(NamedTuple):
    input: Tensor
    output: Tensor


@contextmanager
def recording(*modules: nn.Module) -> Iterator[dict[nn.Module, Call]]:
    """Yield a dict that holds each module's latest call."""
    calls: dict[nn.Module, Call] = {}

    def note(module: nn.Module, inputs: tuple[Tensor], output: Any) -> None:
        calls[module] = Call(inputs[0], stack.hidden_states(output))

    with ExitStack() as hooks:
        for module in set(modules):
            hooks.enter_context(module.register_forward_hook(note))
        yield calls

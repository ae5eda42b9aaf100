"""Run calibration text through a model one layer at a time, and look inside the layers."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Self
from unittest.mock import patch

from torch import Tensor, nn

from composer_ext import stack
from composer_ext.calibration.activations import ActivationCache
from composer_ext.calibration.text import Calibration
from composer_ext.models.decoder import Arguments, DecoderModules

_CARRIED = "shared_kv_states"  # Gemma 4's layers leave keys and values in it for later ones.


def first_states(decoder: DecoderModules, calibration: Calibration) -> ActivationCache:
    """Return what enters the first layer. Some families scale it after the embedding."""
    return calibration.hold(
        input_of(decoder.layers[0].module, partial(decoder.model.base_model, batch.ids, use_cache=False))
        for batch in calibration.on_this_rank(decoder.device)
    )


class LayerArguments:
    """What one model passes to its layers, for each batch of a text. Masks differ between layers.

    The layers themselves are not run to find out. Each model that goes through the text needs its own `branch`.
    """

    def __init__(self, decoder: DecoderModules, calibration: Calibration) -> None:
        self.decoder = decoder
        self._ids = [batch.ids for batch in calibration.on_this_rank(decoder.device)]
        self._carried: list[dict[str, Any]] = [{} for _ in self._ids]
        self._latest: dict[int, list[Arguments]] = {}  # The branches share it.
        self._depend_on_tokens = bool(decoder.family.per_layer_tables) or decoder.family.is_opaque
        self._returns_tuples = not stack.IS_CURRENT or (decoder.family.is_opaque and self._first_returns_a_tuple())
        one_of_each = {} if self._depend_on_tokens else {ids.shape[1]: ids[:1] for ids in self._ids}
        self._by_length = {length: self._passed(ids) for length, ids in one_of_each.items()}

    def _first_returns_a_tuple(self) -> bool:
        outputs = []

        def stop(_: nn.Module, __: Any, output: Any) -> None:
            outputs.append(output)
            raise _Reached

        with self.decoder.layers[0].module.register_forward_hook(stop), suppress(_Reached):
            self.decoder.model.base_model(self._ids[0][:1, :2], use_cache=False)
        return isinstance(outputs[0], tuple)

    def branch(self) -> Self:
        branch = copy.copy(self)
        branch._carried = [dict(carried) for carried in self._carried]  # noqa: SLF001
        return branch

    def __getitem__(self, index: int) -> list[Arguments]:
        if not self._depend_on_tokens:
            return [self._by_length[ids.shape[1]][index] for ids in self._ids]
        if index not in self._latest:
            self._latest.clear()
            self._latest[index] = [_compact(self._passed(ids, last=index)[index]) for ids in self._ids]
        return [
            each._replace(named={**each.named, _CARRIED: carried}) if _CARRIED in each.named else each
            for each, carried in zip(self._latest[index], self._carried, strict=True)
        ]

    def _passed(self, ids: Tensor, last: int | None = None) -> list[Arguments]:
        passed: list[Arguments] = []

        def note(hidden: Tensor, *positional: Any, **named: Any) -> Any:
            passed.append(Arguments(positional, named))
            if len(passed) - 1 == last:
                raise _Reached
            return (hidden, None, None) if self._returns_tuples else hidden

        with ExitStack() as patches, suppress(_Reached):
            for layer in self.decoder.layers:
                patches.enter_context(patch.object(layer.module, "forward", note))
            self.decoder.model.base_model(ids, use_cache=False)
        return passed


def _compact(arguments: Arguments) -> Arguments:
    """One layer's slice of a tensor would keep all of it."""
    return arguments._replace(
        positional=tuple(
            each.contiguous() if isinstance(each, Tensor) and each.ndim == 3 else each for each in arguments.positional
        )
    )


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
        calls[module] = Call(inputs[0], stack.hidden_states(output).clone())  # Falcon's layer adds to it in place.

    with ExitStack() as hooks:
        for module in set(modules):
            hooks.enter_context(module.register_forward_hook(note))
        yield calls

"""Compile a model's blocks and its loss. The blocks share their graphs, so the time does not grow with the depth."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException

from composer_ext.errors import first_line
from composer_ext.models import hub

log = logging.getLogger(__name__)


class Compiled:
    """A function that runs as it is once any compilation has failed, as it does on a machine with no compiler."""

    has_failed = False

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.function, self._compiled = function, torch.compile(function, **options)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if not Compiled.has_failed:
            try:
                return self._compiled(*inputs, **named)
            except TorchDynamoException as error:
                log.info("This run is not compiled: %s", first_line(error))
                Compiled.has_failed = True
        return self.function(*inputs, **named)


def compile_blocks(model: Any, options: dict[str, Any]) -> None:
    """Call this before anything else wraps them. A model in training is measured uncompiled, which saves a graph."""
    is_trained = any(weight.requires_grad for weight in model.parameters())

    def forward(compiled: Compiled) -> Callable[..., Any]:
        def run(*inputs: Any, **named: Any) -> Any:
            return (compiled.function if is_trained and not torch.is_grad_enabled() else compiled)(*inputs, **named)

        return run

    for block in hub.blocks_of(model):
        block.forward = forward(Compiled(block.forward, **options))
    model.has_compiled_blocks = True


def is_compiled(model: Any) -> bool:
    return getattr(model, "has_compiled_blocks", False) and not Compiled.has_failed

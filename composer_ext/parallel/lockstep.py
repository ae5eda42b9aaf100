"""Let ranks run a sharded model as often as each needs to."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from composer_ext.parallel import collectives
from composer_ext.parallel.runtime import Runtime

_CHANNEL = "lockstep"

Lockstep = Callable[[], AbstractContextManager[Any]]


def lockstep_of(model: Any, runtime: Runtime) -> Lockstep | None:
    """Return what all ranks must enter while any runs a frozen model, or None if that is not sharded."""
    if not isinstance(model.base_model, FSDPModule):
        return None

    def run_idly() -> None:
        with runtime.autocast():
            model.base_model(torch.zeros(1, 1, dtype=torch.long, device=runtime.device), use_cache=False)

    return partial(_in_lockstep, model.base_model, run_idly)


@contextmanager
def _in_lockstep(module: Any, run_idly: Callable[[], object]) -> Iterator[None]:
    """Each call of `module` gathers weights from all ranks. So a rank that is done runs it idly until all are."""

    def announce(*_: object) -> None:
        collectives.gather(True, _CHANNEL)

    with module.register_forward_pre_hook(announce, prepend=True):
        yield
    while any(collectives.gather(False, _CHANNEL)):
        run_idly()

"""Let ranks run a sharded model as often as each needs to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn

from composer_ext.parallel import collectives

_CHANNEL = "lockstep"


@contextmanager
def in_lockstep(module: nn.Module, run_idly: Callable[[], object]) -> Iterator[None]:
    """Each call of `module` gathers weights from all ranks. So a rank that is done runs it idly until all are."""

    def announce(*_: object) -> None:
        collectives.gather(True, _CHANNEL)

    with module.register_forward_pre_hook(announce, prepend=True):
        yield
    while any(collectives.gather(False, _CHANNEL)):
        run_idly()

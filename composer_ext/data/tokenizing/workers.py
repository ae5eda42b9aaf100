"""Apply a function on all cores, and keep the order."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from composer_ext import machine
from composer_ext.errors import ComposerExtError

Item = TypeVar("Item")
Result = TypeVar("Result")

_AHEAD = 4  # Items that are read before their turn, for each worker.
_function: Callable[[Any], Any]  # In a worker.


def in_order(
    function: Callable[[Item], Result], items: Iterable[Item], parallel: bool
) -> Generator[Result, None, None]:
    """The workers are forked, which spares each the seconds that transformers takes to import."""
    count = machine.cores()
    if not parallel or count == 1 or multiprocessing.current_process().daemon:  # A daemon may have no children.
        yield from map(function, items)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (function,))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) > _AHEAD * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise ComposerExtError(
            "A process that was tokenizing was killed, perhaps for lack of memory.\n"
            "The same command resumes. Under `taskset -c 0-3` it uses four processes."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads do not survive a fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all processes, and the parent answers it.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphan would wait for work forever, and hold the locks that it inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)

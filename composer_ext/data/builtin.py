"""A corpus that every Python installation holds: the language reference and the library's source."""

import sys
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path

from composer_ext.data.records import Record, passages

VERSION = sys.version


def _code() -> Iterator[Record]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if path.stem in sys.stdlib_module_names:  # Leaves out sitecustomize.py and the like.
            with tokenize.open(path) as lines:
                yield from passages(path.name, lines)


def _docs() -> Iterator[Record]:
    from pydoc_data.topics import topics

    # Long topics quote short ones whole. Repeats would leak training text into the held-out split.
    for name, text in sorted(topics.items()):
        body = text.strip().split("\n", 2)[-1]
        if not any(body in other and (len(other), key) > (len(text), name) for key, other in topics.items()):
            yield from passages(name, text.splitlines(keepends=True))


DOMAINS = {"code": _code, "docs": _docs}

"""Data that every Python installation holds: the language reference, the library's source, and its docstrings."""

import ast
import itertools
import sys
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path

from composer_ext.data.reading.records import Record, passages

VERSION = sys.version
SIZE = 1 << 20  # Of a domain, very roughly.


def _modules() -> list[Path]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return [path for path in paths if path.stem in sys.stdlib_module_names]  # Leaves out sitecustomize.py and the like.


def _code() -> Iterator[Record]:
    for path in _modules():
        with tokenize.open(path) as lines:
            yield from passages(path.name, lines)


def _questions() -> Iterator[Record]:
    """Ask what each public function does, and answer with the first paragraph of its docstring."""
    answers = set()  # A repeat could leak training text into the held-out split.
    for path in _modules():
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                docstring = ast.get_docstring(node) or ""
                first_paragraph, _, _ = docstring.partition("\n\n")
                answer = " ".join(first_paragraph.split())
                if 30 <= len(answer) <= 200 and answer not in answers:
                    answers.add(answer)
                    question = f"What does `{path.stem}.{node.name}` do in Python?"
                    yield Record(f"{path.name}, line {node.lineno}", {"prompt": question, "response": answer})


def _docs() -> Iterator[Record]:
    from pydoc_data.topics import topics

    # Long topics quote short ones whole. Repeats would leak training text into the held-out split.
    for name, text in sorted(topics.items()):
        body = text.strip().split("\n", 2)[-1]  # Without the title and its underline.
        # Of two topics of one length, the later name counts as the longer, so that one of a pair of twins is kept.
        longer_topics = (other for key, other in topics.items() if (len(other), key) > (len(text), name))
        if not any(body in other for other in longer_topics):
            yield from passages(name, text.splitlines(keepends=True))


def _pairs() -> Iterator[Record]:
    """The rejected answer is that to the next question."""
    for (where, this), (_, following) in itertools.pairwise(_questions()):
        yield Record(where, {"prompt": this["prompt"], "chosen": this["response"], "rejected": following["response"]})


# By what a recipe reads.
DOMAINS = {
    "anything": {"code": _code, "docs": _docs},
    "chats": {"docstrings": _questions},
    "pairs": {"docstring_pairs": _pairs},
}

"""OmegaConf's `${...}`: a bound on what it can expand to, and the way to write it literally."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from omegaconf import DictConfig, ListConfig
from omegaconf.grammar_visitor import GrammarVisitor

MOST_REFERENCES = 2_000
MOST_CHARACTERS = 1 << 20


@contextmanager
def bounded() -> Iterator[None]:
    """Refuse references that multiply. OmegaConf has no limit, and follows each reference anew wherever it is used."""
    visit = GrammarVisitor.visitInterpolation
    references = characters = 0

    def counting_visit(visitor: GrammarVisitor, context: Any) -> Any:
        nonlocal references, characters
        references += 1
        if references <= MOST_REFERENCES:
            result = visit(visitor, context)
            characters += len(str(result))
            if characters <= MOST_CHARACTERS:
                return result
        raise ValueError(
            f"a recipe's ${{...}} may be followed {MOST_REFERENCES:,} times and give {MOST_CHARACTERS:,} characters."
        )

    with patch.object(GrammarVisitor, "visitInterpolation", counting_visit):
        yield


def resolved(value: Any) -> Any:
    """Return plain dicts and lists. `OmegaConf.to_container` copies sections without `bounded` counting them."""
    if isinstance(value, DictConfig):
        return {key: resolved(value[key]) for key in value}
    if isinstance(value, ListConfig):
        return [resolved(value[index]) for index in range(len(value))]
    return value


def escaped(value: Any) -> Any:
    """Return resolved values in the form that resolves to them again."""
    if isinstance(value, dict):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [escaped(inner) for inner in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + r"\${", value)
    return value

"""The errors that users see as a few lines, without a traceback."""

import difflib
from collections.abc import Iterable


class ComposerExtError(Exception):
    """A failure whose message says all there is to say."""

    exit_code = 1


class InputError(ComposerExtError, ValueError):
    """Something that the user supplied is wrong."""

    exit_code = 2


class ConfigError(InputError):
    """A key or a value is wrong. The message starts with the key."""


class DataError(InputError):
    """A data file is broken, empty or too small. The message starts with the file."""


class CheckpointError(InputError):
    """A checkpoint is damaged or does not fit the run."""


class SaveError(ComposerExtError):
    """A checkpoint could not be written."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or all of them if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1, cutoff=0.7)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]}?"
    return f"Choose from: {', '.join(sorted(by_lower_case.values()))}."


def first_line(error: BaseException) -> str:
    """Describe a third party's exception in one line."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__

"""The errors that users see as a few lines, without a traceback."""

import difflib
import errno
import re
import ssl
from collections.abc import Iterable, Iterator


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


class StoreError(ComposerExtError):
    """An object store stayed out of reach."""


class DivergedError(ComposerExtError):
    """Training broke the model."""

    @classmethod
    def at(cls, what: str, batch: int) -> "DivergedError":
        """`what` is not finite after `batch` updates."""
        if batch == 0:
            return cls(
                f"{what} is not finite before any training, so the learning rate is not the cause.\n"
                "The model overflows on this data. Try precision=fp32, and check the model with `composer-ext eval`."
            )
        return cls(
            f"{what} is not finite after batch {batch}, so the run stops. Its earlier checkpoints are kept.\n"
            "Try a lower optimizer.lr in a new save_folder, with load_path and load_weights_only=true."
        )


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


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error) or "out of memory" in str(error)


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an error and those that led to it. Libraries bury the operating system's under their own."""
    cause: BaseException | None = error
    while cause is not None:
        yield cause
        cause = cause.__cause__ or cause.__context__


_DISK_PROBLEMS = {
    errno.ENOSPC: "the disk is full (no space left). Free some space and run the same command again",
    errno.EDQUOT: "the disk quota is used up. Free some space and run the same command again",
    errno.EFBIG: "File too large for this file system or this job's limits",
    errno.EROFS: "the file system is read-only",
    errno.EACCES: "permission is denied",
    errno.EPERM: "the file system does not permit this",
    errno.EIO: "the disk reports an input/output error",
}


def disk_problem(error: BaseException) -> str | None:
    """If the error comes from a disk that is full, read-only or failing, say so, with the file if that is known."""
    for cause in causes(error):
        from_rust = re.search(r"\(os error (\d+)\)", str(cause))  # tokenizers and safetensors give only text.
        number = int(from_rust[1]) if from_rust else getattr(cause, "errno", None)
        if number in _DISK_PROBLEMS and not isinstance(cause, ssl.SSLError):  # Its numbers are OpenSSL's.
            file = getattr(cause, "filename", None)
            return f"{file}: {_DISK_PROBLEMS[number]}" if file else _DISK_PROBLEMS[number]
    return None

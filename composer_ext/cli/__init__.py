"""The `composer-ext` command."""

import argparse
import io
import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tqdm.contrib.logging import logging_redirect_tqdm

from composer_ext import stack
from composer_ext.cli import commands
from composer_ext.errors import ComposerExtError, disk_problem
from composer_ext.files import cache_root, for_terminal
from composer_ext.machine import parse_size
from composer_ext.models.formats import FORMATS


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    parser = _parser()
    arguments, extra = parser.parse_known_args(argv)
    if extra:  # argparse cannot take positional arguments on both sides of a flag.
        if "items" not in arguments or any(item.startswith("-") for item in extra):
            parser.error(f"unrecognized arguments: {' '.join(extra)}")
        arguments.items += extra
    if "GROUP_RANK" in os.environ:  # torchrun's name for what Composer needs.
        os.environ.setdefault("NODE_RANK", os.environ["GROUP_RANK"])
    _quieten()
    try:
        with _logging_to_the_console(), stack.without_hub_kernels():
            arguments.run(arguments)
    except SystemExit:  # The run has saved and stopped. The launcher's own signal must not change its exit code.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _let_rank_0_finish()
        raise
    except Exception as error:
        problem = None if isinstance(error, ComposerExtError) else disk_problem(error)
        if problem is None and not isinstance(error, ComposerExtError):
            raise
        print(for_terminal(_with_cache_hint(problem) if problem else str(error)), file=sys.stderr)
        _let_rank_0_finish()
        return getattr(error, "exit_code", ComposerExtError.exit_code)
    return 0


def _let_rank_0_finish() -> None:
    """The launcher kills all ranks when one exits, and reports rank 0's code."""
    if os.environ.get("RANK", "0") != "0":
        time.sleep(3)


def _with_cache_hint(problem: str) -> str:
    hint = (
        "\nSet COMPOSER_EXT_CACHE or XDG_CACHE_HOME to keep the cache elsewhere."
        if str(cache_root().parent) in problem
        else ""
    )
    return f"A file cannot be used: {problem}.{hint}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="composer-ext", description="Prune and train language models with Composer.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: object, recipe: bool = False, json: bool = False) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        if recipe:
            command.add_argument("recipe", metavar="RECIPE", help="a YAML file or a bundled name, such as prune")
            command.add_argument("items", metavar="key=value", nargs="*", default=[], help="overrides")
        if json:
            command.add_argument("--json", action="store_true", help="print JSON")
        return command

    add("train", commands.train, recipe=True)
    add("check", commands.check, recipe=True, json=True).add_argument("--world-size", type=int, default=1, metavar="N")
    prepare = add("prepare", commands.prepare, recipe=True, json=True)
    prepare.add_argument("--show", type=int, default=0, metavar="N", help="print the first N samples of the run")
    plan = add("plan", commands.plan, recipe=True, json=True)
    plan.add_argument("--world-size", type=int, default=1, metavar="N")
    plan.add_argument("--device-memory", type=_size, metavar="24GiB", help="plan for GPUs with this much each")
    plan.add_argument("--host-memory", type=_size, metavar="32GiB", help="that of one machine; by default, this one's")
    add("verify", commands.verify).add_argument("checkpoint", metavar="CHECKPOINT")
    export = add("export", commands.export)
    export.add_argument("checkpoint", metavar="SOURCE", help="a run, a checkpoint, or a model's folder or hub name")
    export.add_argument("out", metavar="DESTINATION", help="a new or empty folder, or a new .gguf file")
    export.add_argument("items", metavar="key=value", nargs="*", default=[], help="such as data_local=FOLDER")
    export.add_argument("--format", type=str.lower, choices=FORMATS, help="by default, q4_0 for a .gguf file")
    export.add_argument("--adapter", action="store_true", help="write the LoRA adapter alone, and do not merge it")
    add("eval", commands.evaluate, json=True).add_argument(
        "items", metavar="MODEL", nargs="+", help="models or runs, then overrides such as data_local=FOLDER"
    )
    sample = add("sample", commands.sample)
    sample.add_argument("model", metavar="MODEL")
    sample.add_argument("out", metavar="OUT", help="a new .jsonl file")
    sample.add_argument("--documents", type=_count, default=256, metavar="N")
    sample.add_argument("--tokens", type=_count, default=256, metavar="N", help="the most that a document has")
    add("report", commands.report).add_argument("folder", metavar="SAVE_FOLDER")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid: {error}") from None


def _quieten() -> None:
    """Show the libraries' messages only if they are errors or are asked for."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A domain's name must not crash a finished run in an ASCII locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.simplefilter("ignore", append=True)  # Behind any filter of the user's.
    for name in ("TRANSFORMERS_VERBOSITY", "DATASETS_VERBOSITY"):
        os.environ.setdefault(name, "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    for name in commands.LIBRARIES:
        logging.getLogger(name).setLevel(logging.ERROR)


class _ConsoleFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return for_terminal(super().format(record))


@contextmanager
def _logging_to_the_console() -> Iterator[None]:
    """Show our own messages once, on rank 0, and above any bar."""
    ours = logging.getLogger("composer_ext")
    before = ours.handlers, ours.propagate, ours.level
    ours.handlers, ours.propagate = [logging.StreamHandler()], False
    ours.handlers[0].setFormatter(_ConsoleFormatter())
    ours.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        with logging_redirect_tqdm([ours]):
            yield
    finally:
        ours.handlers, ours.propagate, level = before
        ours.setLevel(level)

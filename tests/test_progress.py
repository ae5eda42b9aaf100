"""Long phases say how far they have come: in lines for a log, and in a bar on a terminal."""

import io
import logging
import re
import sys

import pytest

from composer_ext import progress, prune
from tests.support.models import tiny_model, token_ids
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, tiny

PARTS = {"scoring", "running the source", "running a layer", "fitting a projection"}


def lines_of_a_cut(family, caplog):
    with caplog.at_level(logging.INFO, progress.log.name):
        prune(tiny_model(family), {"intermediate_size": 32}, token_ids(8 * 64, 16))
    return caplog.messages


@pytest.mark.parametrize(("family", "last"), [("llama", "fitting the MLP"), ("mixtral", "fitting the experts")])
def test_each_long_part_of_a_layer_says_what_is_left(family, last, monkeypatch, caplog):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES_OF_A_PART", 1e-9)
    parts = [
        re.fullmatch(r" *(\d+)%  of this part: (.+), \d\d:\d\d left", line) for line in lines_of_a_cut(family, caplog)
    ]
    assert {part[2] for part in parts if part} == {*PARTS, last}
    assert all(0 < int(part[1]) <= 100 for part in parts if part)


def test_quick_layers_are_only_counted(monkeypatch, caplog):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 1e-9)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES_OF_A_PART", float("inf"))
    lines = [line.split(",")[0] for line in lines_of_a_cut("llama", caplog)]
    assert lines == [f"{share:3}%  {doing}" for doing in ("ranking", "refitting") for share in (33, 67, 100)]


def shown(command, on_terminal):
    sys.stderr = io.StringIO()
    sys.stderr.isatty = lambda: on_terminal
    run_all(command)
    return sys.stderr.getvalue()


@pytest.mark.parametrize(
    ("on_terminal", "settings", "has_bar", "batches"),
    [
        (True, [], True, []),
        (True, ["progress_bar=false", "console_log_interval=2ba"], False, ["2", "4", "5"]),
        (False, [], False, ["1", "5"]),
        (False, ["log_to_console=false"], False, []),
    ],
)
def test_the_keys_choose_between_a_bar_and_lines(on_terminal, settings, has_bar, batches, source, corpus, tmp_path):
    command = tiny("continue_pretrain", source, corpus, tmp_path, "max_duration=5ba", *settings)
    [output] = on_ranks(1, shown, command, on_terminal)
    assert bool(re.search(r"% \|.{20}\| batch", output)) == ("\r" in output) == has_bar
    assert re.findall(r"(?m)^ *\d+%  batch (\d), loss [\d.]+, [\d,]+ tokens/s, \d\d:\d\d left$", output) == batches

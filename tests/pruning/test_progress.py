"""A cut says how far it has come, also inside a layer that takes long."""

import re
from unittest.mock import patch

import pytest

from composer_ext import progress, prune
from tests.support.models import tiny_model, token_ids

PARTS = {"scoring", "running the source", "running a layer", "fitting a projection"}


def lines_of_a_cut(family):
    with patch.object(progress.log, "info") as info:
        prune(tiny_model(family), {"intermediate_size": 32}, token_ids(8 * 64, 16))
    return [line % values for (line, values), _ in info.call_args_list]


@pytest.mark.parametrize(("family", "last"), [("llama", "fitting the MLP"), ("mixtral", "fitting the experts")])
def test_each_long_part_of_a_layer_says_what_is_left(family, last, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES_OF_A_PART", 0)
    parts = [re.fullmatch(r" +(.+): (\d+)% of this part, \d\d:\d\d left", line) for line in lines_of_a_cut(family)]
    assert {part[1] for part in parts if part} == {*PARTS, last}
    assert all(0 < int(part[2]) < 100 for part in parts if part)


def test_quick_layers_are_only_counted(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES_OF_A_PART", float("inf"))
    lines = [line.split(",")[0] for line in lines_of_a_cut("llama")]
    assert lines == [" 33%  ranking", " 67%  ranking", " 33%  refitting", " 67%  refitting"]

"""report.html, and what Composer's loggers receive."""

import json
import os
import re
import shutil
from html.parser import HTMLParser
from unittest.mock import patch

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from composer_ext.cli import main
from composer_ext.report import charts
from composer_ext.report.history import read_lines
from composer_ext.training.callbacks.progress import Progress
from tests.support.ranks import Ranks, on_ranks
from tests.support.recipes import run_all, summary, tiny

MARKUP = "<img src=x onerror=alert(1)>&{{7}}"


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text, self.figures, self.heading = [], "", {}, None
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem is None:
            self.text += data
            self.heading = data if self.lasttag == "h2" and data.strip() else self.heading
        elif start := re.match(r'Plotly.newPlot\("figure-\d+", ', data):
            self.figures[self.heading] = {
                line["name"]: line for line in json.JSONDecoder().raw_decode(data, start.end())[0]
            }


@pytest.fixture(scope="module")
def sheared(source, corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    shutil.copytree(corpus, root / "data")
    (root / "data" / "pets").rename(root / "data" / MARKUP)
    settings = ["mixture.dynamic=true", "eval_interval=2ba", "run_name='</script><script>alert(2)</script>'"]
    settings.append(f"mixture.reference_losses={{sums: 1, '{MARKUP}': 9}}")  # So that the weights move.
    on_ranks(1, run_all, tiny("shear", source, root / "data", root / "<b>run", *settings))
    return root / "<b>run"


def test_the_report_shows_what_the_run_recorded(sheared):
    page, recorded = Page(sheared), summary(sheared)
    assert page.figures["Held-out loss by domain"]["sums"]["y"][-1] == pytest.approx(
        recorded["models"]["gated"]["loss"]["sums"]
    )
    assert page.figures["Domain weights"]["sums"]["x"] == [1, 2, 4, 6]
    assert {"layers", "layers: target"} <= page.figures["Sparsity against its target"].keys()
    cells = page.figures["Layers and heads that were kept"]
    assert sorted(set(cells["kept"]["x"])) == recorded["kept"]["layers"]
    assert [len(cells[kind]["x"]) for kind in ("kept", "head removed", "layer removed")] == [8, 8, 8]
    assert page.figures["Predicted and measured memory"]["measured peak"]["x"] == [
        recorded["memory"]["measured"]["host"] / 2**30
    ]
    assert "Finished" in page.text and "ep0-ba6 (sharded)" in page.text and "FULL_SHARD -> NO_SHARD" in page.text


def test_charts_of_one_point_or_a_flat_line_are_left_out():
    def chart(*weights):
        return charts.domain_weights([{"batch": batch, "mixture/a": weight} for batch, weight in enumerate(weights)])

    assert chart(0.5) is None and chart(0.5, 0.5) is None and chart(0.5, 0.6) is not None


def test_users_text_stays_text_and_nothing_is_fetched(sheared):
    page = Page(sheared)
    assert MARKUP in page.text and "<b>run" in page.text and "<script>alert(2)" in page.text
    assert not [tag for tag, attributes in page.tags if tag in ("img", "b", "link") or "src" in attributes]
    assert [tag for tag, _ in page.tags].count("script") == 1 + len(page.figures)
    assert "&lt;img src=x onerror=alert(1)&gt;&amp;{{7}}" in page.figures["Domain weights"]


def killed(command):
    with patch.object(Progress, "batch_start", lambda self, state, _: state.timestamp.batch < 3 or os._exit(9)):
        run_all(command)


def test_the_report_of_a_killed_run_is_rebuilt(source, examples, tmp_path, capsys):
    assert Ranks(1, killed, tiny("spin", source, examples, tmp_path, "memory.background_save=false")).wait()[0] == [9]
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"version": 1, "bat')
    assert main(["report", str(tmp_path)]) == 0
    page = Page(tmp_path)
    assert "Unfinished" in page.text and "ep0-ba2-rank0.pt" in page.text
    assert page.figures["Margin and log-probabilities in training"]["margin"]["x"] == [1, 2, 3]
    assert main(["report", str(tmp_path / "nowhere")]) == 2 and "summary.json" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.foundry  # It brings wandb and mlflow.
def test_composers_loggers_get_the_same_metrics(source, corpus, tmp_path, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    mlflow = f"mlflow: {{tracking_uri: '{tmp_path}/mlflow', experiment_name: test, log_system_metrics: false}}"
    settings = [f"loggers={{tensorboard: {{}}, wandb: {{project: test}}, {mlflow}}}", "mixture.dynamic=true"]
    on_ranks(1, run_all, tiny("shear", source, corpus, tmp_path / "run", *settings))
    rows = read_lines(tmp_path / "run" / "metrics.jsonl")
    last = {name: value for row in rows for name, value in row.items() if name not in ("version", "batch")}
    assert {
        "mixture/pets",
        "shear/layers/target",
        "memory/measured_peak_bytes",
        "checkpoint/stall_seconds",
    } <= last.keys()

    board = EventAccumulator(str(tmp_path / "run" / "tensorboard" / "shear")).Reload()
    [offline] = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    [stored] = (tmp_path / "mlflow").glob("*/*/metrics")
    for name, value in last.items():
        assert board.Scalars(name)[-1].value == pytest.approx(value, rel=1e-5), name
        assert float((stored / name).read_text().splitlines()[-1].split()[1]) == pytest.approx(value, rel=1e-5), name
        assert name.encode() in offline.read_bytes()

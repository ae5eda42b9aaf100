"""report.html: one page that needs no network, built from whatever a run has written so far."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from composer_ext import files, machine
from composer_ext.report import answers, charts, history, tables

_SAMPLES = 20


def write_report(folder: Path, location: str, summary: Mapping[str, Any]) -> None:
    rows = history.read_metrics(folder / history.METRICS)
    models = tables.side_by_side(summary)
    figures = {
        "Quality against size": charts.quality_against_size(models),
        "Held-out loss by domain": charts.held_out_loss(rows),
        "Training loss": charts.training_loss(rows),
        "Margin and log-probabilities in training": charts.self_play(rows),
        "Domain weights": charts.domain_weights(rows),
        "Sparsity against its target": charts.sparsity(rows),
        "Layers and heads that were kept": charts.kept_heads(summary.get("kept"), summary.get("source_shape", {})),
        "Experts that were kept": charts.kept_experts(summary.get("kept"), summary.get("source_shape", {})),
        "Predicted and measured memory": charts.memory(summary.get("memory", {})),
    }
    config = folder / "config.yaml"
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    environment.filters["gibibytes"] = machine.gibibytes
    page = environment.get_template("page.html").render(
        location=location,
        summary=summary,
        batch=rows[-1]["batch"] if rows else 0,
        losses=tables.loss_rows(models),
        comparison=tables.comparison_rows(models),
        answers=answers.samples(models, _SAMPLES),
        headlines=tables.headlines(summary),
        verdict=tables.verdict(summary),
        figures={title: figure for title, figure in figures.items() if figure},
        events=history.read_lines(folder / history.EVENTS),
        config=config.read_text(errors="replace") if config.exists() else "",
        plotly=get_plotlyjs(),
    )
    files.write_text(folder / history.REPORT, page)

"""Plain-text tables for the console."""

import math
from collections.abc import Mapping, Sequence
from typing import Any


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [row[0].ljust(widths[0])]
        cells += [cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def mean(losses: Mapping[str, float]) -> float:
    return sum(losses.values()) / len(losses)


def perplexity(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


def loss_rows(models: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """Lay out each model's `parameters` and its `loss` by domain."""
    domains = list(dict.fromkeys(domain for model in models.values() for domain in model["loss"]))
    header = ["model", "parameters", *domains]
    if len(domains) > 1:
        header.append("mean")
    rows = [header]
    for name, model in models.items():
        losses = [model["loss"].get(domain) for domain in domains]
        if len(domains) > 1:
            losses.append(mean(model["loss"]) if model["loss"] else None)
        cells = ["-" if loss is None else f"{loss:.3f}" for loss in losses]
        rows.append([name, f"{model['parameters']:,}", *cells])
    return rows


def closing_table(models: Mapping[str, Mapping[str, Any]]) -> str:
    has_losses = any(model["loss"] for model in models.values())
    title = "Held-out loss" if has_losses else "No data is held out, so there is no loss to show."
    return f"{title}\n{table(loss_rows(models))}"


def comparison_table(results: Sequence[Mapping[str, Any]]) -> str:
    rows = [["model", "parameters", "tokens/s", "domain", "loss", "perplexity"]]
    for result in results:
        about = [result["model"], f"{result['parameters']:,}", f"{result['tokens_per_second']:,.0f}"]
        losses = list(result["loss"].items())
        if len(losses) > 1:
            losses.append(("mean", mean(result["loss"])))
        for domain, loss in losses:
            rows.append([*about, domain, f"{loss:.3f}", f"{perplexity(loss):{'.2f' if loss < 20 else '.2e'}}"])
            about = [""] * len(about)
    return table(rows)

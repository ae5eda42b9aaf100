"""Plain-text tables for the console."""

import math
from collections.abc import Mapping, Sequence
from typing import Any


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def mean(losses: Mapping[str, float]) -> float:
    return sum(losses.values()) / len(losses)


def loss_rows(models: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """Lay out each model's `parameters` and its `loss` by domain."""
    domains = list(dict.fromkeys(domain for model in models.values() for domain in model["loss"]))
    rows = [["model", "parameters", *domains, *["mean"] * (len(domains) > 1)]]
    for name, model in models.items():
        losses = [model["loss"].get(domain) for domain in domains]
        if len(domains) > 1:
            losses.append(mean(model["loss"]) if model["loss"] else None)
        rows.append([name, f"{model['parameters']:,}", *("-" if loss is None else f"{loss:.3f}" for loss in losses)])
    return rows


def closing_table(models: Mapping[str, Mapping[str, Any]]) -> str:
    rows = loss_rows(models)
    return f"{'Held-out loss' if rows[0][2:] else 'No data is held out, so there is no loss to show.'}\n{table(rows)}"


def comparison_table(results: Sequence[Mapping[str, Any]]) -> str:
    rows = [["model", "parameters", "tokens/s", "domain", "loss", "perplexity"]]
    for result in results:
        about = [result["model"], f"{result['parameters']:,}", f"{result['tokens_per_second']:,.0f}"]
        losses = [*result["loss"].items(), *[("mean", mean(result["loss"]))] * (len(result["loss"]) > 1)]
        for domain, loss in losses:
            rows.append([*about, domain, f"{loss:.3f}", f"{math.exp(loss):.2f}"])
            about = [""] * len(about)
    return table(rows)

"""Plain-text tables for the console."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

_PROMPT_CHARACTERS = 200  # The last ones are shown.


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left and the others to the right."""
    alignments = ["left", *["right"] * (len(rows[0]) - 1)]
    return tabulate(rows, tablefmt="plain", colalign=alignments, disable_numparse=True)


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
    sizes = {"parameters": "parameters"}
    if all(model.get("language_parameters") for model in models.values()) and models:
        sizes["language_parameters"] = "language model"
    header = ["model", *sizes.values(), *domains]
    if len(domains) > 1:
        header.append("mean")
    rows = [header]
    for name, model in models.items():
        losses = [model["loss"].get(domain) for domain in domains]
        if len(domains) > 1:
            losses.append(mean(model["loss"]) if model["loss"] else None)
        cells = ["-" if loss is None else f"{loss:.3f}" for loss in losses]
        rows.append([name, *(f"{model[key]:,}" for key in sizes), *cells])
    return rows


def models_of(summary: Mapping[str, Any]) -> dict[str, Any]:
    """`recovered` always has the figures of the result. Where that is the cut, it is no row of its own."""
    repeated = "recovered" if summary.get("result_is_cut") else None
    speeds = summary.get("tokens_per_second", {})
    models = summary.get("models", {})
    return {
        name: {**model, "tokens_per_second": speeds.get(name)} for name, model in models.items() if name != repeated
    }


def verdict(summary: Mapping[str, Any]) -> str | None:
    if not summary.get("result_is_cut"):
        return None
    harm = "Training made the model worse, and is discarded. " if "discarded" in summary["models"] else ""
    return f"{harm}The result is the cut."


def results_tables(summary: Mapping[str, Any]) -> str:
    models = models_of(summary)
    return "\n\n".join(filter(None, [loss_table(models), *comparisons(models), verdict(summary)]))


def comparisons(models: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Return the table of `comparison_rows` and the answers, or those of the two that there are."""
    parts = []
    if rows := comparison_rows(models):
        parts.append(table(rows))
    for prompt, answers in answers_by_prompt(models).items():
        width = max(map(len, answers))
        lines = [f"  {name.ljust(width)}  {_one_line(answer)}" for name, answer in answers.items()]
        parts.append("\n".join([f"Prompt: {_one_line(prompt)[-_PROMPT_CHARACTERS:]}", *lines]))
    return parts


def _one_line(text: str) -> str:
    """Line ends and control characters are spelt out. The last would be commands to the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text.strip())


def comparison_rows(models: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """Lay the models out side by side. The first rows compare each with the first model."""
    models = {name: model for name, model in models.items() if "answers" in model}
    if not models:
        return []
    first = next(iter(models.values()))
    columns = [_figures(model, first) for model in models.values()]
    labels = max(columns, key=len)
    return [["", *models], *([label, *(column.get(label, "") for column in columns)] for label in labels)]


def _figures(model: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, str]:
    figures = {}
    if model["kl"] is not None:
        error = "" if model["loss_gap_error"] is None else f" +-{model['loss_gap_error']:.3f}"
        figures["loss gap"] = f"{mean(model['loss']) - mean(first['loss']):+.3f}{error}"
        figures["KL divergence"] = f"{model['kl']:.3f}"
        figures["same top token"] = f"{model['agreement']:.1%}"
    for name, task in model["tasks"].items():
        figures[name] = f"{task['accuracy']:.1%} +-{100 * task['standard_error']:.1f}"
    if model["tokens_per_second"]:  # It is 0 if no data is held out.
        figures["tokens/s"] = f"{model['tokens_per_second']:,.0f}"
    if model.get("active_parameters"):
        figures["active parameters"] = f"{model['active_parameters']:,}"
    figures["MiB in 16 bits"] = f"{model['parameters'] / 2**19:,.0f}"
    return figures


def answers_by_prompt(models: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, str]]:
    result: dict[str, dict[str, str]] = {}
    for name, model in models.items():
        for entry in model.get("answers", []):
            result.setdefault(entry["prompt"], {})[name] = entry["answer"] + ("" if entry["stopped"] else "...")
    return result


def loss_table(models: Mapping[str, Mapping[str, Any]]) -> str:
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

"""Plain-text tables for the console."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

from composer_ext.report import answers

_PROMPT_CHARACTERS = 200  # The last ones are shown.
_ANSWER_CHARACTERS = 400
_SAMPLES = 4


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


def exports_of(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return the exports of today's result, each followed by the source in its format."""
    found = {}
    for format, export in summary.get("exports", {}).items():
        if export["made_from"]:
            found[format] = export
            if format in summary.get("quantized_sources", {}):
                found[f"source in {format}"] = summary["quantized_sources"][format]
    return found


def quality(model: Mapping[str, Any]) -> float | None:
    """Return its bits a byte, which compare across vocabularies."""
    return mean(model["bits_per_byte"]) if model.get("bits_per_byte") else None


def headlines(summary: Mapping[str, Any]) -> list[str]:
    """Return what must be read before any figure."""
    models = summary.get("models", {})
    results = {"The result": models.get(_result_row(summary), {})} if summary.get("finished") is not None else {}
    results |= {f"Its {name} export": each for name, each in exports_of(summary).items() if "source" not in name}
    first: Mapping[str, Any] = next(iter(models.values()), {})
    name = "its source" if "source" in models else "the model that it began as"
    return [*answers.regressions(results, first, name), *filter(None, [_beaten_by_quantising(summary)])]


def _result_row(summary: Mapping[str, Any]) -> str:
    rows = list(summary.get("models", {}))
    named = (f"round {summary.get('best_round')}", "recovered", "cut", *rows[-1:])
    return next((row for row in named if row in rows), "")


def _beaten_by_quantising(summary: Mapping[str, Any]) -> str | None:
    """Say so if quantising alone gives a model that is both smaller and better than a pruned one."""
    models, exports = summary.get("models", {}), exports_of(summary)
    is_for_a_file = summary.get("identity", {}).get("prune.target.size")  # The folder is then only a step on the way.
    pruned = {} if is_for_a_file else {"the pruned model": models.get("recovered") or models.get("cut") or {}}
    pruned |= {f"its {name} export": export for name, export in exports.items() if not name.startswith("source")}
    for name, source in ((name, each) for name, each in exports.items() if name.startswith("source") and quality(each)):
        beaten = [
            label
            for label, model in pruned.items()
            if source["bytes"] < (model.get("bytes") or 0) and (quality(source) or 0) < (quality(model) or 0)
        ]
        if beaten:
            own = exports[name.split()[-1]]
            return (
                f"Quantising alone is both smaller and better than {' and '.join(beaten)}: the {name} has "
                f"{_mebibytes(source)} MiB. Pruning pays only below that size, as in its {name.split()[-1]} export of "
                f"{_mebibytes(own)} MiB, or in speed."
            )
    return None


def verdict(summary: Mapping[str, Any]) -> str | None:
    if not summary.get("result_is_cut"):
        return None
    harm = "Training made the model worse, and is discarded. " if "discarded" in summary["models"] else ""
    return f"{harm}The result is the cut."


def side_by_side(summary: Mapping[str, Any]) -> dict[str, Any]:
    """An export is compared with the first model, even if that has no other figure than its loss."""
    models, exports = models_of(summary), exports_of(summary)
    first = {name: {"answers": [], **model} for name, model in list(models.items())[: bool(exports)]}
    return {**models, **first, **exports}


def results_tables(summary: Mapping[str, Any]) -> str:
    models = {**models_of(summary), **exports_of(summary)}
    note = (
        "The source has other tokens, so compare bits a byte, and not losses." if summary.get("kept_tokens") else None
    )
    parts = [*headlines(summary), loss_table(models), note, *comparisons(side_by_side(summary)), verdict(summary)]
    return "\n\n".join(filter(None, parts))


def _mebibytes(model: Mapping[str, Any]) -> str:
    size = model["bytes"] / 2**20
    return f"{size:,.1f}" if size >= 1 else f"{size:.2f}"


def comparisons(models: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Return the table of `comparison_rows` and the answers, or those of the two that there are."""
    parts = []
    if rows := comparison_rows(models):
        parts.append(table(rows))
    for prompt, by_model in answers.samples(models, _SAMPLES):
        width = max(map(len, by_model))
        lines = [f"  {name.ljust(width)}  {_one_line(_shortened(answer))}" for name, answer in by_model.items()]
        parts.append("\n".join([f"Prompt: {_one_line(prompt)[-_PROMPT_CHARACTERS:]}", *lines]))
    return parts


def _shortened(text: str) -> str:
    return text if len(text) <= _ANSWER_CHARACTERS else f"{text[:_ANSWER_CHARACTERS]}..."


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
    labels = dict.fromkeys(label for column in sorted(columns, key=len, reverse=True) for label in column)
    return [["", *models], *([label, *(column.get(label, "") for column in columns)] for label in labels)]


def _figures(model: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, str]:
    figures = answers.figures(model)
    if model.get("kl") is not None:
        error = "" if model["loss_gap_error"] is None else f" +-{model['loss_gap_error']:.3f}"
        figures["loss gap"] = f"{mean(model['loss']) - mean(first['loss']):+.3f}{error}"
        figures["KL divergence"] = f"{model['kl']:.3f}"
        figures["same top token"] = f"{model['agreement']:.1%}"
    if quality(model):
        figures["bits a byte"] = f"{quality(model):.3f}"
    for name, task in model.get("tasks", {}).items():
        figures[name] = f"{task['accuracy']:.1%} +-{100 * task['standard_error']:.1f}"
    if model.get("tokens_per_second"):  # It is 0 if no data is held out.
        figures["tokens/s"] = f"{model['tokens_per_second']:,.0f}"
    if model.get("active_parameters"):
        figures["active parameters"] = f"{model['active_parameters']:,}"
    if model.get("bytes"):
        figures["MiB on disk"] = _mebibytes(model)
    return figures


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

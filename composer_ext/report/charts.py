"""The report's charts, as Plotly figures. Each function returns None if the run has nothing for it."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

from plotly.colors import qualitative

from composer_ext.report.tables import quality

Figure = dict[str, Any]
Rows = Sequence[Mapping[str, Any]]

_COLOURS = qualitative.D3
_MOST_POINTS = 2000


def _figure(data: list[dict[str, Any]], x: str, y: str, height: int = 340, **layout: Any) -> Figure | None:
    lines = [trace for trace in data if "line" in trace]
    if not data or (lines and all(len(set(line["y"])) == 1 for line in lines)):  # A point, or flat.
        return None
    axes = {
        "xaxis": {"title": {"text": x}, **layout.pop("xaxis", {})},
        "yaxis": {"title": {"text": y}, **layout.pop("yaxis", {})},
    }
    margin = {"l": 70, "r": 20, "t": 10, "b": 50}
    return {
        "data": data,
        "layout": {**axes, "height": height, "margin": margin, "colorway": _COLOURS, "showlegend": True, **layout},
    }


def _lines(rows: Rows, prefix: str, suffix: str = "", **style: Any) -> list[dict[str, Any]]:
    """Return a line for each metric named `prefix`, then any name, then `suffix`."""
    points: dict[str, dict[int, float]] = {}
    current_round = batches_before_round = batch = 0
    for row in rows:
        if row.get("round", 0) != current_round:  # Each round of self-play counts its batches from 0.
            current_round = row.get("round", 0)
            batches_before_round = batch
        batch = batches_before_round + row["batch"]
        for key, value in row.items():
            if key.startswith(prefix) and key.endswith(suffix):
                name = key.removeprefix(prefix).removesuffix(suffix)
                points.setdefault(name, {})[batch] = value
    lines = []
    for number, (name, values) in enumerate(points.items()):
        stride = len(values) // _MOST_POINTS + 1
        x = list(values)[::-stride]  # Thinned from the end, so that the latest point is always shown.
        x.reverse()
        y = [values[batch] for batch in x]
        line = {"color": _COLOURS[number % len(_COLOURS)], **style}
        mode = "lines+markers" if len(x) < 30 else "lines"
        label = html.escape(name, quote=False)  # Plotly reads some HTML tags in a name.
        lines.append({"name": label, "x": x, "y": y, "mode": mode, "line": line})
    return lines


def quality_against_size(models: Mapping[str, Mapping[str, Any]]) -> Figure | None:
    points = [
        {"name": name, "x": [model["bytes"] / 2**20], "y": [quality(model)], "mode": "markers", "marker": {"size": 12}}
        for name, model in models.items()
        if model.get("bytes") and quality(model)
    ]
    return _figure(points, "MiB on disk", "held-out bits a byte", xaxis={"rangemode": "tozero"})


def held_out_loss(rows: Rows) -> Figure | None:
    return _figure(_lines(rows, "metrics/eval/", "/LanguageCrossEntropy"), "batch", "loss")


def training_loss(rows: Rows) -> Figure | None:
    lines = [line for line in _lines(rows, "loss/train/") if line["name"] in ("total", "cross_entropy")]
    if len(lines) > 1 and lines[0]["y"] == lines[1]["y"]:  # The loss is the cross-entropy alone.
        lines = lines[:1]
    return _figure(lines, "batch", "loss")


def self_play(rows: Rows) -> Figure | None:
    lines = [line for line in _lines(rows, "loss/train/") if line["name"] in ("margin", "real", "generated")]
    return _figure(lines, "batch", "log-probability of an answer")


def domain_weights(rows: Rows) -> Figure | None:
    lines = _lines(rows, "mixture/", shape="hv")
    return _figure(lines, "batch", "share of samples", yaxis={"rangemode": "tozero"})


def sparsity(rows: Rows) -> Figure | None:
    targets = [{**line, "name": f"{line['name']}: target"} for line in _lines(rows, "shear/", "/target", dash="dot")]
    return _figure(_lines(rows, "shear/", "/sparsity") + targets, "batch", "expected sparsity")


def kept_heads(kept: Mapping[str, Any] | None, source: Mapping[str, int]) -> Figure | None:
    return _kept_units(kept, "head", source.get("num_hidden_layers"), source.get("num_attention_heads"))


def kept_experts(kept: Mapping[str, Any] | None, source: Mapping[str, int]) -> Figure | None:
    return _kept_units(kept, "expert", source.get("num_hidden_layers"), source.get("num_experts"))


def _kept_units(kept: Mapping[str, Any] | None, unit: str, depth: int | None, width: int | None) -> Figure | None:
    if not kept or not kept.get(f"{unit}s"):
        return None
    by_layer = dict(zip(kept["layers"], kept[f"{unit}s"], strict=True))
    depth, width = depth or max(by_layer) + 1, width or max(map(max, by_layer.values())) + 1
    colours = {"kept": _COLOURS[0], f"{unit} removed": "#dde3ea", "layer removed": _COLOURS[1]}
    cells: dict[str, list[tuple[int, int]]] = {kind: [] for kind in colours}
    for layer in range(depth):
        for number in range(width):
            if layer not in by_layer:
                kind = "layer removed"
            elif number in by_layer[layer]:
                kind = "kept"
            else:
                kind = f"{unit} removed"
            cells[kind].append((layer, number))
    if len(cells["kept"]) == depth * width:
        return None
    bars = [
        {
            "type": "bar",
            "name": kind,
            "x": [layer for layer, _ in found],
            "base": [number - 0.45 for _, number in found],
            "y": [0.9] * len(found),
            "width": 0.9,
            "marker": {"color": colours[kind]},
            "customdata": [number for _, number in found],
            "hovertemplate": f"layer %{{x}}, {unit} %{{customdata}}",
        }
        for kind, found in cells.items()
    ]
    plain = {"showgrid": False, "zeroline": False}
    axes = {"xaxis": {**plain, "dtick": depth // 40 + 1}, "yaxis": {**plain, "dtick": width // 20 + 1}}
    return _figure(bars, "the source's layers", f"{unit}s", min(560, 140 + 20 * width), barmode="overlay", **axes)


def memory(recorded: Mapping[str, Any]) -> Figure | None:
    plan = recorded.get("plan", {})
    bars: dict[str, dict[str, int]] = {}
    places = [place for place in ("device", "host") if place in plan]
    for place in places:
        for item, size in plan[place]["items"].items():
            if size:
                bars.setdefault(item, {})[f"{place}, predicted"] = size
    for place, size in recorded.get("measured", {}).items():
        bars.setdefault("measured peak", {})[f"{place}, measured"] = size
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "y": list(sizes),
            "x": [size / 2**30 for size in sizes.values()],
        }
        for name, sizes in bars.items()
    ]
    yaxis = {"automargin": True, "autorange": "reversed", "categoryorder": "category descending"}
    return _figure(data, "GiB, for each rank", "", 280, barmode="stack", yaxis=yaxis, legend={"traceorder": "normal"})

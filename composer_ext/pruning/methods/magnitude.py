"""The baseline method: keep the units with the largest weights."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from composer_ext.calibration.text import Calibration
from composer_ext.models.architecture import Shape
from composer_ext.models.decoder import DecoderModules, Layer
from composer_ext.models.families import Layout, fused_heads
from composer_ext.pruning.methods.search import best_shape
from composer_ext.pruning.selection import Selection, Units, select_by_heads
from composer_ext.tensors import pages

_ROWS = 4096


def choose_units(source: DecoderModules, shapes: list[Shape], calibration: Calibration | None) -> Selection:
    scores = score_units(source)
    return select_by_heads(scores, source.shape, best_shape(source, scores, shapes, calibration))


@torch.no_grad()
def score_units(parts: DecoderModules) -> Units:
    """Score each unit by the squared size of the weights that would go with it."""
    shape = parts.shape
    scores = Units.full(shape, 0.0)
    scores.hidden += _by_column(parts.embedding.weight)
    for index, layer in enumerate(parts.layers):
        for by_channel in (_by_row_of_each_head(parts, layer), _by_column(layer.attention_out.weight)):
            scores.heads[index] += by_channel.view(shape.num_attention_heads, -1).sum(1)
        hidden = sum(_by_column(linear.weight) for linear in layer.attention_in) + _by_row(layer.attention_out.weight)
        neurons = scores.neurons[index].view(shape.num_experts, -1)
        for number, (*inward, outward) in enumerate(_weights_of_each_expert(layer)):
            neurons[number] = _by_column(outward) + sum(_by_row(w).view(-1, neurons.shape[1]).sum(0) for w in inward)
            hidden += sum(map(_by_column, inward)) + _by_row(outward)
        scores.experts[index] = neurons.sum(1)
        scores.hidden += hidden
        scores.layers[index] = hidden.sum()
    return scores


def _weights_of_each_expert(layer: Layer) -> Iterable[Sequence[Tensor]]:
    """The last is the output projection's."""
    return layer.mixture.experts() if layer.mixture else [[linear.weight for linear in (*layer.mlp_in, layer.mlp_out)]]


def _by_row_of_each_head(parts: DecoderModules, layer: Layer) -> Tensor:
    """Return, head after head, the rows that go when that head goes: its query, and any key and value of its own."""
    family, shape = parts.family, parts.shape
    rows = _by_row(layer.attention_in[0].weight)
    if family.attention_layout is Layout.SEPARATE:
        return rows
    heads = fused_heads(family.attention_layout, shape.num_attention_heads, shape.num_key_value_heads)
    owned = [position for position, head in enumerate(heads) if head.role == "query" or not family.grouped_queries]
    owned.sort(key=lambda position: heads[position].number)
    return rows.view(len(heads), shape.head_dim)[owned].flatten()


def _by_row(weight: Tensor) -> Tensor:
    return torch.cat([squares.sum(1) for squares in _squares(weight)]).cpu()


def _by_column(weight: Tensor) -> Tensor:
    return functools.reduce(torch.add, (squares.sum(0) for squares in _squares(weight))).cpu()


def _squares(weight: Tensor) -> Iterator[Tensor]:
    """A few rows at a time, since an embedding in fp32 can take gigabytes."""
    return (rows.float().square() for rows in pages.in_parts(weight, _ROWS))

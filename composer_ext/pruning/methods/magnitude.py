"""The baseline method: keep the units with the largest weights."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from composer_ext.calibration.text import Calibration
from composer_ext.models import survey
from composer_ext.models.architecture import Shape
from composer_ext.models.decoder import DecoderModules, Sublayer
from composer_ext.models.family import Layout, fused_heads
from composer_ext.pruning.methods.search import best_shape
from composer_ext.pruning.selection import Selection, Units, select_by_heads
from composer_ext.tensors import pages

_ROWS = 4096


def choose_units(source: DecoderModules, shapes: list[Shape], calibration: Calibration | None) -> Selection:
    scores = score_units(source)
    return select_by_heads(scores, source.shape, best_shape(source, scores, shapes, calibration))


@torch.no_grad()
def score_units(decoder: DecoderModules) -> Units:
    """Score each unit by the squared size of the weights that would go with it."""
    shape = decoder.shape
    scores = Units.full(shape, 0.0)
    if "hidden_size" in decoder.family.axes:
        scores.hidden += _by_column(decoder.embedding.weight)
    for index, layer in enumerate(decoder.layers):
        hidden, start = torch.zeros(shape.hidden_size), 0
        for sublayer in layer.sublayers:
            if sublayer.axis == "heads":
                for by_channel in (_by_row_of_each_head(decoder, sublayer), _by_column(sublayer.output.weight)):
                    scores.heads[index] += by_channel.view(shape.num_attention_heads, -1).sum(1)
            for *inward, outward in _weights_of_each_expert(sublayer):
                hidden += sum(map(_by_column, inward)) + _by_row(outward)
                width = outward.shape[1]
                if (sublayer.moe or sublayer.width) and start < shape.neurons:
                    rows = sum(_by_row(weight).view(-1, width).sum(0) for weight in inward)
                    scores.neurons[index, start : start + width] = _by_column(outward) + rows
                    start += width
        scores.experts[index] = scores.neurons[index].view(-1, shape.intermediate_size)[: shape.num_experts].sum(1)
        scores.hidden += hidden
        scores.layers[index] = hidden.sum()
    return scores


def _weights_of_each_expert(sublayer: Sublayer) -> Iterable[Sequence[Tensor]]:
    """The last is the output projection's. Any other sublayer counts as one expert."""
    if sublayer.moe is None:
        return [[survey.matrix(linear) for linear in (*sublayer.inputs, sublayer.output)]]
    experts = filter(None, [*sublayer.moe.experts(), sublayer.moe.shared])
    return ([weight for weight in (each.gate, each.up, each.down) if weight is not None] for each in experts)


def _by_row_of_each_head(decoder: DecoderModules, attention: Sublayer) -> Tensor:
    """Return, head after head, the rows that go when that head goes: its query, and any key and value of its own."""
    family, shape = decoder.family, decoder.shape
    rows = _by_row(attention.inputs[0].weight)
    if family.attention.layout is Layout.SEPARATE:
        return rows
    heads = fused_heads(family.attention.layout, shape.num_attention_heads, shape.num_key_value_heads)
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

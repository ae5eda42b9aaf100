"""The baseline method: keep the units with the largest weights."""

import torch
from torch import Tensor, nn

from composer_ext.models.architecture import Shape
from composer_ext.models.families import Layout, fused_heads
from composer_ext.pruning.calibration import Calibration
from composer_ext.pruning.parts import Layer, Parts
from composer_ext.pruning.search import best_shape
from composer_ext.pruning.selection import Selection, Units, select_by_heads


def choose_units(running: Parts, stored: Parts, shapes: list[Shape], calibration: Calibration | None) -> Selection:
    scores = score_units(stored)
    return select_by_heads(scores, running.shape, best_shape(running, stored, scores, shapes, calibration))


@torch.no_grad()
def score_units(parts: Parts) -> Units:
    """Score each unit by the squared size of the weights that would go with it."""
    shape = parts.shape
    scores = Units.full(shape, 0.0)
    scores.hidden += _by_column(parts.embedding)
    for index, layer in enumerate(parts.layers):
        for by_channel in (_by_row_of_each_head(parts, layer), _by_column(layer.attention_out)):
            scores.heads[index] += by_channel.view(shape.num_attention_heads, -1).sum(1)
        into_neurons = sum(_by_row(linear).view(-1, shape.intermediate_size).sum(0) for linear in layer.mlp_in)
        scores.neurons[index] = _by_column(layer.mlp_out) + into_neurons
        from_the_stream = sum(_by_column(linear) for linear in (*layer.attention_in, *layer.mlp_in))
        hidden = from_the_stream + _by_row(layer.attention_out) + _by_row(layer.mlp_out)
        scores.hidden += hidden
        scores.layers[index] = hidden.sum()
    return scores


def _by_row_of_each_head(parts: Parts, layer: Layer) -> Tensor:
    """Return, head after head, the rows that go when that head goes: its query, and any key and value of its own."""
    family, shape = parts.family, parts.shape
    rows = _by_row(layer.attention_in[0])
    if family.attention_layout is Layout.SEPARATE:
        return rows
    heads = fused_heads(family.attention_layout, shape.num_attention_heads, shape.num_key_value_heads)
    owned = [position for position, head in enumerate(heads) if head.role == "query" or not family.grouped_queries]
    owned.sort(key=lambda position: heads[position].number)
    return rows.view(len(heads), shape.head_dim)[owned].flatten()


def _by_row(module: nn.Module) -> Tensor:
    return torch.linalg.vector_norm(module.weight, dim=1, dtype=torch.float32).square().cpu()


def _by_column(module: nn.Module) -> Tensor:
    return torch.linalg.vector_norm(module.weight, dim=0, dtype=torch.float32).square().cpu()

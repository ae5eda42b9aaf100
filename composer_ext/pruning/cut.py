"""Build the smaller model: a stock transformers class holding slices of the source's weights."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedModel

from composer_ext import stack
from composer_ext.models import hub
from composer_ext.models.families import Head, Layout, fused_heads
from composer_ext.pruning.parts import Parts
from composer_ext.pruning.selection import Selection, Units


@torch.no_grad()
def cut(
    model: PreTrainedModel, selection: Selection, values: Units | None = None, dtype: torch.dtype | None = None
) -> PreTrainedModel:
    """Return a new model with the selected units, and gate `values` folded into its weights."""
    source = Parts(model)
    gates = selection.gates(source.shape, values)
    result = empty(source, selection, dtype or model.dtype)
    result.generation_config = copy.deepcopy(model.generation_config)

    weights = dict(_weights(source, selection, gates, dtype or model.dtype))
    result.load_state_dict(weights, strict=True, assign=True)
    result.tie_weights()
    return result.to(model.device).train(model.training)


def empty(source: Parts, selection: Selection, dtype: torch.dtype) -> PreTrainedModel:
    """Return the cut model with its weights on the meta device."""
    with init_empty_weights():
        return type(source.model)(_config(source, selection, dtype))


@torch.no_grad()
def fill_layer(layer: nn.Module, source: Parts, selection: Selection, position: int, dtype: torch.dtype) -> None:
    """Give one layer of an `empty` model its weights."""
    weights = _layer_weights(source, selection, selection.gates(source.shape), position, dtype)
    layer.load_state_dict(dict(weights), strict=True, assign=True)


@torch.no_grad()
def fill_ends(result: Parts, source: Parts, selection: Selection, dtype: torch.dtype) -> None:
    """Give the final norm and the head of an `empty` model their weights."""
    for module, original, part in (
        (result.final_norm, source.final_norm, _Slice(rows=selection.hidden)),
        (result.head, source.head, _Slice(columns=selection.hidden)),
    ):
        module.load_state_dict(dict(part.of(original, "", dtype)), strict=True, assign=True)


def attention_rows(source: Parts, selection: Selection, position: int) -> list[Tensor]:
    """Return, for each projection into the attention of the `position`th kept layer, the rows that stay."""
    layout, shape = source.family.attention_layout, source.shape
    kept = {"query": selection.heads[position], "key": selection.groups[position], "value": selection.groups[position]}
    if layout is Layout.SEPARATE:
        return [_channels(heads, shape.head_dim) for heads in kept.values()]
    before = fused_heads(layout, shape.num_attention_heads, shape.num_key_value_heads)
    after = fused_heads(layout, len(kept["query"]), len(kept["key"]))
    places = [before.index(Head(role, int(kept[role][number]))) for role, number in after]
    return [_channels(torch.tensor(places), shape.head_dim)]


def mlp_rows(source: Parts, selection: Selection, position: int) -> list[Tensor]:
    """Return, for each projection into the MLP of the `position`th kept layer, the rows that stay."""
    neurons, width = selection.neurons[position], source.shape.intermediate_size
    rows = torch.cat([neurons + part * width for part in range(source.family.rows_per_neuron)])
    return [rows for _ in source.family.mlp_in]


def _channels(units: Tensor, width: int) -> Tensor:
    return (units[:, None] * width + torch.arange(width)).flatten()


def _config(source: Parts, selection: Selection, dtype: torch.dtype) -> object:
    config = hub.with_layers(source.model.config, selection.layers.tolist())
    setattr(config, stack.DTYPE, dtype)
    config.hidden_size = len(selection.hidden)
    config.num_attention_heads = selection.heads.shape[1]
    config.intermediate_size = selection.neurons.shape[1]
    config.head_dim = source.shape.head_dim
    if source.family.grouped_queries:
        config.num_key_value_heads = selection.groups.shape[1]
    return config


@dataclass(frozen=True)
class _Slice:
    """What stays of one module's parameters, and the gates to fold into them. None leaves an axis as it is."""

    rows: Tensor | None = None
    columns: Tensor | None = None
    row_gates: Tensor | None = None
    column_gates: Tensor | None = None
    offset: float = 0.0  # The module multiplies by `offset + weight`, as some norms do.

    def of(self, module: nn.Module, path: str, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in module.named_parameters():
            tensor = parameter.detach() if self.rows is None else parameter[self.rows]
            is_matrix = tensor.ndim == 2
            if self.columns is not None and is_matrix:
                tensor = tensor[:, self.columns]
            tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
            if self.row_gates is not None:
                gates = self.row_gates.to(tensor.device)
                tensor *= gates[:, None] if is_matrix else gates
                if self.offset and name == "weight":
                    tensor += self.offset * (gates - 1)
            if self.column_gates is not None and is_matrix:
                tensor *= self.column_gates.to(tensor.device)
            yield f"{path}.{name}".lstrip("."), tensor.to(dtype)


def _weights(source: Parts, selection: Selection, gates: Units, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    family = source.family
    # The final norm's gate goes into the head, which keeps a tied head equal to the embedding.
    table = _Slice(columns=selection.hidden, column_gates=gates.hidden[selection.hidden])
    yield from table.of(source.embedding, family.embedding, dtype)
    head_path = next(path for path, module in source.model.named_modules() if module is source.head)
    yield from table.of(source.head, head_path, dtype)
    yield from _Slice(rows=selection.hidden).of(source.final_norm, family.final_norm, dtype)

    for position in range(len(selection.layers)):
        for name, weight in _layer_weights(source, selection, gates, position, dtype):
            yield f"{family.layers}.{position}.{name}", weight


def _layer_weights(
    source: Parts, selection: Selection, gates: Units, position: int, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    slices = _layer_slices(source, selection, gates, position)
    for path, module in source.layers[selection.layers[position]].module.named_modules():
        if list(module.parameters(recurse=False)):
            yield from slices.get(path, _Slice()).of(module, path, dtype)


def _layer_slices(source: Parts, selection: Selection, gates: Units, position: int) -> dict[str, _Slice]:
    """Return what stays of each module of the `position`th kept layer, by its path from the layer."""
    family, shape = source.family, source.shape
    index = int(selection.layers[position])
    hidden, heads, neurons = selection.hidden, selection.heads[position], selection.neurons[position]
    head_gates = gates.heads[index, heads] * gates.groups[index, heads // shape.group_size]
    output_gates = gates.layers[index] * gates.hidden[hidden]

    norm = _Slice(rows=hidden, row_gates=gates.hidden[hidden], offset=family.norm.offset)
    slices = {
        family.attention_norm: norm,
        family.mlp_norm: norm,
        family.attention_out: _Slice(
            rows=hidden,
            columns=_channels(heads, shape.head_dim),
            row_gates=output_gates,
            column_gates=head_gates.repeat_interleave(shape.head_dim),
        ),
        family.mlp_out: _Slice(
            rows=hidden, columns=neurons, row_gates=output_gates, column_gates=gates.neurons[index, neurons]
        ),
    }
    input_rows = [*attention_rows(source, selection, position), *mlp_rows(source, selection, position)]
    for path, rows in zip((*family.attention_in, *family.mlp_in), input_rows, strict=True):
        slices[path] = _Slice(rows=rows, columns=hidden)
    return slices

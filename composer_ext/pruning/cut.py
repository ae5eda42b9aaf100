"""Build the smaller model: a stock transformers class holding slices of the source's weights."""

import copy
from collections.abc import Iterator

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedModel

from composer_ext.pruning.parts import Parts
from composer_ext.pruning.selection import Selection, Units


@torch.no_grad()
def cut(
    model: PreTrainedModel, selection: Selection, values: Units | None = None, dtype: torch.dtype | None = None
) -> PreTrainedModel:
    """Return a new model with the selected units, and gate `values` folded into its weights."""
    source = Parts(model)
    gates = selection.gates(source.shape, values)
    with init_empty_weights():
        result = type(model)(_config(source, selection, dtype or model.dtype))
    result.generation_config = copy.deepcopy(model.generation_config)

    weights = dict(_weights(source, selection, gates, dtype or model.dtype))
    result.load_state_dict(weights, strict=True, assign=True)
    result.tie_weights()
    return result.to(model.device).train(model.training)


def attention_rows(source: Parts, selection: Selection, position: int) -> list[Tensor]:
    """Return, for each projection into the attention of the `position`th kept layer, the rows that stay."""
    head_dim = source.shape.head_dim
    if source.family.fused:
        return [_channels(selection.heads[position], 3 * head_dim)]
    keys = _channels(selection.groups[position], head_dim)
    return [_channels(selection.heads[position], head_dim), keys, keys]


def _channels(units: Tensor, width: int) -> Tensor:
    return (units[:, None] * width + torch.arange(width)).flatten()


def _config(source: Parts, selection: Selection, dtype: torch.dtype) -> object:
    config = copy.deepcopy(source.model.config)
    config.torch_dtype = dtype
    config.hidden_size = len(selection.hidden)
    config.num_hidden_layers, config.num_attention_heads = selection.heads.shape
    config.intermediate_size = selection.neurons.shape[1]
    config.head_dim = source.shape.head_dim
    if not source.family.fused:
        config.num_key_value_heads = selection.groups.shape[1]
    if getattr(config, "max_window_layers", None) is not None:  # Qwen: the layers from this one on slide a window.
        config.max_window_layers = int((selection.layers < config.max_window_layers).sum())
    return config


def _weights(source: Parts, selection: Selection, gates: Units, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    family, shape = source.family, source.shape
    hidden, hidden_gate = selection.hidden, gates.hidden[selection.hidden]

    def sliced(
        path: str,
        module: nn.Module,
        rows: Tensor | None = None,
        columns: Tensor | None = None,
        row_scale: Tensor | None = None,
        column_scale: Tensor | None = None,
    ) -> Iterator[tuple[str, Tensor]]:
        for name, weight in module.named_parameters():
            tensor = weight.detach() if rows is None else weight[rows]
            if columns is not None and tensor.ndim == 2:
                tensor = tensor[:, columns]
            tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
            if row_scale is not None:
                tensor *= row_scale.to(tensor.device).view(-1, *[1] * (tensor.ndim - 1))
            if column_scale is not None and tensor.ndim == 2:
                tensor *= column_scale.to(tensor.device)
            yield f"{path}.{name}", tensor.to(dtype)

    # The final norm's gate goes into the head, which keeps a tied head equal to the embedding.
    yield from sliced(family.embedding, source.embedding, None, hidden, None, hidden_gate)
    yield from sliced(family.head, source.head, None, hidden, None, hidden_gate)
    yield from sliced(family.final_norm, source.final_norm, hidden)

    for position, index in enumerate(selection.layers.tolist()):
        layer, heads, neurons = source.layers[index], selection.heads[position], selection.neurons[position]
        head_gate = gates.heads[index, heads] * gates.groups[index, heads // shape.group_size]
        output_gate = gates.layers[index] * hidden_gate
        plan: dict[str, tuple[Tensor | None, ...]] = {
            family.attention_norm: (hidden, None, hidden_gate),
            family.mlp_norm: (hidden, None, hidden_gate),
            family.attention_out: (
                hidden,
                _channels(heads, shape.head_dim),
                output_gate,
                head_gate.repeat_interleave(shape.head_dim),
            ),
            family.mlp_out: (hidden, neurons, output_gate, gates.neurons[index, neurons]),
        }
        for path, rows in zip(family.attention_in, attention_rows(source, selection, position), strict=True):
            plan[path] = (rows, hidden)
        plan.update(dict.fromkeys(family.mlp_in, (neurons, hidden)))
        for path, module in layer.module.named_modules():
            if next(module.parameters(recurse=False), None) is not None:
                yield from sliced(f"{family.layers}.{position}.{path}", module, *plan.get(path, ()))

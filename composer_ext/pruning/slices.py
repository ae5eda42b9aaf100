"""Which part of each of the source's weights stays, and what it is multiplied by."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from composer_ext.models import survey
from composer_ext.models.architecture import Architecture
from composer_ext.models.decoder import DecoderModules, Layer, Sublayer
from composer_ext.models.experts import Expert, MoE
from composer_ext.models.family import Head, Layout, fused_heads
from composer_ext.pruning.selection import Selection, Units
from composer_ext.tensors import pages

_CHUNK = 1 << 22  # Elements at a time.

Producer = Callable[[torch.dtype], Tensor]  # Makes one weight of the cut model.


@dataclass(frozen=True)
class _Slice:
    """What stays of one module's parameters, and the gates to fold into them. None leaves an axis as it is."""

    rows: Tensor | None = None
    columns: Tensor | None = None
    row_gates: Tensor | None = None
    column_gates: Tensor | None = None
    offset: float = 0.0  # The module multiplies by `offset + weight`, as some norms do.

    def of_module(self, module: nn.Module, path: str) -> Iterator[tuple[str, Producer]]:
        for name, weight in module.named_parameters(recurse=False):
            own = self if name == "weight" else replace(self, offset=0.0)
            is_transposed = name == "weight" and survey.is_transposed(module)
            yield f"{path}.{name}".lstrip("."), partial(own.of_transposed if is_transposed else own.of, weight)

    def of_transposed(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return self.of(weight.T, dtype).T.contiguous()

    @torch.no_grad()
    def of(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        rows = torch.arange(len(weight)) if self.rows is None else self.rows
        columns = self.columns if weight.ndim == 2 else None
        result = weight.new_empty((len(rows), *(weight.shape[1:] if columns is None else columns.shape)), dtype=dtype)
        step = max(1, _CHUNK // math.prod(weight.shape[1:]))
        for places in (slice(start, start + step) for start in range(0, len(rows), step)):
            part = weight.index_select(0, rows[places].to(weight.device))
            if columns is not None:
                part = part[:, columns]
            result[places] = self._gated(part.to(torch.promote_types(part.dtype, torch.float32)), places)
            pages.release(weight)
        return result

    def _gated(self, part: Tensor, places: slice) -> Tensor:
        if self.row_gates is not None:
            gates = self.row_gates[places].to(part.device)
            part *= gates[:, None] if part.ndim == 2 else gates
            if self.offset:
                part += self.offset * (gates - 1)
        if self.column_gates is not None and part.ndim == 2:
            part *= self.column_gates.to(part.device)
        return part


def channels(units: Tensor, width: int) -> Tensor:
    return (units[:, None] * width + torch.arange(width)).flatten()


def input_rows(source: DecoderModules, selection: Selection, position: int, sublayer: Sublayer) -> list[Tensor]:
    """Return the rows that stay in each of the `inputs` of a sublayer of the `position`th kept layer."""
    if sublayer.width:
        neurons, starts = selection.neurons_within(position, sublayer.width), range(source.family.mlp.rows_per_neuron)
        return [torch.cat([neurons + start * sublayer.width for start in starts])] * len(sublayer.inputs)
    if sublayer.axis is None:
        return []
    layout, shape = source.family.attention.layout, source.shape
    kept = {"query": selection.heads[position], "key": selection.groups[position], "value": selection.groups[position]}
    if layout is Layout.SEPARATE:
        return [channels(heads, shape.head_dim) for heads in kept.values()]
    before = fused_heads(layout, shape.num_attention_heads, shape.num_key_value_heads)
    after = fused_heads(layout, len(kept["query"]), len(kept["key"]))
    places = [before.index(Head(role, int(kept[role][number]))) for role, number in after]
    return [channels(torch.tensor(places), shape.head_dim)]


def whole(weight: Tensor) -> Producer:
    return partial(_Slice().of, weight) if weight.ndim and weight.is_floating_point() else weight.to


def embedding_scale(source: Architecture, hidden_size: int) -> float:
    """A narrower model would multiply its embedding by less, so its table grows by this much."""
    return math.sqrt(source.shape.hidden_size / hidden_size) if source.family.embedding_grows else 1.0


def last_hidden_scale(source: Architecture, hidden_size: int) -> float:
    """A tied head grows with the table, so the final norm's output shrinks to this share."""
    return 1 / embedding_scale(source, hidden_size) if source.config.get("tie_word_embeddings") else 1.0


def end_producers(source: DecoderModules, selection: Selection, gates: Units) -> dict[str, Producer]:
    """Return those of the weights outside the layers, by their names in the model."""
    family, hidden = source.family, selection.hidden
    if family.is_opaque:
        return {}
    per_layer: list[tuple[str, Producer]] = []
    for path, module in survey.per_layer_tables(source.model, family).items():
        kept = channels(selection.layers, source.architecture.config["hidden_size_per_layer_input"])
        part = _Slice(columns=kept) if isinstance(module, nn.Embedding) else _Slice(rows=kept)
        per_layer += part.of_module(module, path)
    grown, shrunk = (scale(source.architecture, len(hidden)) for scale in (embedding_scale, last_hidden_scale))
    # The final norm's gate goes into the head, which keeps a tied head equal to the embedding.
    table = _Slice(columns=hidden, column_gates=gates.hidden[hidden] * grown)
    head = table if source.is_tied else _Slice(columns=hidden, column_gates=gates.hidden[hidden])
    final_norm = _Slice(rows=hidden, row_gates=torch.full(hidden.shape, shrunk), offset=family.norm.offset)
    return dict(
        [
            *per_layer,
            *table.of_module(source.embedding, family.embedding),
            *final_norm.of_module(source.final_norm, family.final_norm),
            *head.of_module(source.head, source.path_of(source.head)),
        ]
    )


def layer_producers(
    source: DecoderModules, selection: Selection, gates: Units, position: int, empty: Layer
) -> dict[str, Producer]:
    """Return those of the `position`th kept layer, by their names in it. `empty` is that layer of the cut model."""
    index = int(selection.layers[position])
    layer, slices = source.layers[index], _layer_slices(source, selection, gates, position)
    producers = {name: whole(buffer) for name, buffer in layer.module.named_buffers()}
    for path, module in layer.module.named_modules():
        producers.update(slices.get(module, _Slice()).of_module(module, path))
    for moe, narrower in (
        (ours.moe, theirs.moe) for ours, theirs in zip(layer.sublayers, empty.sublayers, strict=True)
    ):
        if moe and narrower:
            own = _mixture_producers(moe, narrower, source, selection, gates, position)
            producers.update({f"{moe.path}.{name}": producer for name, producer in own.items()})
    if layer.scale_name:  # It takes on those of the layers that go after it.
        following = [*selection.layers.tolist(), len(source.layers)][position + 1]
        producers[layer.scale_name] = torch.as_tensor(
            math.prod(each.scale for each in source.layers[index:following])
        ).to
    return producers


def _layer_slices(source: DecoderModules, selection: Selection, gates: Units, position: int) -> dict[nn.Module, _Slice]:
    shape, index = source.shape, int(selection.layers[position])
    layer, hidden = source.layers[index], selection.hidden
    heads = selection.heads[position]
    neurons = selection.neurons_within(
        position, max(each.width or 0 for each in layer.sublayers) if layer.sublayers else 0
    )
    head_gates = gates.heads[index, heads] * gates.groups[index, heads // shape.group_size]
    outputs = {  # By axis.
        "heads": _Slice(
            hidden, channels(heads, shape.head_dim), column_gates=head_gates.repeat_interleave(shape.head_dim)
        ),
        "neurons": _Slice(hidden, neurons, column_gates=gates.neurons[index, neurons]),
        None: _Slice(hidden),
    }
    norm = _Slice(rows=hidden, row_gates=gates.hidden[hidden], offset=source.family.norm.offset)
    slices = dict.fromkeys(layer.norms, norm)
    for sublayer in (sublayer for sublayer in layer.sublayers if not sublayer.moe):
        for linear, rows in zip(sublayer.inputs, input_rows(source, selection, position, sublayer), strict=True):
            slices[linear] = _Slice(rows=rows, columns=hidden)
        for head_norm, kept in zip(sublayer.norms_across_heads, (heads, selection.groups[position]), strict=False):
            slices[head_norm] = _Slice(rows=channels(kept, shape.head_dim))
        slices[sublayer.output] = outputs[sublayer.axis]
        slices[sublayer.end] = replace(slices[sublayer.end], row_gates=gates.layers[index] * gates.hidden[hidden])
    if layer.last_norm:
        slices[layer.last_norm] = _Slice(row_gates=gates.layers[index].expand(len(hidden)))
    return slices


def _mixture_producers(
    moe: MoE, narrower: MoE, source: DecoderModules, selection: Selection, gates: Units, position: int
) -> dict[str, Producer]:
    index, hidden, width = int(selection.layers[position]), selection.hidden, source.shape.intermediate_size
    branch, neuron_gates = gates.layers[index] * gates.hidden[hidden], gates.neurons[index]

    def parts(
        expert: Expert, neurons: Tensor | None, own_gates: Tensor | None, gate: Tensor | float
    ) -> dict[str, Producer]:
        inward, outward = _Slice(rows=neurons, columns=hidden), _Slice(hidden, neurons, branch * gate, own_gates)
        weights = {part: weight for part, weight in expert._asdict().items() if weight is not None}
        return {part: partial((outward if "down" in part else inward).of, weight) for part, weight in weights.items()}

    originals = list(moe.experts())
    experts = [
        parts(originals[number], neurons, neuron_gates[number * width + neurons], gates.experts[index, number])
        for number, neurons in selection.neurons_by_expert(position, source.shape)
    ]
    by_expert = _Slice(rows=selection.experts[position], columns=hidden)
    routing = filter(None, (moe.router, moe.router_bias, moe.choice_bias))
    producers: dict[str, Producer] = {name: partial(by_expert.of, moe.weight(name)) for name in routing}
    if moe.shared:
        neurons = selection.shared_neurons(position, source.shape)
        own = parts(moe.shared, neurons, None if neurons is None else neuron_gates[moe.count * width + neurons], 1.0)
        producers.update({f"{moe.shared_path}.{part}_proj.weight": producer for part, producer in own.items()})
    if moe.stacks is None:
        for number, expert in enumerate(experts):
            producers.update({name: expert[part] for part, name in moe.names_of(number).items()})
        return producers

    def stacked(name: str, dtype: torch.dtype) -> Tensor:
        result = moe.weight(name).new_empty(narrower.weight(name).shape, dtype=dtype)
        for place, expert in zip(result, experts, strict=True):
            for part, (holder, view) in (moe.stacks or {}).items():
                if holder == name:
                    view(place).copy_(expert[part](dtype))
        return result

    return {**producers, **{name: partial(stacked, name) for name, _ in moe.stacks.values()}}

"""Which part of each of the source's weights stays, and what it is multiplied by."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from composer_ext.models.architecture import Architecture
from composer_ext.models.decoder import DecoderModules, Sublayer
from composer_ext.models.experts import MoE
from composer_ext.models.families import Head, Layout, fused_heads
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
            yield f"{path}.{name}", partial(own.of, weight)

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
    layout, shape = source.family.attention.layout, source.shape
    if sublayer.axis is None:
        return [torch.arange(linear.out_features) for linear in sublayer.inputs]
    if sublayer.axis == "neurons":
        starts = range(0, source.family.mlp.rows_per_neuron * shape.intermediate_size, shape.intermediate_size)
        return [torch.cat([selection.neurons[position] + start for start in starts])] * len(sublayer.inputs)
    kept = {"query": selection.heads[position], "key": selection.groups[position], "value": selection.groups[position]}
    if layout is Layout.SEPARATE:
        return [channels(heads, shape.head_dim) for heads in kept.values()]
    before = fused_heads(layout, shape.num_attention_heads, shape.num_key_value_heads)
    after = fused_heads(layout, len(kept["query"]), len(kept["key"]))
    places = [before.index(Head(role, int(kept[role][number]))) for role, number in after]
    return [channels(torch.tensor(places), shape.head_dim)]


def whole(weight: Tensor) -> Producer:
    return partial(_Slice().of, weight) if weight.ndim else weight.to


def embedding_scale(source: Architecture, hidden_size: int) -> float:
    """A narrower model would multiply its embedding by less, so its table grows by this much."""
    return math.sqrt(source.shape.hidden_size / hidden_size) if source.family.embedding_grows else 1.0


def last_hidden_scale(source: Architecture, hidden_size: int) -> float:
    """A tied head grows with the table, so the final norm's output shrinks to this share."""
    return 1 / embedding_scale(source, hidden_size) if source.config.get("tie_word_embeddings") else 1.0


def end_producers(source: DecoderModules, selection: Selection, gates: Units) -> dict[str, Producer]:
    """Return those of the weights outside the layers, by their names in the model."""
    family, hidden = source.family, selection.hidden
    grown, shrunk = (scale(source.architecture, len(hidden)) for scale in (embedding_scale, last_hidden_scale))
    # The final norm's gate goes into the head, which keeps a tied head equal to the embedding.
    table = _Slice(columns=hidden, column_gates=gates.hidden[hidden] * grown)
    head = table if source.is_tied else _Slice(columns=hidden, column_gates=gates.hidden[hidden])
    final_norm = _Slice(rows=hidden, row_gates=torch.full(hidden.shape, shrunk), offset=family.norm.offset)
    return dict(
        [
            *table.of_module(source.embedding, family.embedding),
            *final_norm.of_module(source.final_norm, family.final_norm),
            *head.of_module(source.head, source.path_of(source.head)),
        ]
    )


def layer_producers(source: DecoderModules, selection: Selection, gates: Units, position: int) -> dict[str, Producer]:
    """Return those of the `position`th kept layer, by their names in it."""
    layer = source.layers[selection.layers[position]]
    slices = _layer_slices(source, selection, gates, position)
    producers: dict[str, Producer] = {}
    for path, module in layer.module.named_modules():
        producers.update(slices.get(module, _Slice()).of_module(module, path))
    for moe in (sublayer.moe for sublayer in layer.sublayers if sublayer.moe):
        own = _mixture_producers(moe, source, selection, gates, position)
        producers.update({f"{moe.path}.{name}": producer for name, producer in own.items()})
    return producers


def _layer_slices(source: DecoderModules, selection: Selection, gates: Units, position: int) -> dict[nn.Module, _Slice]:
    shape, index = source.shape, int(selection.layers[position])
    layer, hidden = source.layers[index], selection.hidden
    heads, neurons = selection.heads[position], selection.neurons[position]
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
    return slices


def _mixture_producers(
    moe: MoE, source: DecoderModules, selection: Selection, gates: Units, position: int
) -> dict[str, Producer]:
    index, hidden = int(selection.layers[position]), selection.hidden
    neuron_gates = gates.neurons[index].view(moe.count, -1) * gates.experts[index, :, None]
    originals, experts = list(moe.experts()), []
    for number, neurons in selection.neurons_by_expert(position, source.shape):
        inward = _Slice(rows=neurons, columns=hidden)
        outward = _Slice(hidden, neurons, gates.layers[index] * gates.hidden[hidden], neuron_gates[number, neurons])
        parts = zip((inward, inward, outward), originals[number], strict=True)
        experts.append([partial(part.of, weight) for part, weight in parts])

    router = _Slice(rows=selection.experts[position], columns=hidden)
    producers: dict[str, Producer] = {moe.router: partial(router.of, moe.weight(moe.router))}
    if moe.stacks is None:
        for number, expert in enumerate(experts):
            producers.update(zip(moe.names_of(number), expert, strict=True))
    else:
        inputs, outputs = moe.stacks
        producers[inputs] = lambda dtype: torch.stack([torch.cat([gate(dtype), up(dtype)]) for gate, up, _ in experts])
        producers[outputs] = lambda dtype: torch.stack([down(dtype) for *_, down in experts])
    return producers

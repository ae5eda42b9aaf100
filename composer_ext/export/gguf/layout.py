"""Where each tensor of a GGUF file lies in a transformers model. It serves to write a file and to read it back."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from composer_ext.models import llama_cpp
from composer_ext.models.decoder import DecoderModules
from composer_ext.models.experts import MoE

# Given a weight, or its codes or its scales, it returns a view whose elements are in the file's order.
View = Callable[[Tensor], Tensor]
_INTERLEAVING = ("llama", "mistral3", "granite", "granitemoe")  # They rotate neighbouring channels, and not halves.
_RENAMED = {"dt_bias": "dt_proj.bias", "layer_scalar": "layer_scalar.weight"}


def _same(tensor: Tensor) -> Tensor:
    return tensor


class Part(NamedTuple):
    name: str  # In the model.
    view: View = _same


class Entry(NamedTuple):
    """A tensor of the file is its `parts`, end to end."""

    shape: tuple[int, ...]
    parts: list[Part]
    stored: View = _same  # Of a tensor of floats: what the file holds for its values, and the reverse.
    restored: View = _same

    def gather(self, tensor_of: Callable[[str], Tensor]) -> Tensor:
        flat = [part.view(tensor_of(part.name)).reshape(-1) for part in self.parts]
        return (flat[0] if len(flat) == 1 else torch.cat(flat)).view(*self.shape[:-1], -1)

    def scatter(self, values: Tensor, tensor_of: Callable[[str], Tensor]) -> None:
        targets = [part.view(tensor_of(part.name)) for part in self.parts]
        for target, own in zip(targets, values.flatten().split([each.numel() for each in targets]), strict=True):
            target.copy_(own.view(target.shape))


def entries(decoder: DecoderModules) -> dict[str, Entry]:
    """By the file's names. A tied output layer has none, and nor do a wrapper's towers."""
    architecture = llama_cpp.architecture_of(decoder.architecture)
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, language_model = gguf.TensorNameMap(kind, len(decoder.layers)), decoder.model.get_decoder()
    prefix = f"{decoder.path_of(language_model)}."
    found: dict[str, Entry] = {}
    for index, layer in enumerate(decoder.layers):
        for moe in (sublayer.moe for sublayer in layer.sublayers if sublayer.moe):
            found.update(_of_experts(moe, f"{decoder.family.layers}.{index}.{moe.path}.", f"blk.{index}."))
    taken = {part.name for entry in found.values() for part in entry.parts}
    for name, weight in language_model.state_dict().items():
        if prefix + name not in taken:
            path, _, last = name.rpartition(".")
            own = names.get_name(f"model.{path}.{_RENAMED.get(last, last)}", try_suffixes=(".weight", ".bias"))
            assert own is not None, f"{name} has no place in a GGUF file"
            found[own] = _entry(decoder, architecture, own, prefix + name, tuple(weight.shape))
    if not decoder.is_tied:
        found["output.weight"] = Entry(
            tuple(decoder.head.weight.shape), [Part(f"{decoder.path_of(decoder.head)}.weight")]
        )
    return dict(sorted(found.items(), key=lambda item: _layer_of(item[0])))


def _layer_of(name: str) -> int:
    return int(name.split(".")[1]) if name.startswith("blk.") else -1


def _of_experts(moe: MoE, prefix: str, block: str) -> Iterator[tuple[str, Entry]]:
    yield f"{block}ffn_gate_inp.weight", Entry(tuple(moe.weight(moe.router).shape), [Part(prefix + moe.router)])
    first = next(moe.experts())
    for role in ("gate", "up", "down"):
        if moe.stacks is None:
            parts = [Part(prefix + moe.names_of(number)[role]) for number in range(moe.count)]
        else:
            name, view = moe.stacks[role]
            parts = [Part(prefix + name, partial(_of_expert, view, number)) for number in range(moe.count)]
        yield f"{block}ffn_{role}_exps.weight", Entry((moe.count, *getattr(first, role).shape), parts)


def _of_expert(view: View, number: int, stacked: Tensor) -> Tensor:
    return view(stacked[number])


def _entry(decoder: DecoderModules, architecture: str, own: str, name: str, shape: tuple[int, ...]) -> Entry:
    kind, head_dim = own.split(".")[-2], decoder.shape.head_dim
    if architecture in _INTERLEAVING and kind in ("attn_q", "attn_k"):
        return Entry(shape, [Part(name, lambda rows: rows.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2))])
    if ".linear_attn." in name:
        return _of_linear_attention(decoder.architecture.config, name, shape)
    if name.endswith("norm.weight") and (offset := decoder.family.norm.offset):
        return Entry(shape, [Part(name)], lambda values: values + offset, lambda values: values - offset)
    return Entry(shape[1:] if kind == "ffn_gate_inp_shexp" else shape, [Part(name)])


def _of_linear_attention(config: Any, name: str, shape: tuple[int, ...]) -> Entry:
    """llama.cpp wants the value heads dealt out in turn, and not grouped by their key head."""
    keys = config["linear_num_key_heads"]
    heads, before_values = (
        (keys, config["linear_num_value_heads"] // keys, -1),
        2 * keys * config["linear_key_head_dim"],
    )

    def dealt(tensor: Tensor, dim: int = 0) -> Tensor:
        return tensor.unflatten(dim, heads).transpose(dim, dim + 1)

    if "in_proj_qkv" in name or "conv1d" in name:
        parts = [Part(name, lambda rows: rows[:before_values]), Part(name, lambda rows: dealt(rows[before_values:]))]
        return Entry((shape[0], shape[-1]), parts)
    if "A_log" in name:
        return Entry(shape, [Part(name, dealt)], lambda values: -values.exp(), lambda values: (-values).log())
    return Entry(shape, [Part(name, _same if ".norm." in name else partial(dealt, dim=int("out_proj" in name)))])

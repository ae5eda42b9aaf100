"""Learn what a config does not say from the modules of a model that has no weights."""

import functools
import inspect
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from composer_ext.errors import ConfigError, first_line
from composer_ext.models import experts, hub, wrappers
from composer_ext.models.family import MLP, Experts, Family, Layout, Sublayer
from composer_ext.stack import configs

_WIDTH_KEYS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "d_ff", "hidden_dim")


class SurveyedLayer(NamedTuple):
    sublayers: tuple[Sublayer, ...]
    parameters: int  # With its part of any per-layer tables.
    width: int  # Of its dense FFN, if that can be cut.


@functools.lru_cache(4)
def _built(contents: str) -> Any:
    values = json.loads(contents)
    try:
        with configs.any_hidden_size():
            config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
    except Exception as error:  # transformers 5 validates with errors of its own.
        problem = "it is no stock transformers model" if isinstance(error, KeyError) else first_line(error)
        raise ConfigError(
            f"{hub.MODEL_KEY}: this {values.get('model_type')} model cannot be pruned: {problem}."
        ) from None
    return hub.empty_model(config, torch.float32)


def model_of(config: Mapping[str, Any]) -> Any:
    return _built(json.dumps(config, default=str))


def text_settings(model: Any) -> dict[str, Any]:
    """Return the language model's config with its defaults, and with the usual names for its sizes."""
    config = model.config.get_text_config()
    values = config.to_dict()
    sizes = {key: getattr(config, key, None) for key in ("hidden_size", "num_hidden_layers", "num_attention_heads")}
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    return {**configs.portable(values), **sizes, "tie_word_embeddings": is_tied}


def in_wrapper(family: Family, model: Any) -> Family:
    """The towers write hidden states of the source's size, so that must stay."""
    prefix = _path(model, model.get_decoder())
    paths = {key: getattr(family, key).replace("model", prefix, 1) for key in ("embedding", "layers", "final_norm")}
    tables = tuple(path.replace("model", prefix, 1) for path in family.per_layer_tables)
    return replace(family, **paths, per_layer_tables=tables, axes=tuple(set(family.axes) - {"hidden_size"}))


def sublayers_of(layer: nn.Module, family: Family) -> tuple[Sublayer, ...]:
    paths = dict(layer.named_modules())

    def is_there(entry: Sublayer) -> bool:
        if isinstance(entry, Experts):
            return experts.path_in(layer) is not None
        return f"{entry.path}.{entry.output}".lstrip(".") in paths

    return tuple(filter(is_there, family.sublayers))


def per_layer_tables(model: Any, family: Family) -> dict[str, nn.Module]:
    modules = dict(model.named_modules())
    return {path: modules[path] for path in family.per_layer_tables if path in modules}


def layers_of(model: Any, family: Family) -> list[SurveyedLayer]:
    layers = model.get_submodule(family.layers)
    in_tables = sum(map(count, per_layer_tables(model, family).values())) // len(layers)
    found = []
    for layer in layers:
        entries = sublayers_of(layer, family)
        dense = [layer.get_submodule(each.path).get_submodule(each.output) for each in entries if type(each) is MLP]
        found.append(SurveyedLayer(entries, count(layer) + in_tables, matrix(dense[0]).shape[1] if dense else 0))
    return found


def count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def is_transposed(linear: nn.Module) -> bool:
    return type(linear).__name__ == "Conv1D"  # GPT-2 stores its linear layers so.


def matrix(linear: Any) -> torch.Tensor:
    """Return a linear layer's weight as [outputs, inputs]."""
    return linear.weight.T if is_transposed(linear) else linear.weight


def _path(model: nn.Module, wanted: nn.Module) -> str:
    return next(path for path, module in model.named_modules() if module is wanted)


def general_entry(model: Any) -> Family | None:
    """Find the MLP of a family that has no entry: the linear layers whose shapes change with the config's FFN width."""
    config, blocks = model.config.get_text_config(), hub.blocks_of(model)
    declared = {*inspect.signature(type(config).__init__).parameters, *getattr(config, "__dataclass_fields__", ())}
    key = next((key for key in _WIDTH_KEYS if key in declared), None)
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList) and list(module) == blocks]
    if key is None or not stacks or not isinstance(getattr(config, key), int | None):
        return None
    layers = _path(model, stacks[0])
    narrow, wide = (_shapes_with_width(model, key, width) for width in (256, 512))
    changed = [name for name in wide if narrow.get(name) != wide[name]]
    in_layers = Counter(name.removeprefix(f"{layers}.").partition(".")[2].rpartition(".")[0] for name in changed)
    if not changed or not all(name.startswith(f"{layers}.") for name in changed):
        return None
    first = next(number for number in range(len(blocks)) if any(f"{layers}.{number}." in name for name in changed))
    modules = dict(blocks[first].named_modules())
    linear: dict[str, Any] = {path: modules.get(path) for path in in_layers}
    if not all(isinstance(module, nn.Linear) or is_transposed(module) for module in linear.values()):
        return None

    def outputs_and_inputs(path: str) -> tuple[int, ...]:
        return wide[f"{layers}.{first}.{path}.weight"][:: -1 if is_transposed(modules[path]) else 1]

    grown = {path: narrow[f"{layers}.{first}.{path}.weight"] for path in linear}
    outputs = [path for path in linear if outputs_and_inputs(path)[1] == 512 and 256 in grown[path]]
    outputs = [path for path in outputs if outputs_and_inputs(path)[0] in grown[path]]
    inputs = [path for path in linear if path not in outputs]
    rows = {outputs_and_inputs(path)[0] for path in inputs}
    parents = {path.rpartition(".")[0] for path in linear}
    if len(outputs) != 1 or len(parents) != 1 or not (rows == {512} or (rows == {1024} and len(inputs) == 1)):
        return None
    mlp = MLP(
        path=parents.pop(),
        inputs=tuple(path.rpartition(".")[2] for path in inputs),
        output=outputs[0].rpartition(".")[2],
        norm=None,
        layout=Layout.SEPARATE if rows == {512} else Layout.STACKED,
        width=key,
    )
    owner = model.get_submodule(layers.rpartition(".")[0])
    norms = [module for module in owner.children() if "norm" in type(module).__name__.lower()]
    last_norms = [module for module in norms if "emb" not in _path(owner, module)] or norms
    return Family(
        embedding=_path(model, model.get_input_embeddings()),
        layers=layers,
        final_norm=_path(model, last_norms[-1]) if last_norms else "",
        sublayers=(mlp,),
        axes=("intermediate_size",),
        is_opaque=True,
        mlp_bias=modules[inputs[0]].bias is not None,
    )


def _shapes_with_width(model: Any, key: str, width: int) -> dict[str, tuple[int, ...]]:
    config = hub.with_default_attention(model.config)
    setattr(config.get_text_config(), key, width)
    return {name: tuple(weight.shape) for name, weight in hub.empty_model(config, torch.float32).named_parameters()}


def towers(model: Any) -> int:
    return sum(weight.numel() for weight in wrappers.tower_weights(model).values())

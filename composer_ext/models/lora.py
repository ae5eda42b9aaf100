"""LoRA adapters from `peft`, put into a stock model so that its class stays, and merged one weight at a time."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from composer_ext import files, stack
from composer_ext.errors import ConfigError, first_line
from composer_ext.models import hub, token_rows, wrappers
from composer_ext.tensors import pages, rounding
from composer_ext.tensors.streaming import LazyTensor

_ADAPTER = "default"


def inject(model: Any, settings: Mapping[str, Any], tokens: Sequence[int] = ()) -> None:
    """Add adapters to `model`, and freeze all else but the rows of `tokens`."""
    import peft

    stack.import_bitsandbytes()
    has_stacked_experts = any(name.endswith(".experts.down_proj") for name, _ in model.named_parameters())
    if has_stacked_experts and settings.get("target_modules") == "all-linear":
        # transformers 5 holds experts as no linear layers. Given a pattern, peft leaves them alone.
        head = model.get_output_embeddings()
        linear = [
            name for name, module in model.named_modules() if type(module) is torch.nn.Linear and module is not head
        ]
        settings = {**settings, "target_modules": "|".join(map(re.escape, linear))}
    if towers := [path for path in wrappers.tower_modules(model) if path.count(".") == 1]:
        settings = {**settings, "exclude_modules": rf"({'|'.join(map(re.escape, towers))})(\..*)?"}
    try:
        peft.inject_adapter_in_model(peft.LoraConfig(**settings), model, _ADAPTER)
    except ValueError as error:
        raise ConfigError(f"model.peft_config.target_modules: {first_line(error)}") from error
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    for module in model.modules():
        is_adapted = isinstance(module, peft.tuners.lora.LoraLayer)
        if is_adapted and (module in tables or not isinstance(module, peft.tuners.lora.Linear)):
            raise ConfigError("model.peft_config.target_modules: name only linear layers, and not the output layer.")
    if tokens:
        model.add_module(token_rows.NAME, token_rows.TokenRows(model, tokens))


def fingerprint_of_base(model: Any) -> str:
    """Tell the model that was adapted from another of its name, by the first values of each weight in its blocks."""
    weights = (weight for block in hub.blocks_of(model) for weight in block.parameters())
    return files.fingerprint([weight.detach().flatten()[:16].float().tolist() for weight in weights])


def with_base(saved: Mapping[str, LazyTensor], base: Any) -> dict[str, LazyTensor]:
    """Complete the weights of a checkpoint that left out its base, which is mapped from its files."""
    pages.note_read_only(base.parameters())

    def read(weight: torch.Tensor) -> torch.Tensor:
        copy = weight.flatten().clone()
        pages.release(weight)
        return copy

    weights = dict(saved)
    for name, weight in base.state_dict().items():
        layer, _, kind = name.rpartition(".")
        own_name = f"{layer}.base_layer.{kind}" if f"{layer}.lora_A.{_ADAPTER}.weight" in saved else name
        weights[own_name] = LazyTensor(tuple(weight.shape), weight.dtype, partial(read, weight))
    return weights


def describe(model: Any) -> dict[str, Any] | None:
    """Return the contents of adapter_config.json, if the model has adapters."""
    if not hasattr(model, "peft_config"):
        return None
    settings = model.peft_config[_ADAPTER].to_dict()
    plain = {key: sorted(value) if isinstance(value, set) else value for key, value in settings.items()}
    if rows := token_rows.of(model):
        plain[token_rows.SETTING] = rows.setting
    name = str(model.name_or_path)
    base = Path(name).resolve() if Path(name).exists() else name
    return {**plain, "base_model_name_or_path": str(base), "peft_type": "LORA", "inference_mode": True}


def adapter_weights(weights: Mapping[str, LazyTensor], settings: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """Return the adapters' weights, under the names that `peft` saves them by."""
    own = {name.replace(f".{_ADAPTER}.weight", ".weight"): each for name, each in weights.items() if ".lora_" in name}
    own.update(token_rows.adapter_weights(weights, settings))
    return {f"base_model.model.{name}": weight for name, weight in own.items()}


def merged_weights(weights: Mapping[str, LazyTensor], settings: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """Return the weights of the stock model that computes the same."""
    rank = settings["r"]
    scale = settings["lora_alpha"] / (math.sqrt(rank) if settings["use_rslora"] else rank)

    def merged(layer: str, base: LazyTensor) -> LazyTensor:
        a, b = (weights[f"{layer}.lora_{side}.{_ADAPTER}.weight"] for side in "AB")

        def produce() -> Any:
            change = b.produce().view(b.shape).float() @ a.produce().view(a.shape).float()
            change = (change.T if settings["fan_in_fan_out"] else change).flatten()
            exact = change.mul_(scale).add_(base.produce())
            result = torch.empty(len(exact), dtype=base.dtype)
            key = f"{layer}/{float(exact[0])}"  # Other noise for each merge, since self-play merges every round.
            # Rounded stochastically: to the nearest bfloat16, a small change would be lost.
            for start in range(0, len(exact), rounding.LONGEST):
                run = slice(start, start + rounding.LONGEST)
                rounding.store(result[run], exact[run], key, start)
            return result

        return base._replace(produce=produce)

    result = {}
    for name, weight in weights.items():
        layer, adapted, kind = name.partition(".base_layer.")
        if adapted:
            result[f"{layer}.{kind}"] = merged(layer, weight) if kind == "weight" else weight
        elif ".lora_" not in name and not name.startswith(f"{token_rows.NAME}."):
            result[name] = weight
    return {**result, **token_rows.merged_tables(weights, settings)}

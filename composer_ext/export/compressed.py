"""Folders in 16 bits, and in the compressed-tensors format that vLLM and transformers load."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from composer_ext import files
from composer_ext.export.huggingface import write_model
from composer_ext.export.model import LazyModel, Quantized
from composer_ext.stack.weights import as_in_files, origins_in_files
from composer_ext.tensors import grids, pages
from composer_ext.tensors.grids import Grid, Rounded
from composer_ext.tensors.streaming import LazyTensor

_SHIFTS = torch.arange(0, 32, 4, dtype=torch.int32)  # Of the eight codes in an int32.


def write(path: Path, rounded: Quantized, dtype: torch.dtype, companions: Mapping[str, bytes]) -> None:
    """All that has no grid is held in `dtype`."""
    model = rounded.model
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    weights = {
        name: LazyTensor.of(weight, dtype if name in parameters else None)
        for name, weight in model.state_dict().items()
    }
    lazy = LazyModel("The model", model, weights, companions)
    if not rounded.grids:
        return write_model(path, lazy)
    write_model(path, lazy, functools.partial(_compressed, rounded))
    config = json.loads((path / "config.json").read_bytes())
    files.write_json(path / "config.json", {**config, "quantization_config": _settings(rounded)})


def _compressed(rounded: Quantized, weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Codes and scales are laid out in the files as their weights would be."""
    model, rounded_weight = rounded.model, functools.lru_cache(1)(rounded.__getitem__)

    def part(name: str, field: str) -> Tensor:
        return getattr(rounded_weight(name), field)

    codes, scales = {}, {}
    for name, grid in rounded.grids.items():
        *rows, width = weights[name].shape
        codes[name] = LazyTensor((*rows, width), grid.code_dtype, functools.partial(part, name, "codes"))
        blocks = width // (grid.block or width)
        scales[name] = LazyTensor((*rows, blocks), grid.scale_dtype, functools.partial(part, name, "scales"))
    result = as_in_files(model, {**weights, **codes})
    for name, own_scales in as_in_files(model, scales).items():
        result[f"{name}_scale"] = own_scales
        if result[name].dtype == torch.int8:
            own = result.pop(name)
            result[f"{name}_packed"] = LazyTensor(
                (own.shape[0], own.shape[1] // 8), torch.int32, functools.partial(_packed, own)
            )
            result[f"{name}_shape"] = LazyTensor.of(torch.tensor(own.shape))
    return result


def _packed(codes: LazyTensor) -> Tensor:
    return ((codes.produce().reshape(-1, 8).int() + 8) << _SHIFTS).sum(1, dtype=torch.int32)


def _settings(rounded: Quantized) -> dict[str, Any]:
    grid: Grid = next(iter(rounded.grids.values()))
    if grid == grids.FP8:
        weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False}
        format, inputs = "float-quantized", {**weights, "strategy": "token", "dynamic": True}
    else:
        weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": grid.block, "symmetric": True}
        format, inputs = "pack-quantized", None
    # Routers are linear layers to vLLM, whatever they are here.
    plain = {
        f"{path}.weight": LazyTensor.of(module.weight)
        for path, module in rounded.model.named_modules()
        if getattr(getattr(module, "weight", None), "ndim", 0) == 2
        and not isinstance(module, nn.Embedding)
        and f"{path}.weight" not in rounded.grids
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "ignore": sorted({name.removesuffix(".weight") for name in (*plain, *as_in_files(rounded.model, plain))}),
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
    }


@torch.no_grad()
def read_into(model: Any, folder: Path) -> None:
    """Give a model of the same shape the values that the folder holds. In FP8, its linear layers round their inputs."""
    holders = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as stored:
            holders.update(dict.fromkeys(stored.keys(), file))

    def read(name: str) -> Tensor:
        with safe_open(holders[name], "pt") as stored:
            return stored.get_tensor(name)

    def values(name: str) -> Tensor:
        if f"{name}_packed" in holders:
            codes = (read(f"{name}_packed")[..., None] >> _SHIFTS & 15).flatten(1) - 8
            return Rounded(codes, read(f"{name}_scale")).values()
        return Rounded(read(name), read(f"{name}_scale")).values() if f"{name}_scale" in holders else read(name)

    for name, weight in model.named_parameters():
        parts = origins_in_files(model, name)
        for own, target in parts.items():
            target.copy_(values(own))
        pages.release(weight)
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, nn.Linear) and any(own in holders and f"{own}_scale" in holders for own in parts):
            owner.register_forward_pre_hook(_in_fp8)


def _in_fp8(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    scale = inputs[0].abs().amax(-1, keepdim=True).float().clamp_min(1e-12) / grids.FP8.highest
    return ((grids.FP8.nearest(inputs[0] / scale) * scale).to(inputs[0].dtype),)

"""Choose the device and the precision, once, and put frozen models on it."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from composer.devices import Device
from composer.utils import dist, get_device
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import PreTrainedModel

from composer_ext import machine
from composer_ext.config.schema import Model
from composer_ext.errors import ConfigError
from composer_ext.models import hub
from composer_ext.parallel import collectives, compat
from composer_ext.tensors import pages
from composer_ext.tensors.dtypes import DTYPES


@dataclass(frozen=True)
class Runtime:
    composer_device: Device
    precision: str

    @classmethod
    def start(cls, precision: str, dist_timeout: float = 600) -> "Runtime":
        device = get_device(None)
        on_cpu = device.name == "cpu"
        if on_cpu and precision == "amp_fp16":
            raise ConfigError("precision: amp_fp16 needs a GPU. Use auto, amp_bf16 or fp32.")
        dist.initialize_dist(device, dist_timeout)
        if on_cpu and dist.get_local_world_size() > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, (os.cpu_count() or 1) // dist.get_local_world_size()))
        if precision == "auto":
            precision = "amp_bf16" if all(collectives.gather(machine.has_bfloat16(not on_cpu))) else "fp32"
        return cls(device, precision)

    @property
    def device(self) -> torch.device:
        return self.composer_device._device

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def composer_precision(self) -> str:
        """Composer refuses mixed precision on a CPU, so there it is told fp32 and the model autocasts itself."""
        return "fp32" if self.device.type == "cpu" else self.precision

    def autocast(self) -> AbstractContextManager[Any]:
        # The cache would hold a second copy of every weight until the forward pass ends.
        return (
            torch.autocast(self.device.type, self.dtype, cache_enabled=False)
            if self.precision != "fp32"
            else nullcontext()
        )

    def fast_products(self) -> AbstractContextManager[Any]:
        return (
            compat.widened_bfloat16()
            if self.device.type == "cpu" and not machine.has_bfloat16(False)
            else nullcontext()
        )

    def load_frozen(self, name: str | Path, options: Model, sharded: bool, key: str = hub.MODEL_KEY) -> PreTrainedModel:
        """Load a model that only runs forward. If `sharded`, each rank keeps one part of each of its blocks."""
        # Mapped in its stored dtype and converted block by block, so that no rank ever holds all of it.
        model = load_model(name, options, key).eval().requires_grad_(False)
        dtype = self.frozen_dtype(options)
        blocks = hub.blocks_of(model) if sharded and collectives.world_size() > 1 else []
        # The embedding and the head stay whole: the loss reads the head after the forward pass has ended.
        outside = set(model.parameters()) - {weight for block in blocks for weight in block.parameters()}
        convert(outside, self.device, dtype)
        if blocks:
            mesh = init_device_mesh(self.device.type, (collectives.world_size(),))
            for block in blocks:
                convert(block.parameters(), self.device, dtype)
                fully_shard(block, mesh=mesh)
            fully_shard(model.base_model, mesh=mesh, ignored_params=outside)
        return model.to(self.device)

    def load_like_training(self, name: str | Path, options: Model, under_fsdp: bool) -> PreTrainedModel:
        """Load a whole model that only runs forward, and rounds where the one in training does and nowhere else."""
        model = load_model(name, options).eval().requires_grad_(False)
        low = self.frozen_dtype(options)
        # Autocast rounds the weights of linear layers. FSDP's mixed precision rounds all.
        linear = {weight for module in model.modules() if type(module) is nn.Linear for weight in module.parameters()}
        others = {*(set(model.parameters()) - linear), model.get_input_embeddings().weight}
        convert(linear - others, self.device, low)
        all_low = under_fsdp and self.composer_precision != "fp32"
        convert(others, self.device, low if all_low else DTYPES[options.master_weights_dtype])
        return model.to(self.device)

    def frozen_dtype(self, options: Model) -> torch.dtype:
        return DTYPES[options.master_weights_dtype] if self.precision == "fp32" else self.dtype


def load_model(name: str | Path, options: Model, key: str = hub.MODEL_KEY) -> PreTrainedModel:
    return hub.load_model(name, key, **options.loading_options)


def convert(weights: Iterable[nn.Parameter], device: torch.device, dtype: torch.dtype) -> None:
    """Move freshly loaded weights one at a time, and let go of their files' pages.

    `Module.to` would convert the rotary frequencies too.
    """
    weights = list(weights)
    users = Counter(weight.untyped_storage().data_ptr() for weight in weights)
    for weight in weights:
        stored, weight.data = weight.data, weight.data.to(device, dtype)
        if stored.data_ptr() != weight.data_ptr() and users[stored.untyped_storage().data_ptr()] == 1:
            pages.drop(stored)

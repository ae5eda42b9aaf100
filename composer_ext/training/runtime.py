"""Choose the device and the precision, once."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from composer.devices import Device
from composer.utils import dist, get_device

from composer_ext import machine
from composer_ext.errors import ConfigError
from composer_ext.parallel import collectives, compat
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
        collectives.set_timeout(dist_timeout)
        if on_cpu and dist.get_local_world_size() > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, (os.cpu_count() or 1) // dist.get_local_world_size()))
        if precision == "auto":
            all_have_bfloat16 = all(collectives.gather(machine.has_bfloat16(on_gpu=not on_cpu)))
            precision = "amp_bf16" if all_have_bfloat16 else "fp32"
        return cls(device, precision)

    @property
    def device(self) -> torch.device:
        return compat.torch_device(self.composer_device)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def composer_precision(self) -> str:
        """Composer refuses mixed precision on a CPU, so there it is told fp32 and the model autocasts itself."""
        return "fp32" if self.device.type == "cpu" else self.precision

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return nullcontext()
        # The cache would hold a second copy of every weight until the forward pass ends.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def fast_matmuls(self) -> AbstractContextManager[Any]:
        if self.device.type == "cpu" and not machine.has_bfloat16(on_gpu=False):
            return compat.widened_bfloat16()
        return nullcontext()

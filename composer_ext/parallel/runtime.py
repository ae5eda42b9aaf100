"""Choose the device and the precision, once."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from composer.devices import Device, DeviceCPU, DeviceGPU
from composer.utils import dist

from composer_ext import machine
from composer_ext.errors import ConfigError
from composer_ext.parallel import collectives, compat, gpus, network
from composer_ext.tensors.dtypes import DTYPES

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runtime:
    composer_device: Device
    precision: str

    @classmethod
    def start(cls, precision: str, dist_timeout: float = 600) -> "Runtime":
        on_cpu = not gpus.has_usable_gpu()
        if on_cpu and precision == "amp_fp16":
            raise ConfigError("precision: amp_fp16 needs a GPU. Use auto, amp_bf16 or fp32.")
        if on_cpu:  # oneDNN would keep a kernel for each of 1,024 shapes, and experts' and chats' shapes keep changing.
            for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
                os.environ.setdefault(name, "128")
        # Composer would multiply float32 matrices in TF32, which has 10 bits of mantissa and so trains another model.
        device = DeviceCPU() if on_cpu else DeviceGPU(allow_tf32=False)
        network.choose_gloo_interface()
        dist.initialize_dist(device, dist_timeout)
        collectives.set_timeout(dist_timeout)
        if dist.get_local_world_size() > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, machine.cores() // dist.get_local_world_size()))
        if precision == "amp_bf16" and not on_cpu and not machine.has_bfloat16(on_gpu=True):
            log.warning("precision: this GPU only emulates bfloat16, slowly and in more memory. Use amp_fp16 or fp32.")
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

    def mixed_precision(self, fsdp_config: Mapping[str, Any]) -> dict[str, str | None]:
        """Return the dtypes in which FSDP computes and reduces. Composer's own modes would cast the buffers too, and
        rotary frequencies in 16 bits make another model."""
        mode = fsdp_config.get("mixed_precision", "DEFAULT")
        if mode not in ("DEFAULT", "PURE"):
            return {} if mode == "FULL" else dict(mode)
        half = None if self.composer_precision == "fp32" else self.precision
        return {"param_dtype": half, "reduce_dtype": half if mode == "PURE" else "fp32"}

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return nullcontext()
        # The cache would hold a second copy of every weight until the forward pass ends.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    @contextmanager
    def good_kernels(self) -> Iterator[None]:
        """Keep torch off its slow and its wasteful ones."""
        with ExitStack() as patches:
            patches.enter_context(compat.repeated_key_value_heads(self.device, self.dtype))
            patches.enter_context(compat.masks_without_waits())
            if self.device.type == "cpu" and not machine.has_bfloat16(on_gpu=False):
                patches.enter_context(compat.widened_bfloat16())
            yield

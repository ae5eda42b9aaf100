"""Models that only run forward: a source, a teacher, a reference, an opponent."""

import gc
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import PreTrainedModel

from composer_ext.config.job import Job
from composer_ext.models import hub
from composer_ext.parallel import collectives
from composer_ext.tensors import pages
from composer_ext.tensors.dtypes import DTYPES
from composer_ext.training.loading import convert, load_model
from composer_ext.training.runtime import Runtime


class FrozenModels:
    """Keeps the latest model that was asked for, so that using it twice loads it once and no two are in memory."""

    def __init__(self, job: Job, runtime: Runtime) -> None:
        self.job, self.runtime = job, runtime
        self.options = job.config.model
        self._key: tuple[str, str] | None = None
        self._model: PreTrainedModel | None = None

    def load(self, name: str | Path, key: str = hub.MODEL_KEY) -> PreTrainedModel:
        """Return the model in the compute precision, sharded if the run is. An error names `key`."""
        return self._cached((str(name), "plain"), lambda: self._load(name, key))

    def load_like_training(self, name: str | Path) -> PreTrainedModel:
        """Return the model whole on each rank, with the same weights in 16 bits as in training, so scores match."""
        return self._cached((str(name), "like training"), lambda: self._load_like_training(name))

    def release(self) -> None:
        """Let go of the latest model. Its memory is free unless the caller still holds it."""
        if self._model is not None:
            self._key = self._model = None
            gc.collect()
            pages.trim_heap()

    def _cached(self, key: tuple[str, str], load: Callable[[], PreTrainedModel]) -> PreTrainedModel:
        if self._key != key:
            self.release()
            self._model = load()
            self._key = key
        return self._model

    @property
    def _weights_dtype(self) -> torch.dtype:
        return DTYPES[self.options.master_weights_dtype]

    @property
    def _compute_dtype(self) -> torch.dtype:
        return self._weights_dtype if self.runtime.precision == "fp32" else self.runtime.dtype

    def _load(self, name: str | Path, key: str) -> PreTrainedModel:
        # Mapped in its stored dtype and converted block by block, so that no rank ever holds all of it.
        model = load_model(self.job, name, key).eval().requires_grad_(False)
        device = self.runtime.device
        sharded_blocks = hub.blocks_of(model) if self.job.sharded else []
        # The embedding and the head stay whole: the loss reads the head after the forward pass has ended.
        whole = set(model.parameters()) - {weight for block in sharded_blocks for weight in block.parameters()}
        convert(whole, device, self._compute_dtype)
        if sharded_blocks:
            mesh = init_device_mesh(device.type, (collectives.world_size(),))
            for block in sharded_blocks:
                convert(block.parameters(), device, self._compute_dtype)
                fully_shard(block, mesh=mesh)
            fully_shard(model.base_model, mesh=mesh, ignored_params=whole)
        return model.to(device)

    def _load_like_training(self, name: str | Path) -> PreTrainedModel:
        model = load_model(self.job, name).eval().requires_grad_(False)
        device = self.runtime.device
        # Autocast rounds the weights of linear layers. FSDP's mixed precision rounds all.
        linear = {weight for module in model.modules() if type(module) is nn.Linear for weight in module.parameters()}
        linear.discard(model.get_input_embeddings().weight)  # A tied head is the embedding too.
        fsdp = self.job.fsdp_to_wrap_with
        in_fsdp = None if fsdp is None else self.runtime.mixed_precision(fsdp).get("param_dtype")
        fsdp_rounds = in_fsdp not in (None, "fp32", "float32")
        convert(linear, device, self._compute_dtype)
        convert(set(model.parameters()) - linear, device, self._compute_dtype if fsdp_rounds else self._weights_dtype)
        return model.to(device)

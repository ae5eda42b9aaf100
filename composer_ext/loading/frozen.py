"""Models that only run forward: a source, a teacher, a reference, an opponent."""

import gc
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import PreTrainedModel

from composer_ext.config.job import Job
from composer_ext.loading.models import convert, load_model
from composer_ext.memory.weights import OffloadedWeights
from composer_ext.models import hub
from composer_ext.models.placement import Placement
from composer_ext.parallel import collectives
from composer_ext.parallel.runtime import Runtime
from composer_ext.tensors import heap, pages
from composer_ext.tensors.dtypes import DTYPES


class FrozenModels:
    """Keeps the latest model that was asked for, so that using it twice loads it once and no two are in memory."""

    def __init__(self, job: Job, runtime: Runtime) -> None:
        self.job, self.runtime = job, runtime
        self.options = job.config.model
        self._key: tuple[str, str] | None = None
        self._model: PreTrainedModel | None = None

    def load(self, name: str | Path, key: str = hub.MODEL_KEY) -> PreTrainedModel:
        """Return the model in the compute precision, offloaded or sharded if the run is. An error names `key`."""
        if self.job.config.memory.offload_weights:
            return self.load_offloaded(name, key)
        return self._cached(
            (str(name), "plain"), lambda: self._on_device(self._mapped(name, key), {}, self.job.sharded)
        )

    def load_offloaded(self, name: str | Path, key: str = hub.MODEL_KEY) -> PreTrainedModel:
        """The same with its weights left in their files, where each can be read whole and exact."""
        return self._cached((str(name), "offloaded"), lambda: self._offloaded(self._mapped(name, key), {}))

    def load_like_training(self, name: str | Path, sharded: bool = False) -> PreTrainedModel:
        """Return the model with the same weights in 16 bits as in training, so that scores match."""

        def load() -> PreTrainedModel:
            model = self._mapped(name)
            dtypes = dict.fromkeys(self._never_rounded(model), self._weights_dtype)
            if self.job.config.memory.offload_weights:
                return self._offloaded(model, dtypes)
            return self._on_device(model, dtypes, sharded)

        return self._cached((str(name), "like training"), load)

    def release(self) -> None:
        """Let go of the latest model. Its memory is free unless the caller still holds it."""
        if self._model is not None:
            _unmap(self._model)
            self._key = self._model = None
            gc.collect()
            heap.trim()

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
    def compute_dtype(self) -> torch.dtype:
        return self._weights_dtype if self.runtime.precision == "fp32" else self.runtime.dtype

    def _mapped(self, name: str | Path, key: str = hub.MODEL_KEY) -> PreTrainedModel:
        return load_model(self.job, name, key).eval().requires_grad_(False)

    def _offloaded(self, model: PreTrainedModel, dtypes: Mapping[Tensor, torch.dtype]) -> PreTrainedModel:
        """`dtypes` are for the weights that do not compute in the run's precision."""
        pages.note_read_only(model.parameters())
        OffloadedWeights(model, Placement(self.runtime.device, self.compute_dtype), dtypes)
        return model

    def _on_device(
        self, model: PreTrainedModel, dtypes: Mapping[Tensor, torch.dtype], sharded: bool
    ) -> PreTrainedModel:
        """It is converted block by block, so that no rank ever holds all of a sharded model."""
        device = self.runtime.device
        sharded_blocks = hub.blocks_of(model) if sharded else []
        # The embedding and the head stay whole: the loss reads the head after the forward pass has ended.
        in_blocks = {weight for block in sharded_blocks for weight in block.parameters() if weight not in dtypes}
        whole = set(model.parameters()) - in_blocks
        for dtype in {self.compute_dtype, *dtypes.values()}:
            convert([weight for weight in whole if dtypes.get(weight, self.compute_dtype) == dtype], device, dtype)
        if sharded_blocks:
            mesh = init_device_mesh(device.type, (collectives.world_size(),))
            for block in sharded_blocks:
                convert(set(block.parameters()) - whole, device, self.compute_dtype)
                fully_shard(block, mesh=mesh, ignored_params=whole)
            fully_shard(model.base_model, mesh=mesh, ignored_params=whole)
        return model.to(device)

    def _never_rounded(self, model: PreTrainedModel) -> set[Tensor]:
        """Autocast rounds the weights of linear layers. FSDP's mixed precision rounds all."""
        fsdp = self.job.fsdp_to_wrap_with
        in_fsdp = None if fsdp is None else self.runtime.mixed_precision(fsdp).get("param_dtype")
        if in_fsdp not in (None, "fp32", "float32") or self.compute_dtype == self._weights_dtype:
            return set()
        linear = {weight for module in model.modules() if type(module) is nn.Linear for weight in module.parameters()}
        linear.discard(model.get_input_embeddings().weight)  # A tied head is the embedding too.
        return set(model.parameters()) - linear


def _unmap(model: nn.Module) -> None:
    """Any one weight that outlives a mapped model, such as a head to compare with, keeps its whole file resident."""
    weights = [weight for weight in model.parameters() if type(weight) is nn.Parameter]
    pages.note_read_only(weights)
    pages.release(*weights)

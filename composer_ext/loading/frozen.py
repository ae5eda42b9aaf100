"""Models that only run forward: a source, a teacher, a reference model."""

import gc
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel

from composer_ext.config.job import Job
from composer_ext.loading.models import LoadOptions, load_model
from composer_ext.models import hub
from composer_ext.parallel.runtime import Runtime
from composer_ext.tensors import heap, pages
from composer_ext.tensors.dtypes import DTYPES


class FrozenModels:
    """Keeps the latest model that was asked for, so that using it twice loads it once and no two are in memory."""

    def __init__(self, job: Job, runtime: Runtime) -> None:
        self.job, self.runtime = job, runtime
        self._master_dtype = DTYPES[job.config.model.master_weights_dtype]
        self.compute_dtype = self._master_dtype if runtime.precision == "fp32" else runtime.dtype
        # The weights stay in their files, where each can be read whole and exact.
        self.offloaded = LoadOptions("offloaded", runtime.device, self.compute_dtype)
        self._key: tuple[str, LoadOptions] | None = None
        self._model: PreTrainedModel | None = None

    def like_training(self, sharded: bool = False) -> LoadOptions:
        """For the same weights in 16 bits as in training, so that scores match. FSDP's mixed precision rounds all."""
        fsdp = self.job.fsdp_to_wrap_with
        in_fsdp = None if fsdp is None else self.runtime.mixed_precision(fsdp).get("param_dtype")
        autocasts = in_fsdp in (None, "fp32", "float32") and self.compute_dtype != self._master_dtype
        options = self.options(sharded)._replace(unrounded_dtype=self._master_dtype if autocasts else None)
        return options._replace(weights="4 bits") if self.job.config.model.load_in_4bit else options

    def options(self, sharded: bool) -> LoadOptions:
        if self.job.config.offloads_frozen:
            return self.offloaded
        return self.offloaded._replace(weights="sharded" if sharded else "whole")

    def load(self, name: str | Path, options: LoadOptions | None = None, key: str = hub.MODEL_KEY) -> PreTrainedModel:
        """By default it is in the compute precision, and offloaded or sharded if the run is. An error names `key`."""
        options = options or self.options(self.job.sharded)
        if self._key != (str(name), options):
            self.release()
            self._model, self._key = load_model(self.job, name, options, key), (str(name), options)
        return self._model

    def release(self) -> None:
        """Let go of the latest model. Its memory is free unless the caller still holds it."""
        if self._model is not None:
            _unmap(self._model)
            self._key = self._model = None
            gc.collect()
            heap.trim()


def _unmap(model: nn.Module) -> None:
    """Any one weight that outlives a mapped model, such as a head to compare with, keeps its whole file resident."""
    weights = [weight for weight in model.parameters() if type(weight) is nn.Parameter]
    pages.note_read_only(weights)
    pages.release(*weights)

"""Load weights without ever holding two copies of them."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel

from composer_ext.config.job import Job
from composer_ext.models import hub
from composer_ext.tensors import pages


def load_model(job: Job, name: str | Path, key: str = hub.MODEL_KEY) -> PreTrainedModel:
    """Return the model on the host, mapped from its files and in their dtype."""
    options = job.config.model
    overrides = options.config_overrides if str(name) == job.config.source and not job.built_by_foundry else None
    return hub.load_model(name, key, overrides, revision=job.commit_of(str(name)), **options.loading_options)


def convert(weights: Iterable[nn.Parameter], device: torch.device, dtype: torch.dtype) -> None:
    """Move freshly loaded weights one at a time, and let go of their files' pages.

    `Module.to` would convert the rotary frequencies too.
    """
    weights = list(weights)
    weights_per_storage = Counter(weight.untyped_storage().data_ptr() for weight in weights)
    for weight in weights:
        stored = weight.data
        weight.data = stored.to(device, dtype)
        was_copied = stored.data_ptr() != weight.data_ptr()
        if was_copied and weights_per_storage[stored.untyped_storage().data_ptr()] == 1:
            pages.drop(stored)

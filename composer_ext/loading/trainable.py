"""The model to train: loaded from a Hugging Face folder, or built by llm-foundry."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from composer.utils import reproducibility
from transformers import AutoModelForCausalLM, PreTrainedModel

from composer_ext import stack
from composer_ext.loading import stopping
from composer_ext.loading.models import convert, load_model
from composer_ext.memory.weights import OffloadedWeights, move_out
from composer_ext.models import hub, lora
from composer_ext.models.placement import Placement
from composer_ext.objectives.causal_lm import metadata_of
from composer_ext.tensors import pages
from composer_ext.tensors.dtypes import DTYPES
from composer_ext.training.builders import building
from composer_ext.training.run import Run


def pretrained_model(run: Run, name: str | Path) -> PreTrainedModel:
    """Return the model to train. If FSDP is to shard it, its weights are still mapped from their files."""
    options = run.config.model
    if options.config_overrides:  # They may call for weights that the files lack.
        reproducibility.seed_all(run.config.seed)
    model = load_model(run.job, name) if options.pretrained else _random_model(run)
    dtype = DTYPES[options.master_weights_dtype]
    if run.job.sharded:
        pages.note_read_only(model.parameters())
    elif run.job.streams_weights:
        move_out(model, dtype, run.offload_folder)
    else:
        convert(model.parameters(), torch.device("cpu") if run.job.fsdp_to_wrap_with else run.runtime.device, dtype)
    setattr(model.config, stack.DTYPE, dtype)
    if run.data.has_chats:
        stopping.stop_at(model, run.data.closing_tokens)
        if options.adapters:
            stopping.warn_if_lora_cannot_stop(model, run.data.tokenizer)
    if options.adapters:
        with torch.random.fork_rng(devices=[]), _seeming_to_be(model, dtype):
            torch.manual_seed(run.config.seed)  # The same on every rank.
            lora.inject(model, {**options.adapters, "revision": run.job.commit_of(str(model.name_or_path))})
    if run.job.streams_weights:
        model.offloaded_weights = OffloadedWeights(model, Placement(run.runtime.device, dtype))
    return model.train()


@contextmanager
def _seeming_to_be(model: PreTrainedModel, dtype: torch.dtype) -> Iterator[None]:
    """An adapter is made in the dtype of its layer, which FSDP may be yet to convert."""
    stored = {weight: weight.data for weight in model.parameters()}
    for weight in stored:
        weight.data = weight.new_empty((), dtype=dtype).expand(weight.shape)
    yield
    for weight, data in stored.items():
        weight.data = data


def _random_model(run: Run) -> PreTrainedModel:
    """Return the same weights on every rank."""
    config, job = run.config, run.job
    options = config.model.loading_options
    model_config = hub.load_config(
        config.source,
        options["trust_remote_code"],
        revision=job.commit_of(config.source),
        overrides=config.model.config_overrides,
    )
    reproducibility.seed_all(config.seed)
    with building("model"):
        return AutoModelForCausalLM.from_config(model_config, **{stack.DTYPE: torch.float32}, **options)


def foundry_model(run: Run) -> Any:
    """Return the ComposerModel that `llmfoundry train` would start from, with the same seed.

    That is MPT, or a Hugging Face model with random weights.
    """
    from llmfoundry.utils.builders import build_composer_model
    from llmfoundry.utils.config_utils import process_init_device

    options, runtime, tokenizer = run.config.model, run.runtime, run.data.tokenizer
    arguments = copy.deepcopy(options.foundry_arguments)
    commit = run.job.commit_of(run.config.source)
    if commit is not None and (options.pretrained or not options.trust_remote_code):  # It takes no revision.
        arguments["pretrained_model_name_or_path"] = str(hub.config_file(run.config.source, revision=commit).parent)
    # Weights made on the meta device are drawn shard by shard, which only FSDP on GPUs does.
    deferred = options.init_device == "meta" and run.job.sharded and runtime.device.type == "cuda"
    arguments["init_device"] = "meta" if deferred else "cpu"
    reproducibility.seed_all(run.config.seed)
    with building("model"):
        context = process_init_device(arguments, run.job.fsdp_to_wrap_with)
        built = build_composer_model(options.name, arguments, tokenizer, context)
    for weight in built.parameters():
        weight.data = weight.data.to(DTYPES[options.master_weights_dtype])

    # It gets the two things that our `CausalLM` has: metadata for `export`, and autocast on a CPU.
    built.get_metadata = lambda: metadata_of(built.model, tokenizer)
    forward = built.forward

    def autocast_forward(batch: Any) -> Any:
        with runtime.autocast():
            return forward(batch)

    built.forward = autocast_forward
    return built

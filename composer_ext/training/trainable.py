"""The model to train: loaded from a Hugging Face folder, or built by llm-foundry."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from composer.utils import dist, reproducibility
from transformers import AutoModelForCausalLM, PreTrainedModel

from composer_ext import files, stack
from composer_ext.models import hub, lora
from composer_ext.models.saving import save_model
from composer_ext.parallel import collectives
from composer_ext.tensors.dtypes import DTYPES
from composer_ext.training import stopping
from composer_ext.training.builders import building
from composer_ext.training.loading import convert, load_model
from composer_ext.training.model import metadata_of
from composer_ext.training.run import Run

_CONVERTED = ".converted"


@contextmanager
def pretrained_model(run: Run, name: str | Path) -> Iterator[PreTrainedModel]:
    """Yield the model to train. Build the Trainer before this closes.

    Weights in another dtype are converted as they load, whole, on every rank. So a sharded run converts them once,
    to a file from which each rank copies only its shard as the Trainer wraps the model. Then the file is deleted.
    """
    options = run.config.model
    dtype = DTYPES[options.master_weights_dtype]
    stored = load_model(run.job, name) if options.pretrained else _random_model(run)
    if not run.job.sharded or options.trust_remote_code or stored.dtype == dtype:
        yield _ready_to_train(run, stored, dtype)
        return

    converted = run.folder.root / _CONVERTED
    # With a folder in an object store, each machine has a local mirror of its own.
    is_writer = (dist.get_local_rank() if run.folder.storage.is_remote else collectives.rank()) == 0
    collectives.together(lambda: save_model(converted, stored, run.data.tokenizer, dtype) if is_writer else None)
    stored.to("meta")  # Unmaps the files.
    model = load_model(run.job, converted)
    model.name_or_path = stored.name_or_path  # An adapter names its base.
    yield _ready_to_train(run, model, dtype)
    collectives.gather(None)  # Waits until every rank has its shard.
    if is_writer:
        files.remove(converted)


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


def _ready_to_train(run: Run, model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    device = (
        torch.device("cpu") if run.job.fsdp_to_wrap_with else run.runtime.device
    )  # FSDP moves only each rank's shard.
    convert(model.parameters(), device, dtype)
    setattr(model.config, stack.DTYPE, dtype)
    if run.data.has_chats:
        stopping.stop_at(model, run.data.closing_tokens)
        if run.config.model.adapters:
            stopping.warn_if_lora_cannot_stop(model, run.data.tokenizer)
    if run.config.model.adapters:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(run.config.seed)  # The same on every rank.
            lora.inject(model, {**run.config.model.adapters, "revision": run.job.commit_of(str(model.name_or_path))})
    return model.train()


def foundry_model(run: Run) -> Any:
    """Return the ComposerModel that `llmfoundry train` would start from, with the same seed.

    That is MPT, or a Hugging Face model with random weights or an altered config.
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

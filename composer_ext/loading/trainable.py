"""The model to train: loaded from a Hugging Face folder, or built by llm-foundry."""

import copy
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from composer.utils import reproducibility
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from composer_ext.checkpoint import reader
from composer_ext.config.components import building
from composer_ext.config.job import Job
from composer_ext.loading import stopping
from composer_ext.loading.data import Data
from composer_ext.loading.models import LoadOptions, load_model, read_model
from composer_ext.models import hub, token_rows
from composer_ext.models.families import FAMILIES
from composer_ext.objectives.causal_lm import metadata_of
from composer_ext.parallel.runtime import Runtime
from composer_ext.planning import timing
from composer_ext.planning.model_spec import ModelSpec
from composer_ext.planning.plan import Plan
from composer_ext.tensors.dtypes import DTYPES

log = logging.getLogger(__name__)

_WORTH_COMPILING = 20 * 60  # Seconds of computing, at the planner's rates. Compiling takes about a minute.


def rows_to_train(job: Job, data: Data) -> list[int]:
    """Return the tokens whose rows are trained beside the adapters. A checkpoint to start from has its own."""
    if not (job.config.model.adapters and data.has_chats):
        return []
    if job.config.load_path:
        state = reader.read(reader.locate(job.config.load_path))["state"]
        settings = json.loads(state.get("integrations", {}).get("huggingface", {}).get("lora") or "{}")
        return next(iter((settings.get(token_rows.SETTING) or {}).values()), [])
    tokens = stopping.unlearned_tokens(read_model(job, job.config.source), data.tokenizer, data.closers)
    if tokens:
        names = " ".join(data.tokenizer.convert_ids_to_tokens(tokens))
        log.info("This model never learned to close an answer, so the rows of %s are trained too.", names)
    return tokens


def compile_options(plan: Plan, data: Data, name: str) -> dict[str, Any] | None:
    """Return those for the blocks of the student or of its teacher, or None if they are not to be compiled."""
    job, options = plan.job, plan.job.config.compile_config
    if options == "auto":  # Routing, recurrence and gates break the graphs.
        family = FAMILIES.get(ModelSpec.of(job, name).config.get_text_config().model_type)
        is_plain = family is not None and not (family.experts or family.is_recurrent)
        has_gates = job.pruning is not None and job.pruning.method.learned
        seconds = job.seconds or timing.computing_seconds(
            plan.estimate.work, data.tokens_to_train() / job.world_size, job.recomputes
        )
        options = {} if is_plain and not has_gates and seconds >= _WORTH_COMPILING else False
    return None if options is False else {"dynamic": data.has_chats or None, **options}


def trainable_model(
    plan: Plan, runtime: Runtime, data: Data, name: str | Path, rows: Sequence[int] = ()
) -> PreTrainedModel:
    """`rows` are those of `rows_to_train`."""
    job = plan.job
    weights: Any = "sharded" if job.sharded else "offloaded" if job.streams_weights else "whole"
    in_4_bits = job.config.model.load_in_4bit
    options = LoadOptions(
        weights="4 bits" if in_4_bits else weights,
        # FSDP moves what it wraps.
        device=torch.device("cpu") if job.fsdp_to_wrap_with and not in_4_bits else runtime.device,
        dtype=DTYPES[job.config.model.master_weights_dtype],
        trainable=True,
        offload_folder=plan.offload_folder,
        token_rows=tuple(rows),
        compute_dtype=None if runtime.precision == "fp32" else runtime.dtype,
        compile_options=compile_options(plan, data, job.config.source),
    )
    model = load_model(job, name, options)
    if data.has_chats:
        stopping.stop_at(model, data.closing_tokens)
    return model


def foundry_model(job: Job, runtime: Runtime, tokenizer: PreTrainedTokenizerBase) -> Any:
    """Return the ComposerModel that `llmfoundry train` would start from, with the same seed.

    That is MPT, or a Hugging Face model with random weights.
    """
    from llmfoundry.utils.builders import build_composer_model
    from llmfoundry.utils.config_utils import process_init_device

    config, options = job.config, job.config.model
    arguments = copy.deepcopy(options.foundry_arguments)
    commit = job.commit_of(config.source)
    if commit is not None and (options.pretrained or not options.trust_remote_code):  # It takes no revision.
        arguments["pretrained_model_name_or_path"] = str(hub.config_file(config.source, revision=commit).parent)
    # Weights made on the meta device are drawn shard by shard, which only FSDP on GPUs does.
    deferred = options.init_device == "meta" and job.sharded and runtime.device.type == "cuda"
    arguments["init_device"] = "meta" if deferred else "cpu"
    reproducibility.seed_all(config.seed)
    with building("model"):
        context = process_init_device(arguments, job.fsdp_to_wrap_with)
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

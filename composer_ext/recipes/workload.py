"""Describe a job to the memory estimate, from its model's config alone."""

import copy
import inspect
import math
import os
from dataclasses import asdict
from typing import Any

import torch

from composer_ext.config.checks import Job
from composer_ext.config.schema import Config
from composer_ext.errors import ConfigError, first_line, suggest
from composer_ext.models import hub
from composer_ext.parallel.shim import save_format
from composer_ext.planning import trace
from composer_ext.planning.estimate import Cutting, Workload
from composer_ext.tensors.dtypes import DTYPES

_ALTERED_LOGITS = ("final_logit_softcapping", "logit_scale", "logits_scaling")  # Such logits are computed whole.
_MOMENTS = {"no_op": 0, "decoupled_adamw": 2}  # For each weight. The other built-in optimizers have one.


def workload(job: Job, on_gpu: bool, precision: str, rows: int) -> Workload:
    """`rows` is the size of a microbatch."""
    config, fsdp = job.config, job.fsdp_config or {}
    weights = DTYPES[config.model.master_weights_dtype]
    compute = weights if precision == "fp32" else DTYPES[precision]
    source = trained = blueprint(config)
    cutting = None
    if job.source is not None and config.prune and config.prune.method != "shear":
        shape = max(job.targets, key=lambda shape: job.source.resized(shape).parameters if job.source else 0)
        trained = source._replace(config=type(source.config).from_dict({**source.config.to_dict(), **asdict(shape)}))
        refits = config.prune.refit and config.prune.method == "activation"
        tokens = config.prune.calibration_sequences * config.max_seq_len // (1 if refits else 4)
        stored = (source.config.torch_dtype or torch.float32).itemsize
        cutting = Cutting(trace.sizes(source), stored, tokens, shape.intermediate_size * refits)
    trained = trained._replace(adapters=config.model.adapters)

    strategy = fsdp.get("sharding_strategy", "FULL_SHARD") if fsdp else None
    replicas = fsdp.get("data_parallel_replicate_degree") or 1
    shards = job.world_size // replicas if replicas > 0 else fsdp["data_parallel_shard_degree"]
    microbatch = (rows * (2 if config.spin else 1), config.max_seq_len)
    saves, rounds = _saves(config), config.spin.rounds if config.spin else 1
    activations = trace.activations(trained, microbatch, weights, compute, job.recomputes)
    if job.source is not None and cutting is None:  # Each gate keeps what it multiplies.
        shape = job.source.shape
        gated = math.prod(microbatch) * (shape.intermediate_size + 4 * shape.hidden_size) * weights.itemsize
        activations = activations._replace(
            kept=activations.kept + gated * (1 if job.recomputes else shape.num_hidden_layers)
        )
    keep = config.save_num_checkpoints_to_keep
    return Workload(
        model=trace.sizes(trained),
        activations=activations,
        tokens=math.prod(microbatch),
        whole_logits=bool(config.model.foundry_arguments)
        or any(getattr(source.config, key, None) for key in _ALTERED_LOGITS),
        accumulates=rows < job.rank_batch_size,
        on_gpu=on_gpu,
        weight_bytes=weights.itemsize,
        compute_bytes=compute.itemsize,
        state_bytes=_state_bytes(config.optimizer, weights),
        ranks=job.world_size,
        ranks_here=ranks_here(job),
        ranks_on_disk=ranks_here(job) if config.memory.offload_folder else job.world_size,
        strategy=strategy,
        shards=shards if job.sharded else 1,
        fsdp_offload=bool(fsdp.get("cpu_offload")),
        offload=config.memory.offload,
        teacher=trace.sizes(blueprint(config, config.teacher)) if config.teacher else None,
        cutting=cutting,
        generation_tokens=config.spin.generation_batch_size * config.max_seq_len if config.spin else 0,
        # With no room to gather, the saver takes another format. So a host need not have that room.
        gathers_to_save=save_format(job.fsdp.config) == "full" and (not on_gpu or fsdp.get("fallback") == "error"),
        background_save=config.memory.saves_in_background and fsdp.get("offload_to_cpu") is not False,
        saves_midway=saves > 1,
        checkpoints=(saves if keep < 0 else min(saves, keep + 1)) * rounds,
        exports=rounds + bool(config.prune or config.spin),
    )


def ranks_here(job: Job) -> int:
    """Return the ranks on one machine. Without a launcher to say, that is up to 8."""
    return min(job.world_size, int(os.environ.get("LOCAL_WORLD_SIZE", 8)))


def blueprint(config: Config, name: str | None = None) -> trace.Blueprint:
    options = config.model.loading_options
    if config.model.is_mpt:
        return _mpt(config.model.foundry_arguments)
    described = hub.load_config(name or config.source, options["trust_remote_code"])
    described.update(
        {key: value for key, value in (config.model.config_overrides or {}).items() if not isinstance(value, dict)}
    )
    # A trace runs on the CPU, where SDPA takes what flash attention takes on a GPU.
    attention = "sdpa" if options["attn_implementation"] == "flash_attention_2" else options["attn_implementation"]
    return trace.Blueprint(described, {**options, "attn_implementation": attention})


def _mpt(arguments: dict[str, Any]) -> trace.Blueprint:
    from llmfoundry.models.mpt import ComposerMPTCausalLM, MPTConfig, MPTForCausalLM

    known = {*inspect.signature(MPTConfig).parameters, *inspect.signature(ComposerMPTCausalLM).parameters}
    for key in arguments.keys() - known:  # MPT would accept it, and ignore it.
        raise ConfigError(f"model.{key}: unknown key. {suggest(key, known - {'kwargs', 'tokenizer'})}")
    try:
        return trace.Blueprint(
            MPTConfig(**copy.deepcopy(arguments), init_device="meta"), {}, model_class=MPTForCausalLM
        )
    except (ValueError, TypeError, NotImplementedError, ImportError) as error:
        raise ConfigError(f"model: {first_line(error)}") from error


def _state_bytes(optimizer: dict[str, Any], weights: torch.dtype) -> int:
    extras = sum(bool(optimizer.get(key)) for key in ("amsgrad", "momentum", "centered"))
    dtype = DTYPES.get(optimizer.get("momentum_dtype", ""), weights)
    return (_MOMENTS.get(optimizer["name"], 1) + extras) * dtype.itemsize


def _saves(config: Config) -> int:
    """Return how many saves a run makes, or 2 if that cannot be known without its data."""
    if config.max_duration.endswith("ba") and config.save_interval.endswith("ba"):
        return math.ceil(int(config.max_duration[:-2]) / int(config.save_interval[:-2]))
    return 2

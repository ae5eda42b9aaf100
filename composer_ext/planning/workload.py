"""Describe a job to the memory estimate, without loading any weights."""

import math
import os
from typing import Any

import torch

from composer_ext import stack
from composer_ext.config.job import Job, Pruning
from composer_ext.config.schema import Config
from composer_ext.parallel.shim import save_format
from composer_ext.planning import trace
from composer_ext.planning.blueprint import Blueprint
from composer_ext.planning.estimate import Cutting, Workload
from composer_ext.tensors.dtypes import DTYPES

_ALTERED_LOGITS = ("final_logit_softcapping", "logit_scale", "logits_scaling")  # Such logits are computed whole.
_MOMENTS = {"no_op": 0, "decoupled_adamw": 2}  # For each weight. The other built-in optimizers have one.


def workload(job: Job, on_gpu: bool, precision: str, microbatch_size: int) -> Workload:
    config, pruning, fsdp = job.config, job.pruning, job.fsdp_to_wrap_with or {}
    weights_dtype = DTYPES[config.model.master_weights_dtype]
    compute_dtype = weights_dtype if precision == "fp32" else DTYPES[precision]
    sequences = microbatch_size * job.recipe.sequences_per_sample
    tokens = sequences * config.max_seq_len

    source = Blueprint.of(job)
    in_training = source.with_adapters(config.model.adapters)
    cutting = None
    gate_bytes = 0
    if pruning is not None:
        largest = max(pruning.targets, key=lambda shape: pruning.source.resized(shape).parameters)
        cutting = _cutting(pruning, source, largest.intermediate_size, config.max_seq_len)
        if pruning.method.learned:
            gate_bytes = _gated_values_per_token(pruning, job.recomputes) * tokens * weights_dtype.itemsize
        else:
            in_training = source.resized(largest)
    activations = trace.activations(
        in_training, (sequences, config.max_seq_len), weights_dtype, compute_dtype, job.recomputes
    )

    alters_logits = any(getattr(source.config, key, None) for key in _ALTERED_LOGITS)
    # With no room to gather, the saver takes another format. So a GPU's host need not have that room.
    must_gather = not on_gpu or fsdp.get("fallback") == "error"
    saves, keep = _saves(config), config.save_num_checkpoints_to_keep
    checkpoints_per_round = saves if keep < 0 else min(saves, keep + 1)
    return Workload(
        model=trace.sizes(in_training),
        activations=activations._replace(kept=activations.kept + gate_bytes),
        tokens=tokens,
        whole_logits=alters_logits or job.built_by_foundry,
        accumulates=microbatch_size < job.rank_batch_size,
        on_gpu=on_gpu,
        weight_bytes=weights_dtype.itemsize,
        compute_bytes=compute_dtype.itemsize,
        state_bytes=_state_bytes(config.optimizer, weights_dtype),
        ranks=job.world_size,
        ranks_per_machine=ranks_per_machine(job),
        ranks_per_disk=ranks_per_machine(job) if config.memory.offload_folder else job.world_size,
        strategy=fsdp.get("sharding_strategy", "FULL_SHARD") if fsdp else None,
        shards=_shard_degree(job),
        fsdp_offload=bool(fsdp.get("cpu_offload")),
        offload=config.memory.offload,
        teacher=trace.sizes(Blueprint.of(job, config.teacher)) if config.teacher else None,
        cutting=cutting,
        generation_tokens=job.generation_batch_size * config.max_seq_len,
        gathers_to_save=save_format(job.fsdp.config) == "full" and must_gather,
        background_save=config.memory.saves_in_background and fsdp.get("offload_to_cpu") is not False,
        saves_midway=saves > 1,
        checkpoints=checkpoints_per_round * job.rounds,
        exports=job.rounds + job.recipe.extra_exports,
    )


def ranks_per_machine(job: Job) -> int:
    """Without a launcher to say, a machine is taken to have up to 8."""
    return min(job.world_size, int(os.environ.get("LOCAL_WORLD_SIZE", 8)))


def _cutting(pruning: Pruning, source: Blueprint, neurons: int, sequence_length: int) -> Cutting:
    refits = pruning.settings.refit and pruning.method.refits
    tokens = pruning.settings.calibration_sequences * sequence_length
    return Cutting(
        source=trace.sizes(source),
        result_weights=max(pruning.source.resized(shape).parameters for shape in pruning.targets),
        mlp_weights=3 * neurons * pruning.source.shape.hidden_size if refits else 0,
        stored_bytes=(getattr(source.config, stack.DTYPE) or torch.float32).itemsize,
        calibration_tokens=tokens if refits else tokens // 4,  # Ranking alone reads a quarter of them.
        widest_input=neurons if refits else 0,
    )


def _gated_values_per_token(pruning: Pruning, recomputes: bool) -> int:
    """Each gate keeps what it multiplies for the backward pass."""
    shape = pruning.source.shape
    layers_at_once = 1 if recomputes else shape.num_hidden_layers
    return layers_at_once * (shape.intermediate_size + 4 * shape.hidden_size)


def _shard_degree(job: Job) -> int:
    if not job.sharded:
        return 1
    fsdp = job.fsdp_to_wrap_with or {}
    replicas = fsdp.get("data_parallel_replicate_degree") or 1
    return fsdp["data_parallel_shard_degree"] if replicas == -1 else job.world_size // replicas


def _state_bytes(optimizer: dict[str, Any], weights_dtype: torch.dtype) -> int:
    """Return the optimizer's state for each weight."""
    extras = [key for key in ("amsgrad", "momentum", "centered") if optimizer.get(key)]
    dtype = DTYPES.get(optimizer.get("momentum_dtype", ""), weights_dtype)
    return (_MOMENTS.get(optimizer["name"], 1) + len(extras)) * dtype.itemsize


def _saves(config: Config) -> int:
    """Return how many saves a run makes, or 2 if that cannot be known without its data."""
    if config.max_duration.endswith("ba") and config.save_interval.endswith("ba"):
        return math.ceil(int(config.max_duration.removesuffix("ba")) / int(config.save_interval.removesuffix("ba")))
    return 2

"""Describe a job to the memory estimate, without loading any weights."""

import math
import os
import string
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from composer_ext import machine, stack
from composer_ext.calibration.text import BATCH_TOKENS
from composer_ext.config.job import Job, Pruning
from composer_ext.config.schema import Config
from composer_ext.memory import four_bits
from composer_ext.models import quantized
from composer_ext.models.architecture import Architecture
from composer_ext.parallel.shim import save_format
from composer_ext.planning import trace
from composer_ext.planning.model_spec import ModelSpec
from composer_ext.planning.trace import Activations, Sizes
from composer_ext.pruning.refit.model import can_help
from composer_ext.tensors.dtypes import DTYPES

_MOMENTS = {"no_op": 0, "decoupled_adamw": 2}  # For each weight. The other built-in optimizers have one.


class Frozen(NamedTuple):
    """A model that only runs forward."""

    role: str  # Its item in the plan.
    sizes: Sizes
    stored_bytes: int  # For each weight in its files.

    @property
    def on_host(self) -> int:
        """The bytes that cannot stay in its files."""
        return self.sizes.copied * self.stored_bytes


class Cutting(NamedTuple):
    """The largest that any candidate needs, in elements."""

    source: Frozen
    layer: int  # Of the cut model.
    head: int  # Of the cut model, if it is not the source's.
    mlp: int  # The weights that take gradient steps.
    widest_input: int  # Of the projections that are refitted.
    held: int  # Activations of all calibration text.
    working: int  # Those within a layer, for one batch.


@dataclass(frozen=True)
class Workload:
    model: Sizes
    activations: Activations
    tokens: int  # In a microbatch.
    whole_logits: bool  # The loss cannot take them a few rows at a time.
    accumulates: bool  # A step has several microbatches.
    on_gpu: bool
    weight_bytes: int  # For each stored weight, and for each gradient.
    compute_bytes: int  # For each value in the forward pass.
    state_bytes: int  # Of optimizer state, for each trained weight.
    ranks: int = 1
    ranks_per_machine: int = 1
    ranks_per_disk: int = 1  # Those whose scratch files share one.
    strategy: str | None = None  # FSDP's, if it wraps the model.
    shards: int = 1
    fsdp_offload: bool = False
    offload: str = "none"
    offloads_frozen: bool = False  # `memory.offload_weights`, as it applies to models that only run forward.
    streams_weights: bool = False  # The same for the model in training, unless FSDP does it.
    trains: bool = True
    teacher: Frozen | None = None
    stores_teacher: bool = False
    measured: tuple[Frozen, ...] = ()  # Each is loaded alone.
    eval_tokens: int = 0  # At once.
    cutting: Cutting | None = None
    calibration_place: Literal["device", "host", "disk"] = "device"
    generation_tokens: int = 0
    shards_reference: bool = False
    gathers_to_save: bool = False
    background_save: bool = True
    saves_midway: bool = True
    checkpoints: int = 2  # On disk at once.
    exports: int = 1  # Models on disk, each taken to be as large as the weights.
    microbatches: int = 1  # In a step, on one rank.
    copied_to_load: int = 0  # Bytes on the host, until the model in training is in its place.
    steps: int | None = None  # If that is known without the data.
    step_tokens: int = 0  # On one rank.
    recomputes: bool = False
    in_4_bits: bool = False
    widest_to_round: int = 0  # The inputs of a projection, if an export takes GPTQ.

    @property
    def held_bytes(self) -> int:
        """Of the model in training, on one rank."""
        model = self.model
        if not self.in_4_bits:
            return model.weights * self.weight_bytes // self.shards
        quantized = int((model.weights - model.outside - model.trained) * four_bits.BYTES_PER_WEIGHT)
        return quantized + model.outside * self.compute_bytes + model.trained * self.weight_bytes // self.shards

    @property
    def parameters(self) -> int:
        """Those that FSDP shards and checkpoints hold."""
        return self.model.trained if self.in_4_bits else self.model.weights


def workload(job: Job, on_gpu: bool, precision: str, microbatch_size: int, traced: bool = True) -> Workload:
    """Unless `traced`, it leaves out the activations, which take long to find."""
    config, pruning, fsdp = job.config, job.pruning, job.fsdp_to_wrap_with or {}
    weights_dtype = DTYPES[config.model.master_weights_dtype]
    compute_dtype = weights_dtype if precision == "fp32" else DTYPES[precision]
    sequences = microbatch_size * job.recipe.sequences_per_sample
    tokens = sequences * job.sample_length

    def frozen(role: str, name: str) -> Frozen:
        spec = ModelSpec.of(job, name)
        return Frozen(role, trace.sizes(spec), _stored_bytes(spec.config))

    measured = [frozen("reference", name) for name in config.reference_models]
    answers = job.longest_sample and config.eval_answers and not config.model.foundry_arguments
    if pruning is not None or config.model.load_in_4bit or answers:  # It, and then the result.
        measured.append(frozen("source", config.source))
    source = ModelSpec.of(job)
    in_training = source.with_adapters(config.model.adapters)
    cutting = None
    gate_bytes = 0
    if pruning is not None:
        largest = max(pruning.targets, key=lambda shape: pruning.source.resized(shape).parameters)
        cutting = _cutting(pruning, measured[-1], job.calibration_sequences, config.max_seq_len)
        if pruning.method.learned:
            gate_bytes = _gated_values_per_token(pruning, job.recomputes) * tokens * weights_dtype.itemsize
        else:
            in_training = source.resized(largest)
    attention: trace.Attention = "cpu"
    if on_gpu:  # Before `sm_80`, no fused kernel takes bfloat16.
        attention = "whole" if compute_dtype == torch.bfloat16 and not machine.has_bfloat16(on_gpu=True) else "fused"
    settings = weights_dtype, compute_dtype, job.recomputes, job.recipe.has_dropout, attention
    activations = Activations(0, 0)
    if traced:
        activations = trace.activations(in_training, (sequences, job.sample_length), *settings)

    # With no room to gather, the saver takes another format. So a GPU's host need not have that room.
    must_gather = not on_gpu or fsdp.get("fallback") == "error"
    saves, keep = _saves(config), config.save_num_checkpoints_to_keep
    checkpoints_per_round = saves if keep < 0 else min(saves, keep + 1)
    return Workload(
        model=trace.sizes(in_training),
        activations=activations._replace(kept=activations.kept + gate_bytes),
        tokens=tokens,
        whole_logits=job.built_by_foundry,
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
        offloads_frozen=config.offloads_frozen,
        streams_weights=job.streams_weights,
        trains=config.trains,
        teacher=frozen("teacher", config.teacher) if config.teacher else None,
        stores_teacher=config.stores_teacher,
        measured=tuple(measured),
        eval_tokens=min(config.device_eval_batch_size, config.eval_sequences) * job.sample_length,
        cutting=cutting,
        # Scoring pairs, with no cache, takes less than generating as many tokens.
        generation_tokens=max(job.generation_batch_size, job.recipe.has_rounds) * job.sample_length,
        gathers_to_save=save_format(job.fsdp.config) == "full" and must_gather,
        background_save=config.memory.saves_in_background and fsdp.get("offload_to_cpu") is not False,
        saves_midway=saves > 1,
        checkpoints=checkpoints_per_round * job.rounds,
        exports=job.rounds + job.recipe.extra_exports + len(job.formats),
        microbatches=math.ceil(job.rank_batch_size / microbatch_size),
        copied_to_load=trace.sizes(in_training).copied
        * (weights_dtype.itemsize if pruning else _stored_bytes(source.config)),
        steps=_steps(config),
        step_tokens=job.rank_batch_size * job.recipe.sequences_per_sample * job.sample_length,
        recomputes=job.recomputes,
        in_4_bits=config.model.load_in_4bit,
        widest_to_round=_widest_input(source) if any(each.name in ("q4_0", "w4a16") for each in job.formats) else 0,
    )


def _widest_input(model: ModelSpec) -> int:
    architecture = Architecture.if_known(model.config.to_dict())
    return max(architecture.shape.intermediate_size, architecture.shape.hidden_size) if architecture else 0


def _stored_bytes(config: Any) -> int:
    named = getattr(config, stack.DTYPE, None) or getattr(config.get_text_config(), stack.DTYPE, None)
    return 2 if quantized.method_of(config.to_dict()) else (named or torch.float32).itemsize


def ranks_per_machine(job: Job) -> int:
    """Without a launcher to say, a machine is taken to have up to 8."""
    return min(job.world_size, int(os.environ.get("LOCAL_WORLD_SIZE", 8)))


def _cutting(pruning: Pruning, source: Frozen, sequences: int, sequence_length: int) -> Cutting:
    family, shape = pruning.source.family, pruning.source.shape
    refits_in_full = pruning.settings.refit and pruning.method.refits
    refits_in_full = refits_in_full and any(can_help(shape, target) for target in pruning.targets)
    refits = refits_in_full or len(pruning.targets) > 1
    hidden, neurons, experts = (
        max(getattr(target, axis) for target in pruning.targets)
        for axis in ("hidden_size", "intermediate_size", "num_experts")
    )
    narrower = max((each.hidden_size for each in pruning.targets if each.hidden_size < shape.hidden_size), default=0)
    rows_per_neuron = len(family.mlp.inputs) * family.mlp.rows_per_neuron + 1
    mlp = rows_per_neuron * experts * neurons * hidden
    source_mlp = rows_per_neuron * shape.num_experts * shape.intermediate_size * shape.hidden_size

    tokens = sequences * sequence_length
    # Three sets of the source's hidden states and four of the cut model's, and sublayers' inputs and outputs if needed.
    sets = 7 + 2 * bool(narrower) + 3 * bool(family.mlp.post_norm)
    held = tokens * (sets * shape.hidden_size + (hidden if family.experts else neurons))
    if not refits_in_full:  # A search ends with three cut models on half of the text. Ranking reads less.
        held = held * 2 // 3 if len(pruning.targets) > 1 else tokens * 2 * shape.hidden_size
    return Cutting(
        source,
        layer=max(source.sizes.block - source_mlp, 0) + mlp if refits else 0,
        head=source.sizes.head // shape.hidden_size * narrower if refits else 0,
        mlp=mlp if refits_in_full and not family.experts else 0,
        widest_input=max(neurons, shape.num_attention_heads * shape.head_dim) if refits else 0,
        held=held,
        working=min(tokens, max(sequence_length, BATCH_TOKENS))
        * (4 * shape.intermediate_size + 12 * shape.hidden_size),
    )


def _gated_values_per_token(pruning: Pruning, recomputes: bool) -> int:
    """Each gate keeps what it multiplies for the backward pass."""
    shape = pruning.source.shape
    layers_at_once = 1 if recomputes else shape.num_hidden_layers
    return layers_at_once * (pruning.source.experts_per_token * shape.intermediate_size + 4 * shape.hidden_size)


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


def _steps(config: Config) -> int | None:
    unit, batch = config.max_duration.lstrip(string.digits), config.global_train_batch_size
    per_step = {"ba": 1, "sp": batch, "tok": batch * config.max_seq_len}.get(unit)
    return None if per_step is None else math.ceil(int(config.max_duration.removesuffix(unit)) / per_step)


def _saves(config: Config) -> int:
    """Return how many saves a run makes, or 2 if that cannot be known without its data."""
    if config.max_duration.endswith("ba") and config.save_interval.endswith("ba"):
        return math.ceil(int(config.max_duration.removesuffix("ba")) / int(config.save_interval.removesuffix("ba")))
    return 2

"""Add up what one rank holds at each of the moments when its memory can peak. All figures are bytes."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from composer_ext.memory import loss, offload, store
from composer_ext.planning.trace import Activations, Sizes

# Measured: Python with torch, Composer and llm-foundry, of which the last takes 85 MiB; and what a real model adds, in
# its tokenizer and in kernels.
_LIBRARIES, _KERNELS = 975 << 20, 225 << 20
_KERNEL_BYTES_PER_WEIGHT = 8  # A tiny model adds less. Measured roughly.
_GENERATION_STATES = 20  # Hidden states' worth that one layer holds while it reads a prompt. An allowance.
_CUDA_ON_DEVICE, _CUDA_ON_HOST = 1 << 29, 1 << 30  # Allowances, not measured.
_HEAP_SLACK = 0.15  # Of the activations: what an allocator holds beyond what is in use.


class Cutting(NamedTuple):
    source: Sizes
    result_weights: int
    mlp_weights: int  # Of one layer, if it is refitted.
    stored_bytes: int  # Bytes for each of the source's weights in its files.
    calibration_tokens: int
    widest_input: int  # Of the projections that are refitted.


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
    teacher: Sizes | None = None
    cutting: Cutting | None = None
    generation_tokens: int = 0
    gathers_to_save: bool = False
    background_save: bool = True
    saves_midway: bool = True
    checkpoints: int = 2  # On disk at once.
    exports: int = 1  # Hugging Face folders.


@dataclass
class Moment:
    """What is in each place at one time, by item."""

    phase: str
    device: Counter[str] = field(default_factory=Counter)
    host: Counter[str] = field(default_factory=Counter)


class Estimate:
    """On a CPU the device is the host, and all is counted under `host`."""

    def __init__(self, work: Workload) -> None:
        self.on_gpu = work.on_gpu
        self.places = ("device", "host") if work.on_gpu else ("host",)
        self.compute_place = self.places[0]
        self.moments = _Moments(work).all()
        if not work.on_gpu:
            self.moments = [Moment(moment.phase, host=moment.host + moment.device) for moment in self.moments]
        self.largest_allocation = 2 * work.model.head * work.weight_bytes  # At once, outside any block.
        self.disk = _disk(work)

    def peak(self, place: str, phase: str | None = None) -> int:
        return self.items(place, phase).total()

    def items(self, place: str, phase: str | None = None) -> Counter[str]:
        """Return the items in `device` or `host` when it is fullest, during one phase or the whole run."""
        found = [getattr(moment, place) for moment in self.moments if phase in (None, moment.phase)]
        return _without_zeros(max(found, key=Counter.total))

    @property
    def phases(self) -> list[str]:
        return list(dict.fromkeys(moment.phase for moment in self.moments))


def _without_zeros(sizes: Counter[str]) -> Counter[str]:
    return Counter({item: size for item, size in sizes.items() if size > 0})


def _disk(work: Workload) -> Counter[str]:
    weights = work.model.weights * work.weight_bytes
    state = work.model.trained * work.state_bytes
    scratch = 0
    if work.offload == "disk":
        gradients = 0 if work.strategy else work.model.trained * work.weight_bytes  # FSDP keeps its own.
        scratch = (state + gradients) * work.ranks_per_disk // work.shards
    checkpoints = (weights + state) * work.checkpoints
    return _without_zeros(Counter(scratch=scratch, checkpoints=checkpoints, exports=weights * work.exports))


class _Moments:
    """Lists the moments of a run. Each is what lasts from step to step, plus what exists only then."""

    def __init__(self, work: Workload) -> None:
        self.work = work
        model = work.model
        self.weights = model.weights * work.weight_bytes // work.shards
        self.state = model.trained * work.state_bytes // work.shards
        # FSDP makes a gradient for all of a block, frozen weights included.
        self.gradients = (model.weights if work.strategy else model.trained) * work.weight_bytes // work.shards
        # A machine holds mapped files, and what rank 0 gathers, only once. A CPU rank has them resident.
        self.ranks_sharing = work.ranks_per_machine if work.on_gpu else 1
        self.offloads_gradients = work.offload != "none" and not work.strategy
        self.logits_at_once = loss.LOGITS_AT_ONCE["cuda" if work.on_gpu else "cpu"]

    def all(self) -> list[Moment]:
        moments = []
        if self.work.generation_tokens:
            moments.append(self._generating())
        if self.work.cutting:
            moments.append(self._cutting(self.work.cutting))
        return [*moments, self._loading(), *self._training(), self._saving()]

    def _libraries_only(self, phase: str) -> Moment:
        moment = Moment(phase)
        moment.host["libraries"] = _LIBRARIES + min(_KERNELS, _KERNEL_BYTES_PER_WEIGHT * self.work.model.weights)
        if self.work.on_gpu:
            moment.device["libraries"] = _CUDA_ON_DEVICE
            moment.host["libraries"] += _CUDA_ON_HOST
        return moment

    def _frozen_model(self, model: Sizes) -> int:
        """Its blocks are sharded over all ranks if the run shards, and two of them are gathered at a time."""
        weights = model.weights
        if self.work.shards > 1:
            weights = model.outside + (model.weights - model.outside) // self.work.ranks + 2 * model.block
        return weights * self.work.compute_bytes

    def _in_training(self, phase: str, has_gradients: bool, **on_device: int) -> Moment:
        """Return all that lasts from step to step, with more items `on_device`."""
        work = self.work
        moment = self._libraries_only(phase)
        with_weights = moment.host if work.fsdp_offload else moment.device
        with_weights["weights"] += self.weights
        if work.offload == "none":
            with_weights["optimizer"] += self.state
        elif work.offload == "cpu":
            moment.host["optimizer"] += self.state

        if not self.offloads_gradients:
            copies = 1 if has_gradients else 0
            if work.ranks > 1 and not work.strategy:  # DDP reduces a copy.
                copies += 1
            if work.fsdp_offload and work.accumulates:  # The earlier microbatches' sum.
                copies += 1
            with_weights["gradients"] += copies * self.gradients
        elif work.offload == "cpu":
            moment.host["gradients"] += self.gradients

        if work.teacher:
            moment.device["teacher"] += self._frozen_model(work.teacher)
        if work.background_save and (work.saves_midway or phase == "saving"):
            moment.host["save buffers"] += self.weights + self.state
        moment.device.update(on_device)
        return moment

    def _loading(self) -> Moment:
        work = self.work
        moment = self._libraries_only("loading")
        moment.device["weights"] += self.weights
        if work.teacher:
            moment.device["teacher"] += self._frozen_model(work.teacher)
        mapped = work.model.weights if work.strategy else work.model.head
        moment.host["buffers"] += mapped * work.weight_bytes // self.ranks_sharing
        return moment

    def _training(self) -> list[Moment]:
        work, model = self.work, self.work.model
        kept = int(work.activations.kept * (1 + _HEAP_SLACK))
        working = int(work.activations.working * (1 + _HEAP_SLACK))
        gathered = self._gathered_by_fsdp()
        kept += self._weights_kept_for_backward()
        buffers = gathered + (store.IN_FLIGHT + store.RUN if self.offloads_gradients else 0)

        head_gradient = model.head * work.weight_bytes if model.trained == model.weights else 0
        waiting_gradient = head_gradient if model.tied else 0  # A tied head's waits for the embedding's.
        embedding_gradients = waiting_gradient
        if work.accumulates or self.offloads_gradients:  # The new gradient exists beside the sum that it joins.
            embedding_gradients += head_gradient
        if work.strategy:  # FSDP copies it into its flat gradient.
            embedding_gradients += head_gradient

        # Offloaded and not sharded, FSDP leaves every gradient on the device until the backward pass ends.
        left_on_device = self.gradients if work.on_gpu and work.fsdp_offload and work.shards == 1 else 0

        moment = partial(self._in_training, "training")
        # Only an earlier microbatch leaves gradients before the backward pass.
        return [
            # At the loss.
            moment(
                has_gradients=work.accumulates,
                activations=kept,
                logits=self._logits(),
                gradients=head_gradient,
                buffers=gathered,
            ),
            # In the last block's backward pass, and then in the first block's.
            moment(
                has_gradients=work.accumulates, activations=kept + working, gradients=head_gradient, buffers=buffers
            ),
            moment(
                has_gradients=True, activations=working, gradients=waiting_gradient + left_on_device, buffers=buffers
            ),
            # In the embedding's backward pass.
            moment(has_gradients=True, gradients=embedding_gradients + left_on_device, buffers=buffers),
            # In the optimizer's step.
            moment(has_gradients=True, buffers=self._step_buffers()),
        ]

    def _logits(self) -> int:
        work, model = self.work, self.work.model
        vocabulary = model.head // model.hidden
        rows = work.tokens if work.whole_logits else min(work.tokens, max(1, self.logits_at_once // vocabulary))
        # Logits, log-probabilities, their gradient and a cast; and three of those again for a teacher.
        float32_copies = 7 if work.teacher else 4
        size = rows * vocabulary * float32_copies * 4
        if work.compute_bytes != work.weight_bytes:  # The output layer is cast for the product.
            size += model.head * work.compute_bytes
        return size

    def _gathered_by_fsdp(self) -> int:
        """Return the whole weights that FSDP holds beside the shards, and one block's whole gradient."""
        work, model = self.work, self.work.model
        if not work.strategy:
            return 0
        casts = work.on_gpu and work.compute_bytes != work.weight_bytes
        weights = 0
        if work.shards > 1 or casts or work.fsdp_offload:
            frees_after_forward = work.strategy not in ("SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2")
            weights = 2 * model.block + model.outside if frees_after_forward else model.weights
        return (weights + model.block) * (work.compute_bytes if casts else work.weight_bytes)

    def _weights_kept_for_backward(self) -> int:
        """Offloaded and not sharded, FSDP never frees a block's copy on the device unless it has cast it."""
        work = self.work
        casts = work.compute_bytes != work.weight_bytes
        return self.weights if work.on_gpu and work.fsdp_offload and work.shards == 1 and not casts else 0

    def _step_buffers(self) -> int:
        work, model = self.work, self.work.model
        size = 0
        has_two_moments = work.state_bytes > 4
        if has_two_moments:  # AdamW makes two temporaries.
            size += 2 * model.largest * work.weight_bytes
        if work.offload != "none":
            size += min(model.trained, model.largest + 2 * offload.BUCKET) * (work.weight_bytes + work.state_bytes)
        return size

    def _saving(self) -> Moment:
        work = self.work
        moment = self._in_training("saving", has_gradients=work.offload == "none")
        moment.host["save buffers"] += work.model.largest * work.weight_bytes
        if work.gathers_to_save and work.shards > 1:
            moment.host["save buffers"] += (self.weights + self.state) * work.shards // self.ranks_sharing
        return moment

    def _cutting(self, cutting: Cutting) -> Moment:
        work, source = self.work, cutting.source
        moment = self._libraries_only("cutting")
        moment.device["teacher"] += self._frozen_model(source)
        moment.host["buffers"] += source.weights * cutting.stored_bytes // self.ranks_sharing
        moment.host["weights"] += cutting.result_weights * max(cutting.stored_bytes, work.compute_bytes)
        # The refit holds seven versions of the hidden states, one projection's inputs, and three float64 matrices.
        values = cutting.calibration_tokens // work.ranks * (7 * source.hidden + cutting.widest_input)
        moment.device["activations"] += values * work.compute_bytes + 3 * 8 * cutting.widest_input**2
        moment.device["optimizer"] += 4 * 4 * cutting.mlp_weights  # A float32 copy, its gradient and Adam's state.
        moment.device["logits"] += 3 * 4 * self.logits_at_once
        return moment

    def _generating(self) -> Moment:
        work, model = self.work, self.work.model
        moment = self._libraries_only("generating")
        in_blocks = model.weights - model.outside
        moment.device["weights"] += in_blocks * work.compute_bytes + model.outside * work.weight_bytes
        values_per_token = model.cache_per_token + _GENERATION_STATES * model.hidden
        moment.device["activations"] += work.generation_tokens * values_per_token * work.compute_bytes
        return moment

"""Add up what one rank holds at each of the moments when its memory can peak. All figures are bytes."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from composer_ext.calibration.text import ROWS_OF_LOGITS
from composer_ext.memory import loss, offload, store
from composer_ext.planning.trace import Sizes
from composer_ext.planning.workload import Cutting, Frozen, Workload
from composer_ext.quantization import gptq

# Measured: Python with torch, Composer and llm-foundry, of which the last takes 85 MiB; and what a real model adds, in
# its tokenizer and in kernels.
_LIBRARIES, _KERNELS = 975 << 20, 225 << 20
_KERNEL_BYTES_PER_WEIGHT = 8  # A tiny model adds less. Measured roughly.
_FORWARD_STATES = 20  # Hidden states' worth that one layer holds in a forward pass alone. An allowance.
_CUDA_ON_DEVICE, _CUDA_ON_HOST = 1 << 29, 1 << 30  # Allowances, not measured.
_LEAST_TO_GENERATE_IN = 64 << 20
_HEAP_SLACK = 0.15  # Of the activations: what an allocator holds beyond what is in use.


@dataclass
class PhaseMemory:
    """What is in each place at one time, by item."""

    phase: str
    device: Counter[str] = field(default_factory=Counter)
    host: Counter[str] = field(default_factory=Counter)


class Estimate:
    """On a CPU the device is the host, and all is counted under `host`."""

    def __init__(self, work: Workload) -> None:
        self.work, self.on_gpu = work, work.on_gpu
        self.places = ("device", "host") if work.on_gpu else ("host",)
        self.compute_place = self.places[0]
        self.by_phase = _Phases(work).all()
        if not work.on_gpu:
            self.by_phase = [PhaseMemory(memory.phase, host=memory.host + memory.device) for memory in self.by_phase]
        self.largest_allocation = 2 * work.model.head * work.weight_bytes  # At once, outside any block.
        self.disk = _disk(work)

    def peak(self, place: str, phase: str | None = None) -> int:
        return self.items(place, phase).total()

    def generation_room(self, ceiling: int) -> int:
        """Return how many tokens any frozen model can hold as it generates, in a place of `ceiling` bytes."""
        work, rooms = self.work, []
        for model in filter(None, (*work.measured, work.teacher)):
            idle = _Phases(work).running("generating", model, tokens=0)
            spare = ceiling - idle.device.total() - (0 if work.on_gpu else idle.host.total())
            per_token = (model.sizes.cache_per_token + _FORWARD_STATES * model.sizes.hidden) * work.compute_bytes
            rooms.append(int(max(spare, _LEAST_TO_GENERATE_IN) / per_token / (1 + _HEAP_SLACK)))
        return min(rooms, default=work.eval_tokens)

    def fullest_phase(self, place: str) -> str:
        return max(self.phases, key=partial(self.peak, place))

    def items(self, place: str, phase: str | None = None) -> Counter[str]:
        """Return the items in `device` or `host` when it is fullest, during one phase or the whole run."""
        found = [getattr(memory, place) for memory in self.by_phase if phase in (None, memory.phase)]
        return _without_zeros(max(found, key=Counter.total))

    @property
    def phases(self) -> list[str]:
        return list(dict.fromkeys(memory.phase for memory in self.by_phase))


def _without_zeros(sizes: Counter[str]) -> Counter[str]:
    return Counter({item: size for item, size in sizes.items() if size > 0})


def _disk(work: Workload) -> Counter[str]:
    weights = work.model.weights * work.weight_bytes
    state = work.model.trained * work.state_bytes
    scratch = 0
    if work.offload == "disk" and work.trains:
        gradients = 0 if work.strategy else work.model.trained * work.weight_bytes  # FSDP keeps its own.
        scratch = (state + gradients + weights * work.streams_weights) * work.ranks_per_disk // work.shards
    if work.cutting and work.calibration_place == "disk":
        scratch = max(scratch, work.cutting.held * work.compute_bytes * work.ranks_per_disk // work.ranks)
    checkpoint = work.parameters * work.weight_bytes + state
    sizes = Counter(scratch=scratch, checkpoints=checkpoint * work.checkpoints, exports=weights * work.exports)
    if work.teacher and work.stores_teacher and work.steps:
        tokens = work.steps * work.step_tokens * work.ranks
        sizes["teacher"] = tokens * work.teacher.sizes.hidden * work.compute_bytes
    return _without_zeros(sizes)


class _Phases:
    """Lists the memory in each phase: what lasts from step to step, plus what exists only then."""

    def __init__(self, work: Workload) -> None:
        self.work = work
        model = work.model
        self.weights = work.held_bytes
        self.saved = work.parameters * work.weight_bytes // work.shards
        self.state = model.trained * work.state_bytes // work.shards
        # FSDP makes a gradient for all of a block, frozen weights included.
        self.gradients = (work.parameters if work.strategy else model.trained) * work.weight_bytes // work.shards
        # A machine holds mapped files, and what rank 0 gathers, only once. A CPU rank has them resident.
        self.ranks_sharing = work.ranks_per_machine if work.on_gpu else 1
        self.offloads_gradients = work.offload != "none" and not work.strategy
        self.logits_at_once = loss.LOGITS_AT_ONCE["cuda" if work.on_gpu else "cpu"]

    def all(self) -> list[PhaseMemory]:
        work = self.work
        phases = [self.running("measuring", model, work.eval_tokens) for model in work.measured]
        if work.generation_tokens:
            phases.append(self._generating())
        if work.cutting:
            phases += self._cutting(work.cutting)
        if work.widest_to_round:
            phases.append(self._quantizing())
        if not work.trains:
            return phases
        if work.teacher and work.stores_teacher:
            phases.append(self.running("precomputing", work.teacher, work.tokens))
        return [*phases, self._loading(), *self._training(), self._saving()]

    def _libraries_only(self, phase: str) -> PhaseMemory:
        memory = PhaseMemory(phase)
        memory.host["libraries"] = _LIBRARIES + min(_KERNELS, _KERNEL_BYTES_PER_WEIGHT * self.work.model.weights)
        if self.work.on_gpu:
            memory.device["libraries"] = _CUDA_ON_DEVICE
            memory.host["libraries"] += _CUDA_ON_HOST
        return memory

    def _streamed(self, model: Sizes, is_converted: bool) -> int:
        """Return how many offloaded weights are in use. A CPU reads a block in place, unless it converts it."""
        return max(model.head, (2 if self.work.on_gpu or is_converted else 1) * model.block)

    def _frozen_model(self, model: Frozen, sharded: bool = True) -> int:
        """Its blocks are sharded over all ranks if the run shards, and two of them are gathered at a time."""
        work, sizes = self.work, model.sizes
        weights = sizes.weights
        if work.offloads_frozen:
            weights = self._streamed(sizes, model.stored_bytes != work.compute_bytes)
        elif work.shards > 1 and sharded:
            weights = sizes.outside + (sizes.weights - sizes.outside) // work.ranks + 2 * sizes.block
        return weights * work.compute_bytes

    def _teacher(self) -> int:
        teacher = self.work.teacher
        if teacher is None:
            return 0
        return teacher.sizes.head * self.work.compute_bytes if self.work.stores_teacher else self._frozen_model(teacher)

    def _place_weights(self, memory: PhaseMemory, in_use: int) -> None:
        """`in_use` are the elements that are on the device, or resident, if the weights are streamed."""
        work = self.work
        if not work.streams_weights:
            (memory.host if work.fsdp_offload else memory.device)["weights"] += self.weights
            return
        if work.offload != "disk":
            memory.host["weights"] += self.weights
        if work.offload == "disk" or work.on_gpu:
            memory.device["weights"] += in_use * work.weight_bytes

    def _in_training(self, phase: str, has_gradients: bool, weights_in_use: int = 0, **on_device: int) -> PhaseMemory:
        """Return all that lasts from step to step, with more items `on_device`."""
        work = self.work
        memory = self._libraries_only(phase)
        with_weights = memory.host if work.fsdp_offload else memory.device
        self._place_weights(memory, weights_in_use)
        if work.offload == "none":
            with_weights["optimizer"] += self.state
        elif work.offload == "cpu":
            memory.host["optimizer"] += self.state

        if not self.offloads_gradients:
            copies = 1 if has_gradients else 0
            if work.ranks > 1 and not work.strategy:  # DDP reduces a copy.
                copies += 1
            if work.fsdp_offload and work.accumulates:  # The earlier microbatches' sum.
                copies += 1
            with_weights["gradients"] += copies * self.gradients
        elif work.offload == "cpu":
            memory.host["gradients"] += self.gradients

        memory.device["teacher"] += self._teacher()
        if work.teacher and work.offloads_frozen and not work.stores_teacher:
            memory.host["teacher"] += work.teacher.on_host
        if work.background_save and (work.saves_midway or phase == "saving"):
            memory.host["save buffers"] += self.saved + self.state
        memory.device.update(on_device)
        return memory

    def _loading(self) -> PhaseMemory:
        work = self.work
        memory = self._libraries_only("loading")
        self._place_weights(memory, in_use=0)
        memory.device["teacher"] += self._teacher()
        mapped = work.model.weights if work.strategy else work.model.head
        if work.in_4_bits:
            mapped = work.model.block
        elif work.shards > 1:  # A block, or all that is outside them, both as it is and flattened.
            mapped = 2 * max(work.model.block, work.model.outside)
        memory.host["buffers"] += max(mapped * work.weight_bytes, work.copied_to_load)
        if work.teacher and work.offloads_frozen and not work.stores_teacher:
            memory.host["teacher"] += work.teacher.on_host
        return memory

    def _training(self) -> list[PhaseMemory]:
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

        memory = partial(self._in_training, "training")
        blocks = model.block * (2 if work.on_gpu else 1)  # One is on its way.
        stepping = memory(has_gradients=True)
        (stepping.host if work.streams_weights else stepping.device)["buffers"] += self._step_buffers()
        # Only an earlier microbatch leaves gradients before the backward pass.
        return [
            # At the loss.
            memory(
                work.accumulates,
                model.head,
                activations=kept,
                logits=self._logits(),
                gradients=head_gradient,
                buffers=gathered,
            ),
            # In the last block's backward pass, and then in the first block's.
            memory(work.accumulates, blocks, activations=kept + working, gradients=head_gradient, buffers=buffers),
            memory(True, blocks, activations=working, gradients=waiting_gradient + left_on_device, buffers=buffers),
            # In the embedding's backward pass.
            memory(has_gradients=True, gradients=embedding_gradients + left_on_device, buffers=buffers),
            stepping,
        ]

    def _logits(self) -> int:
        work, model = self.work, self.work.model
        vocabulary = model.head // model.hidden
        rows = work.tokens if work.whole_logits else min(work.tokens, max(1, self.logits_at_once // vocabulary))
        # Logits, log-probabilities, their gradient and a cast; and three of those again for a teacher.
        float32_copies = 7 if work.teacher else 4
        size = rows * vocabulary * float32_copies * 4
        if work.compute_bytes != work.weight_bytes and not work.in_4_bits:  # The output layer is cast for the product.
            size += model.head * work.compute_bytes
        return size

    def _gathered_by_fsdp(self) -> int:
        """Return the whole weights that FSDP holds beside the shards, and one block's whole gradient."""
        work, model = self.work, self.work.model
        if not work.strategy or work.in_4_bits:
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
        if work.streams_weights and work.offload == "disk":
            size += min(model.trained, model.largest + offload.BUCKET) * work.weight_bytes
        return size

    def _saving(self) -> PhaseMemory:
        work = self.work
        memory = self._in_training("saving", has_gradients=work.offload == "none")
        memory.host["save buffers"] += work.model.largest * work.weight_bytes
        if work.gathers_to_save and work.shards > 1:
            memory.host["save buffers"] += (self.saved + self.state) * work.shards // self.ranks_sharing
        return memory

    def running(self, phase: str, model: Frozen, tokens: int) -> PhaseMemory:
        work, sizes = self.work, model.sizes
        memory = self._libraries_only(phase)
        memory.device[model.role] += self._frozen_model(model)
        if work.on_gpu or work.offloads_frozen:
            memory.host[model.role] += model.on_host
        if model.role == "source" and work.offloads_frozen:  # Its head stays, while the other models are compared.
            memory.device[model.role] += sizes.head * work.compute_bytes
        memory.device["activations"] += tokens * _FORWARD_STATES * sizes.hidden * work.compute_bytes
        memory.device["logits"] += 4 * 4 * min(self.logits_at_once, tokens * sizes.head // sizes.hidden)
        return memory

    def _cutting(self, cutting: Cutting) -> list[PhaseMemory]:
        work, source, width = self.work, cutting.source.sizes, cutting.widest_input
        blocks = source.block * (2 if work.on_gpu or cutting.source.stored_bytes != work.compute_bytes else 1)

        def memory(source_weights: int, weights: int, **on_device: int) -> PhaseMemory:
            result = self._libraries_only("cutting")
            result.device.update(
                source=source_weights * work.compute_bytes, weights=weights * work.compute_bytes, **on_device
            )
            result.host["source"] += cutting.source.on_host
            if work.calibration_place != "disk":
                getattr(result, work.calibration_place)["calibration"] += (
                    cutting.held * work.compute_bytes // work.ranks
                )
            return result

        working = cutting.working * work.compute_bytes
        # The float64 system and three times its solution, and a slice of one batch's product.
        solving = 8 * width * (width + 3 * source.hidden) + work.compute_bytes * width * min(width, 4096)
        descending = cutting.mlp * (4 * 4 + (2 if work.compute_bytes < 4 else 0))  # A copy, its gradient, Adam's state.
        writing = self._libraries_only("cutting")
        writing.host["source"] += cutting.source.on_host
        writing.host["buffers"] += work.model.largest * work.weight_bytes
        return [
            memory(blocks, cutting.layer, activations=working, buffers=solving),
            memory(blocks, cutting.layer, activations=working, optimizer=descending),
            memory(source.head, cutting.head, logits=5 * 4 * ROWS_OF_LOGITS * source.head // source.hidden),
            writing,
        ]

    def _quantizing(self) -> PhaseMemory:
        """A layer of the source and its copy, three Gram matrices, and the rows in hand."""
        work, memory = self.work, self._libraries_only("quantising")
        memory.device["weights"] += 2 * work.model.block * work.compute_bytes
        memory.device["buffers"] += 3 * 4 * (work.widest_to_round**2 + min(work.model.block, gptq.AT_ONCE))
        return memory

    def _generating(self) -> PhaseMemory:
        work, model = self.work, self.work.model
        memory = self._libraries_only("generating")
        reference = Frozen("weights", model, work.weight_bytes)
        memory.device["weights"] += self._frozen_model(reference, work.shards_reference) + self.weights * work.in_4_bits
        memory.device["weights"] += (
            model.outside * (work.weight_bytes - work.compute_bytes) * (not work.offloads_frozen)
        )
        values_per_token = model.cache_per_token + _FORWARD_STATES * model.hidden
        memory.device["activations"] += work.generation_tokens * values_per_token * work.compute_bytes
        return memory

"""Add up what one rank holds at each of the moments when its memory can peak. All figures are bytes."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from composer_ext.memory import loss, offload, store
from composer_ext.planning.trace import Activations, Sizes

# Measured: Python with torch, Composer and llm-foundry; and what a real model adds, in its tokenizer and in kernels.
_LIBRARIES, _KERNELS = 975 << 20, 225 << 20
_CUDA_ON_DEVICE, _CUDA_ON_HOST = 1 << 29, 1 << 30  # Allowances, not measured.
_HEAP_SLACK = 0.15  # Of the activations: what an allocator holds beyond what is in use.


class Cutting(NamedTuple):
    source: Sizes
    stored: int  # Bytes for each of the source's weights in its files.
    calibration_tokens: int
    widest_input: int  # Of the projections that are refitted.


@dataclass(frozen=True)
class Workload:
    model: Sizes
    activations: Activations
    tokens: int  # In a microbatch.
    whole_logits: bool
    accumulates: bool
    on_gpu: bool
    weight_bytes: int
    compute_bytes: int
    state_bytes: int  # Of optimizer state, for each trained weight.
    ranks: int = 1
    ranks_here: int = 1  # On one machine.
    ranks_on_disk: int = 1  # Those whose scratch files share one.
    strategy: str | None = None  # FSDP's.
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
    exports: int = 1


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
        self.moments = _Ledger(work).moments()
        for moment in self.moments if not work.on_gpu else ():
            moment.host, moment.device = moment.host + moment.device, Counter()
        model = work.model
        self.jump = 2 * model.head * work.weight_bytes  # The most that is allocated outside any block.
        weights, state = model.weights * work.weight_bytes, model.trained * work.state_bytes
        gradients = 0 if work.strategy else model.trained * work.weight_bytes
        self.disk = +Counter(
            scratch=(state + gradients) * work.ranks_on_disk // work.shards * (work.offload == "disk"),
            checkpoints=(weights + state) * work.checkpoints,
            exports=weights * work.exports,
        )

    def peak(self, place: str, phase: str | None = None) -> int:
        return self.items(place, phase).total()

    def items(self, place: str, phase: str | None = None) -> Counter[str]:
        """Return the items in `device` or `host` when it is fullest, during one phase or the whole run."""
        found = [getattr(moment, place) for moment in self.moments if phase in (None, moment.phase)]
        return +max(found, key=Counter.total)

    @property
    def phases(self) -> list[str]:
        return list(dict.fromkeys(moment.phase for moment in self.moments))


class _Ledger:
    def __init__(self, work: Workload) -> None:
        self.work, model = work, work.model
        self.weights = model.weights * work.weight_bytes // work.shards
        self.state = model.trained * work.state_bytes // work.shards
        # FSDP makes a gradient for all of a block, frozen weights included.
        self.gradients = (model.weights if work.strategy else model.trained) * work.weight_bytes // work.shards
        # A machine holds mapped files, and what rank 0 gathers, only once. A CPU rank has them resident.
        self.sharers = work.ranks_here if work.on_gpu else 1
        self.moves_gradients = work.offload != "none" and not work.strategy

    def moments(self) -> list[Moment]:
        work = self.work
        found = [self._loading(), *self._training(), self._saving()]
        if work.cutting:
            found.insert(0, self._cutting(work.cutting))
        if work.generation_tokens:
            found.insert(0, self._generating())
        return found

    def _idle(self, phase: str) -> Moment:
        on_gpu = self.work.on_gpu
        libraries = _LIBRARIES + min(_KERNELS, 8 * self.work.model.weights)
        return Moment(
            phase, Counter(libraries=_CUDA_ON_DEVICE * on_gpu), Counter(libraries=libraries + _CUDA_ON_HOST * on_gpu)
        )

    def _frozen(self, model: Sizes) -> int:
        shards = self.work.ranks if self.work.shards > 1 else 1
        gathered = 2 * model.block * (shards > 1)
        return (model.outside + (model.weights - model.outside) // shards + gathered) * self.work.compute_bytes

    def _holding(self, phase: str, filled: bool, **passing: int) -> Moment:
        """Return all that lasts from step to step, with `passing` on the device. `filled`: all gradients exist."""
        work, moment = self.work, self._idle(phase)
        own = moment.host if work.fsdp_offload else moment.device
        own["weights"] += self.weights
        if work.offload != "disk":
            (own if work.offload == "none" else moment.host)["optimizer"] += self.state
        if not self.moves_gradients:
            in_buckets = work.ranks > 1 and not work.strategy  # DDP reduces a copy.
            own["gradients"] += self.gradients * (filled + in_buckets + (work.fsdp_offload and work.accumulates))
        elif work.offload == "cpu":
            moment.host["gradients"] += self.gradients
        if work.teacher:
            moment.device["teacher"] += self._frozen(work.teacher)
        if work.background_save and (work.saves_midway or phase == "saving"):
            moment.host["save buffers"] += self.weights + self.state
        moment.device.update(passing)
        return moment

    def _loading(self) -> Moment:
        work, moment = self.work, self._idle("loading")
        moment.device["weights"] += self.weights
        moment.device["teacher"] += self._frozen(work.teacher) if work.teacher else 0
        mapped = work.model.weights if work.strategy else work.model.head
        moment.host["buffers"] += mapped * work.weight_bytes // self.sharers
        return moment

    def _training(self) -> list[Moment]:
        work, model = self.work, self.work.model
        kept, working = (int(part * (1 + _HEAP_SLACK)) for part in work.activations)
        table = model.head * work.weight_bytes * (model.trained == model.weights)  # A gradient of the head's size.
        vocabulary = model.head // model.hidden
        rows = min(work.tokens, max(1, loss.LOGITS_AT_ONCE["cuda" if work.on_gpu else "cpu"] // vocabulary))
        logits = (work.tokens if work.whole_logits else rows) * vocabulary * (16 + 12 * bool(work.teacher))
        logits += model.head * work.compute_bytes * (work.compute_bytes != work.weight_bytes)
        moving = store.IN_FLIGHT + store.RUN if self.moves_gradients else 0
        gathered = 0
        if work.strategy:
            whole = 2 * model.block + model.outside if work.strategy.endswith("_SHARD") else model.weights
            cast = work.on_gpu and work.compute_bytes != work.weight_bytes
            size = work.compute_bytes if cast else work.weight_bytes
            gathered = (whole * (work.shards > 1 or cast or work.fsdp_offload) + model.block) * size
        # A tied head's gradient waits for the embedding's. FSDP then copies both into its flat one.
        at_the_end = table * (model.tied + (work.accumulates or self.moves_gradients) + bool(work.strategy))
        stepping = 2 * model.largest * work.weight_bytes * (work.state_bytes > 4)  # AdamW's temporaries.
        if work.offload != "none":
            stepping += min(model.trained, model.largest + 2 * offload.BUCKET) * (work.weight_bytes + work.state_bytes)
        early, buffers = work.accumulates, moving + gathered
        return [
            self._holding("training", early, activations=kept, logits=logits, gradients=table, buffers=gathered),
            self._holding("training", early, activations=kept + working, gradients=table, buffers=buffers),
            self._holding("training", True, activations=working, gradients=table * model.tied, buffers=buffers),
            self._holding("training", True, gradients=at_the_end, buffers=buffers),
            self._holding("training", True, buffers=stepping),
        ]

    def _saving(self) -> Moment:
        work, moment = self.work, self._holding("saving", self.work.offload == "none")
        moment.host["save buffers"] += work.model.largest * work.weight_bytes
        if work.gathers_to_save and work.shards > 1:
            moment.host["save buffers"] += (self.weights + self.state) * work.shards // self.sharers
        return moment

    def _cutting(self, cutting: Cutting) -> Moment:
        work, moment, source = self.work, self._idle("cutting"), cutting.source
        moment.device["teacher"] += self._frozen(source)
        moment.host["buffers"] += source.weights * cutting.stored // self.sharers
        moment.host["weights"] += work.model.weights * max(cutting.stored, work.compute_bytes)
        streams = cutting.calibration_tokens // work.ranks * (7 * source.hidden + cutting.widest_input)
        moment.device["activations"] += streams * work.compute_bytes + 24 * cutting.widest_input**2
        moment.device["logits"] += 12 * loss.LOGITS_AT_ONCE["cuda" if work.on_gpu else "cpu"]
        return moment

    def _generating(self) -> Moment:
        work, moment, model = self.work, self._idle("generating"), self.work.model
        moment.device["weights"] += model.weights * work.compute_bytes + model.outside * (
            work.weight_bytes - work.compute_bytes
        )
        moment.device["activations"] += work.generation_tokens * model.cache_per_token * work.compute_bytes
        moment.device["activations"] += work.generation_tokens * 20 * model.hidden * work.compute_bytes
        return moment

"""A rough time for a step, by which plans are ranked. Transfers are taken not to overlap with computing."""

from typing import NamedTuple

from composer_ext import machine
from composer_ext.planning.workload import Workload

# Assumed, not measured.
_HOST_BYTES_PER_SECOND, _DISK_BYTES_PER_SECOND = 8 << 30, 1 << 30
_FLOPS = {True: 1e14, False: 1e11}  # By `on_gpu`.


class Step(NamedTuple):
    computing: float  # In seconds.
    moved: int  # Bytes, at `rate`.
    uncached: int  # Those of them that come from the teacher's files, on a disk.
    rate: int

    @property
    def seconds(self) -> float:
        return self.computing + (self.moved - self.uncached) / self.rate + self.uncached / _DISK_BYTES_PER_SECOND


def computing_seconds(work: Workload, tokens: float, recomputes: bool) -> float:
    """A stored teacher computes as much, only sooner."""
    model = work.model
    passes = (2 + recomputes) * model.weights + model.trained + (work.teacher.sizes.weights if work.teacher else 0)
    return 2 * passes * tokens / _FLOPS[work.on_gpu]


def saving_seconds(work: Workload) -> float:
    """How long training waits for one save. A CPU writes with the cores that it trains on."""
    size = (work.parameters * work.weight_bytes + work.model.trained * work.state_bytes) / work.shards
    return size / (_HOST_BYTES_PER_SECOND if work.on_gpu and work.background_save else _DISK_BYTES_PER_SECOND)


def step(work: Workload, spare_on_host: int | None) -> Step:
    """`spare_on_host` is what one rank leaves to the page cache, if that is known."""
    model, on_disk = work.model, work.offload == "disk"
    weights, trained = model.weights // work.shards, model.trained // work.shards
    on_the_way = work.weight_bytes if on_disk or work.strategy else min(work.compute_bytes, work.weight_bytes)
    moved = uncached = 0
    if work.offload != "none":  # Each microbatch adds to the gradients. The step reads them, and rewrites the state.
        if not work.strategy:
            moved += trained * (work.microbatches * on_the_way * (1 + on_disk) + work.weight_bytes)
        moved += 2 * trained * work.state_bytes
    if work.streams_weights or work.fsdp_offload:  # Forward, and again for the backward pass. The step rewrites them.
        moved += 2 * work.microbatches * weights * on_the_way + 2 * trained * work.weight_bytes
    if work.teacher and work.offloads_frozen:
        files = work.teacher.sizes.weights * work.teacher.stored_bytes
        moved += work.microbatches * files
        has_room = spare_on_host is None or work.stores_teacher or files <= spare_on_host * work.ranks_per_machine
        uncached = 0 if has_room or on_disk else work.microbatches * files
    rate = _DISK_BYTES_PER_SECOND if on_disk else _HOST_BYTES_PER_SECOND
    return Step(computing_seconds(work, work.step_tokens, work.recomputes), moved, uncached, rate)


def note(step: Step, steps: int | None) -> str | None:
    """Say how long offload makes a step, if that matters."""
    if step.seconds - step.computing < max(step.computing / 4, 1):
        return None
    in_all = f", and {_roughly(steps * step.seconds)} for {steps} steps" if steps else ""
    from_disk = (
        f"\nThat allows for {machine.gibibytes(step.uncached)} at {_DISK_BYTES_PER_SECOND >> 30} GiB/s, since the "
        "host has no room to cache the teacher's files. distill.precompute=true takes the teacher out of training."
    )
    return (
        f"Offload moves {machine.gibibytes(step.moved)} a step. If that goes at {step.rate >> 30} GiB/s, "
        f"expect roughly {_roughly(step.seconds)} a step{in_all}.{from_disk if step.uncached else ''}"
    )


def _roughly(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"

"""A rough time for a step, where moving tensors takes longer than computing does."""

from composer_ext import machine
from composer_ext.planning.workload import Workload

# Assumed, not measured.
_HOST_BYTES_PER_SECOND, _DISK_BYTES_PER_SECOND = 8 << 30, 1 << 30
_FLOPS = {True: 1e14, False: 1e11}  # By `on_gpu`.


def offload_note(work: Workload, spare_on_host: int | None) -> str | None:
    """`spare_on_host` is what one rank leaves to the page cache, if that is known."""
    model, teacher = work.model, None if work.stores_teacher else work.teacher
    weights, gradients = (count * work.weight_bytes // work.shards for count in (model.weights, model.trained))
    moved = uncached = 0
    if work.offload != "none":  # Each microbatch adds to the gradients. The step reads them, and rewrites the state.
        moved += (2 * work.microbatches + 1) * gradients * (not work.strategy)
        moved += 2 * model.trained * work.state_bytes // work.shards
    if work.offloads_frozen:  # Forward, and again for the backward pass. The step rewrites them.
        moved += 2 * work.microbatches * weights + 2 * gradients
        teachers_files = teacher.sizes.weights * teacher.stored_bytes if teacher else 0
        moved += work.microbatches * teachers_files
        if (
            work.offload != "disk"
            and spare_on_host is not None
            and teachers_files > spare_on_host * work.ranks_per_machine
        ):
            uncached = work.microbatches * teachers_files
    rate = _DISK_BYTES_PER_SECOND if work.offload == "disk" else _HOST_BYTES_PER_SECOND
    flops_per_token = 8 * model.weights + (2 * teacher.sizes.weights if teacher else 0)
    moving = (moved - uncached) / rate + uncached / _DISK_BYTES_PER_SECOND
    computing = work.microbatches * work.tokens * flops_per_token / _FLOPS[work.on_gpu]
    if moving < max(computing, 1):
        return None
    in_all = f", and {_roughly(work.steps * (moving + computing))} for {work.steps} steps" if work.steps else ""
    from_disk = (
        f"\nThat allows for {machine.gibibytes(uncached)} at {_DISK_BYTES_PER_SECOND >> 30} GiB/s, since the host "
        "has no room to cache the teacher's files. distill.precompute=true takes the teacher out of training."
    )
    return (
        f"Offload will set the pace: a step moves {machine.gibibytes(moved)}. If that goes at {rate >> 30} GiB/s, "
        f"expect roughly {_roughly(moving + computing)} a step{in_all}.{from_disk if uncached else ''}"
    )


def _roughly(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"

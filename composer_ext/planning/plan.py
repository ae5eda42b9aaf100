"""A job's estimated memory, held against a machine's."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from composer_ext import machine
from composer_ext.config.job import Job
from composer_ext.planning import timing
from composer_ext.planning.estimate import Estimate
from composer_ext.report.tables import table

MICROBATCH = "device_train_microbatch_size"
WEIGHTS_DTYPE = "model.master_weights_dtype"
IN_4_BITS = "model.load_in_4bit"
CHANGE_THE_RESULT = (WEIGHTS_DTYPE, IN_4_BITS)
_ITEMS = (
    "libraries",
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "logits",
    "teacher",
    "source",
    "reference",
    "calibration",
    "buffers",
    "save buffers",
)


@dataclass(frozen=True)
class Limits:
    """The bytes that one rank may use, where that is known. With no `device`, it runs on the CPU."""

    host: int | None
    device: int | None = None
    disk: int | None = None

    @classmethod
    def here(cls, job: Job, device: int | None = None) -> "Limits":
        """Return the `device` that is given, or else `memory.budget`, or else what is free on this machine."""
        budget = job.config.memory.budget_bytes
        free_on_host = machine.available_memory() + machine.resident_memory()
        if device is None and not torch.cuda.is_available():
            return cls(host=budget or free_on_host)
        if not (device or budget):
            device, _ = torch.cuda.mem_get_info()
        return cls(host=free_on_host, device=device or budget)


@dataclass(frozen=True)
class Plan:
    job: Job  # With `overrides` and `filled_in` applied.
    overrides: dict[str, Any]  # What the plan changed in the user's settings, by dotted key.
    microbatch_size: int
    precision: str
    estimate: Estimate
    limits: Limits
    filled_in: dict[str, Any] = field(default_factory=dict)  # What it chose for keys that the user left open.
    scratch: Path | None = None  # For files of offloaded tensors and of a cut's activations, once a run has a folder.

    @property
    def offload_folder(self) -> Path | None:
        """Where offloaded tensors are, unless they are in host memory."""
        return self.scratch if self.job.config.memory.offload == "disk" else None

    @property
    def peak(self) -> int:
        """The most bytes in the place where the model computes."""
        return self.estimate.peak(self.estimate.compute_place)

    @property
    def spare(self) -> int:
        """How far a CPU run stays below its peak while it neither trains nor saves. It may keep that much freed."""
        estimate = self.estimate
        others = [estimate.peak("host", phase) for phase in estimate.phases if phase not in ("training", "saving")]
        return 0 if estimate.on_gpu else self.peak - max(others)

    @property
    def generation_room(self) -> int:
        """The tokens in a batch of generated answers. They do not raise the peak."""
        return self.estimate.generation_room(self.peak)

    @property
    def calibration_place(self) -> Literal["device", "host", "disk"]:
        """Where a cut keeps the activations of its calibration text."""
        return self.estimate.work.calibration_place

    @property
    def shards_reference(self) -> bool:
        return self.estimate.work.shards_reference

    @property
    def step(self) -> timing.Step:
        host, estimate = self.limits.host, self.estimate
        return timing.step(estimate.work, None if host is None else host - estimate.peak("host", "training"))

    @property
    def time_note(self) -> str | None:
        work = self.estimate.work
        return timing.note(self.step, work.steps) if work.trains else None

    @property
    def fits(self) -> bool:
        return not self.overflows()

    def overflows(self, margin: float = 0.0) -> dict[str, tuple[int, int]]:
        """Return the need and the limit of each place that needs more than it has, by more than the share `margin`."""
        sizes = (
            ("device", self.estimate.peak("device"), self.limits.device),
            ("host", self.estimate.peak("host"), self.limits.host),
            ("disk", self.estimate.disk["scratch"], self.limits.disk),
        )
        return {
            place: (need, limit) for place, need, limit in sizes if limit is not None and need > limit * (1 + margin)
        }

    def shortfalls(self, margin: float = 0.0) -> list[str]:
        """Describe each of the `overflows`."""
        names = {"device": "device memory", "host": "host memory", "disk": "disk"}
        return [
            f"{machine.gibibytes(need)} of {names[place]}, and has {machine.gibibytes(limit)}"
            for place, (need, limit) in self.overflows(margin).items()
        ]

    def arguments(self) -> list[str]:
        """Return the `key=value` arguments that give this plan without a budget."""
        given = self.job.config.device_train_microbatch_size
        if given == "auto":  # With other overrides, `auto` could resolve to another size, so name the size too.
            names_microbatch = bool(self.overrides)
        else:
            names_microbatch = self.microbatch_size < min(given, self.job.rank_batch_size)
        overrides = dict(self.overrides)
        if names_microbatch:
            overrides[MICROBATCH] = self.microbatch_size
        return [f"{key}={str(value).lower()}" for key, value in overrides.items()]

    def describe(self) -> dict[str, Any]:
        """Return the plan as `plan --json` prints it and summary.json holds it."""
        estimate = self.estimate
        described = {"fits": self.fits, "overrides": self.arguments(), "microbatch": self.microbatch_size}
        if estimate.work.trains:
            described["seconds_a_step"] = round(self.step.seconds, 2)
        for place in estimate.places:
            described[place] = {
                "peak": estimate.peak(place),
                "limit": getattr(self.limits, place),
                "items": {item: estimate.items(place)[item] for item in _ITEMS},
                "phases": {phase: estimate.peak(place, phase) for phase in estimate.phases},
            }
        described["disk"] = {"peak": estimate.disk.total(), "limit": self.limits.disk, "items": dict(estimate.disk)}
        return described

    def table(self) -> str:
        described = self.describe()
        names = [*self.estimate.places, "disk"]
        columns = [described[name] for name in names]
        rows = {item: [column["items"].get(item) for column in columns] for item in (*_ITEMS, *self.estimate.disk)}
        rows["peak"] = [column["peak"] for column in columns]
        for phase in self.estimate.phases:
            rows[f"peak while {phase}"] = [column.get("phases", {}).get(phase) for column in columns]
        rows["available"] = [column["limit"] for column in columns]

        lines = [["GiB, for each rank", *names]]
        for name, sizes in rows.items():
            if any(sizes):
                lines.append([name, *(f"{size / 2**30:.2f}" if size else "-" for size in sizes)])
        return table(lines)

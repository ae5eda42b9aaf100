"""A job's estimated memory, held against a machine's."""

from dataclasses import dataclass
from typing import Any

import torch

from composer_ext import machine
from composer_ext.config.checks import Job
from composer_ext.planning.estimate import Estimate
from composer_ext.report.tables import table

MICROBATCH = "device_train_microbatch_size"
_ITEMS = "libraries,weights,gradients,optimizer,activations,logits,teacher,buffers,save buffers".split(",")


@dataclass(frozen=True)
class Limits:
    """The bytes that one rank may use. With no `device`, it runs on the CPU."""

    host: int | None
    device: int | None = None
    disk: int | None = None

    @classmethod
    def here(cls, job: Job, device: int | None = None, host: int | None = None) -> "Limits":
        """Return what is given, or else `memory.budget`, or else what is free on this machine."""
        budget = job.config.memory.budget if isinstance(job.config.memory.budget, int) else None
        free = machine.available_memory() + machine.resident_memory()
        if device is None and not torch.cuda.is_available():
            return cls(host or budget or free)
        return cls(host or free, device or budget or torch.cuda.mem_get_info()[0])


@dataclass(frozen=True)
class Plan:
    job: Job  # With the overrides applied.
    overrides: dict[str, Any]
    rows: int  # In a microbatch.
    estimate: Estimate
    limits: Limits

    @property
    def peak(self) -> int:
        return self.estimate.peak("device" if self.estimate.on_gpu else "host")

    def excess(self, margin: float = 0.0) -> list[str]:
        """Say where more is needed than there is."""
        needs = {place: self.estimate.peak(place) for place in ("device", "host")}
        needs["disk"] = self.estimate.disk["scratch"]
        return [
            f"{machine.gibibytes(need)} of {'disk' if place == 'disk' else f'{place} memory'}, "
            f"and has {machine.gibibytes(limit)}"
            for place, need in needs.items()
            if (limit := getattr(self.limits, place)) is not None and need > limit * (1 + margin)
        ]

    def arguments(self) -> list[str]:
        given = self.job.config.device_train_microbatch_size
        resized = self.overrides if given == "auto" else self.rows < min(given, self.job.rank_batch_size)
        overrides = {**self.overrides, MICROBATCH: self.rows} if resized else self.overrides
        return [f"{key}={str(value).lower()}" for key, value in overrides.items()]

    def describe(self) -> dict[str, Any]:
        estimate = self.estimate
        places = {
            place: {
                "peak": estimate.peak(place),
                "limit": getattr(self.limits, place),
                "items": {item: estimate.items(place)[item] for item in _ITEMS},
                "phases": {phase: estimate.peak(place, phase) for phase in estimate.phases},
            }
            for place in ("device", "host")[not estimate.on_gpu :]
        }
        disk = {"peak": estimate.disk.total(), "limit": self.limits.disk, "items": dict(estimate.disk)}
        return {
            "fits": not self.excess(),
            "overrides": self.arguments(),
            "microbatch": self.rows,
            **places,
            "disk": disk,
        }

    def table(self) -> str:
        described = self.describe()
        places = {place: described[place] for place in ("device", "host", "disk") if place in described}
        rows = {
            item: [place["items"].get(item) for place in places.values()] for item in (*_ITEMS, *self.estimate.disk)
        }
        rows["peak"] = [place["peak"] for place in places.values()]
        for phase in self.estimate.phases:
            rows[f"  while {phase}"] = [place.get("phases", {}).get(phase) for place in places.values()]
        rows["available"] = [place["limit"] for place in places.values()]
        cells = [
            [name, *(f"{size / 2**30:.2f}" if size else "-" for size in row)] for name, row in rows.items() if any(row)
        ]
        return table([["GiB, for each rank", *places], *cells])

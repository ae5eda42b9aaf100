"""Hold a job's estimated memory against a machine's, and search for the fastest settings that fit."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from composer_ext import machine
from composer_ext.config import checks
from composer_ext.config.checks import Job
from composer_ext.config.load import overridden
from composer_ext.errors import ConfigError
from composer_ext.memory.estimate import Estimate
from composer_ext.recipes.workload import workload
from composer_ext.report.tables import table

BFLOAT16 = "model.master_weights_dtype"
_MICROBATCH, _GENERATION = "device_train_microbatch_size", "spin.generation_batch_size"
_MICROBATCH_TOKENS = {False: 1024, True: 4096}  # What keeps a CPU busy, and a GPU.
_RANKS_PER_MACHINE = 8
_ITEMS = (
    "libraries",
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "logits",
    "teacher",
    "buffers",
    "save buffers",
)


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
        overrides = {**self.overrides, _MICROBATCH: self.rows} if resized else self.overrides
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


class Planner:
    def __init__(self, job: Job, limits: Limits, precision: str, fixed_dtype: bool = False) -> None:
        """With `fixed_dtype`, the run has begun, so its weights stay in the dtype that they have."""
        self.job, self.limits, self.precision, self.fixed_dtype = job, limits, precision, fixed_dtype
        self.on_gpu = limits.device is not None

    def as_written(self) -> Plan:
        """Return the job's own plan. What it leaves open, an automatic microbatch and background saves, is fitted."""
        first = self._plan({})
        sizes = _halvings(first.rows) if self.job.config.device_train_microbatch_size == "auto" else [first.rows]
        open_ = self.job.config.memory.background_save is None
        for rows, saving in itertools.product(sizes, [{}, {"memory.background_save": False}][: 1 + open_]):
            plan = self._plan(saving, rows)
            if not plan.excess():
                break
        return replace(plan, overrides={})

    def fastest(self) -> Plan:
        """Return the fastest plan that fits, or else the leanest."""
        plan = self.as_written()
        if plan.excess():
            for plan in self._leaner():
                if not plan.excess():
                    break
        return plan

    def advice(self) -> str:
        plan = self.fastest()
        if not plan.excess():
            warning = "\nThat trains bfloat16 weights, so the result differs a little." * (BFLOAT16 in plan.overrides)
            return f"The fastest settings that fit: {' '.join(plan.arguments()) or 'those of the recipe'}{warning}"
        place = "device" if self.on_gpu and plan.peak > (self.limits.device or 0) else "host"
        item, size = plan.estimate.items(place).most_common(1)[0]
        return (
            f"No settings fit. The leanest ({' '.join(plan.arguments()) or 'those of the recipe'}) need "
            f"{'; '.join(plan.excess())}.\nThe largest item is {item}, at {machine.gibibytes(size)}. {self._cures()}"
        )

    def next_step(self, failed: Plan) -> str:
        """Say what to try after a plan that should have fitted ran out of memory."""
        tighter = replace(self.limits, **{"device" if self.on_gpu else "host": int(0.8 * failed.peak)})
        fixed = checks.with_config(failed.job, overridden(failed.job.config, {_MICROBATCH: failed.rows}))
        plan = Planner(fixed, tighter, self.precision, self.fixed_dtype).fastest()
        return f"Try: {' '.join(plan.arguments())}" if plan.peak < failed.peak and plan.arguments() else self._cures()

    def _cures(self) -> str:
        config = self.job.config
        cures = ["a lower max_seq_len", "more ranks with fsdp_config.sharding_strategy=FULL_SHARD"]
        if config.optimizer["name"] != "adam_mini":
            cures.append("optimizer.name=adam_mini, which allows bfloat16 weights")
        if config.finetune and not config.model.peft_config:
            cures.append("LoRA (model.peft_config.r=16)")
        return f"Try {', or '.join(cures)}."

    def _plan(self, overrides: dict[str, Any], most_rows: int | None = None) -> Plan:
        job = checks.with_config(self.job, overridden(self.job.config, overrides))
        config, rows = job.config, job.config.device_train_microbatch_size
        if rows == "auto":
            rows = max(1, _MICROBATCH_TOKENS[self.on_gpu] // config.max_seq_len // (2 if config.spin else 1))
        rows = min(rows, most_rows or rows, job.rank_batch_size)
        return Plan(job, overrides, rows, Estimate(workload(job, self.on_gpu, self.precision, rows)), self.limits)

    def _leaner(self) -> Iterator[Plan]:
        """Yield plans from fast to lean. Those that leave the numbers as they are come before any that do not."""
        config, memory, start = self.job.config, self.job.config.memory, self._plan({})
        may_round = config.optimizer["name"] == "adam_mini" and not (self.fixed_dtype or config.model.in_bfloat16)
        places = [
            place for place in ("none", "cpu", "disk") if place != "cpu" or self.on_gpu or place == memory.offload
        ]
        # Recomputing costs a third. Offload costs less than that with many microbatches, and more with few.
        recomputing = dict.fromkeys([memory.activation_checkpointing, True])
        options = list(itertools.product(places[places.index(memory.offload) :], recomputing))
        options.sort(key=lambda option: option[1] / 3 + places.index(option[0]) * 2 / self.job.rank_batch_size)
        for rounding, (offload, recompute) in itertools.product([False, True][: 1 + may_round], options):
            overrides: dict[str, Any] = {BFLOAT16: "bf16"} if rounding else {}
            if offload != memory.offload:
                overrides["memory.offload"] = offload
            if recompute != memory.activation_checkpointing:
                overrides["memory.activation_checkpointing"] = True
            if overridden(config, overrides).memory.saves_in_background:
                overrides["memory.background_save"] = False
            for rows in _halvings(start.rows):
                try:
                    plan = self._plan(overrides, rows)
                except ConfigError:  # The recipe has something that cannot be offloaded.
                    break
                yield self._fit_generation(plan)

    def _fit_generation(self, plan: Plan) -> Plan:
        place = "device" if self.on_gpu else "host"
        for size in _halvings(plan.job.config.spin.generation_batch_size)[1:] if plan.job.config.spin else ():
            if plan.estimate.peak(place, "generating") > getattr(self.limits, place):
                plan = self._plan({**plan.overrides, _GENERATION: size}, plan.rows)
        return plan


def planner_for(job: Job, device: int | None, host: int | None) -> Planner:
    """Return a planner for machines that each have `host` bytes, and GPUs of `device` bytes. By default, this one."""
    ranks_here = min(job.world_size, _RANKS_PER_MACHINE)
    limits = Limits.here(job, device, host and host // ranks_here)
    if host is None and limits.device and not torch.cuda.is_available():  # It is another machine, of unknown size.
        limits = replace(limits, host=None)
    elif host is None and limits.host and (limits.device or not isinstance(job.config.memory.budget, int)):
        limits = replace(limits, host=limits.host // ranks_here)
    precision = job.precision
    if precision == "auto":
        precision = "amp_bf16" if machine.has_bfloat16(limits.device is not None) else "fp32"
    return Planner(job, limits, precision)


def _halvings(size: int) -> list[int]:
    return [size >> times for times in range(size.bit_length())]

"""Search for the fastest settings with which a job fits."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from composer_ext import machine
from composer_ext.config import checks
from composer_ext.config.checks import Job
from composer_ext.config.load import overridden
from composer_ext.errors import ConfigError
from composer_ext.planning.estimate import Estimate
from composer_ext.recipes.plan import MICROBATCH, Limits, Plan
from composer_ext.recipes.workload import ranks_here, workload

BFLOAT16, _GENERATION = "model.master_weights_dtype", "spin.generation_batch_size"
_MICROBATCH_TOKENS = {False: 1024, True: 4096}  # What keeps a CPU busy, and a GPU.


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
        fixed = checks.with_config(failed.job, overridden(failed.job.config, {MICROBATCH: failed.rows}))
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
    limits = Limits.here(job, device, host and host // ranks_here(job))
    if host is None and limits.device and not torch.cuda.is_available():  # It is another machine, of unknown size.
        limits = replace(limits, host=None)
    elif host is None and limits.host and (limits.device or not isinstance(job.config.memory.budget, int)):
        limits = replace(limits, host=limits.host // ranks_here(job))
    precision = job.precision
    if precision == "auto":
        precision = "amp_bf16" if machine.has_bfloat16(limits.device is not None) else "fp32"
    return Planner(job, limits, precision)


def _halvings(size: int) -> list[int]:
    return [size >> times for times in range(size.bit_length())]

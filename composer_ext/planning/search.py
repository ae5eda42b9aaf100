"""Search for the fastest settings with which a job fits."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from composer_ext import machine
from composer_ext.config import checks
from composer_ext.config.job import Job
from composer_ext.config.load import overridden
from composer_ext.errors import ConfigError
from composer_ext.planning.estimate import Estimate
from composer_ext.planning.plan import MICROBATCH, WEIGHTS_DTYPE, Limits, Plan
from composer_ext.planning.workload import ranks_per_machine, workload

# Tokens in an `auto` microbatch: enough to keep the hardware busy.
_CPU_MICROBATCH_TOKENS, _GPU_MICROBATCH_TOKENS = 1024, 4096
_OFFLOAD_COST = 2  # A guess, in sequences' worth of computing a step, for each step further from the device.
_AFTER_RUNNING_OUT = 0.8  # The share of a failed plan's peak to aim for next.


class _Savings(NamedTuple):
    """The two ways to save memory that leave the numbers as they are."""

    offload: str
    recompute: bool


class Planner:
    def __init__(self, job: Job, limits: Limits, precision: str, fixed_dtype: bool = False) -> None:
        """With `fixed_dtype`, the run has begun, so its weights stay in the dtype that they have."""
        self.job, self.limits, self.precision, self.fixed_dtype = job, limits, precision, fixed_dtype
        self.on_gpu = limits.device is not None

    def as_written(self) -> Plan:
        """Return the job's own plan. What it leaves open, an automatic microbatch and background saves, is fitted."""
        config = self.job.config
        largest = self._plan({}).microbatch_size
        sizes = _halvings(largest) if config.device_train_microbatch_size == "auto" else [largest]
        choices: list[dict[str, Any]] = [{}]
        if config.memory.background_save is None:
            choices.append({"memory.background_save": False})
        plan = _first_that_fits(self._plan(choice, size) for size, choice in itertools.product(sizes, choices))
        return replace(plan, overrides={}, filled_in=plan.overrides)

    def fastest(self) -> Plan:
        """Return the fastest plan that fits, or else the leanest."""
        return _first_that_fits(itertools.chain([self.as_written()], self._leaner_plans()))

    def advice(self) -> str:
        plan = self.fastest()
        settings = " ".join(plan.arguments()) or "those of the recipe"
        if plan.fits:
            advice = f"The fastest settings that fit: {settings}"
            if WEIGHTS_DTYPE in plan.overrides:
                advice += "\nThat trains bfloat16 weights, so the result differs a little."
            return advice
        device_is_short = self.limits.device is not None and plan.peak > self.limits.device
        [(item, size)] = plan.estimate.items("device" if device_is_short else "host").most_common(1)
        return (
            f"No settings fit. The leanest ({settings}) need {'; '.join(plan.shortfalls())}.\n"
            f"The largest item is {item}, at {machine.gibibytes(size)}. {_other_cures(self.job)}"
        )

    def _plan(self, overrides: dict[str, Any], largest_microbatch: int | None = None) -> Plan:
        job = checks.with_overrides(self.job, overrides)
        size = job.config.device_train_microbatch_size
        if size == "auto":
            tokens = _GPU_MICROBATCH_TOKENS if self.on_gpu else _CPU_MICROBATCH_TOKENS
            size = max(1, tokens // job.config.max_seq_len // job.recipe.sequences_per_sample)
        size = min(size, largest_microbatch or size, job.rank_batch_size)
        estimate = Estimate(workload(job, self.on_gpu, self.precision, size))
        return Plan(job, overrides, size, self.precision, estimate, self.limits)

    def _leaner_plans(self) -> Iterator[Plan]:
        """Yield plans from fast to lean. Those that leave the numbers as they are come before any that do not."""
        config = self.job.config
        dtypes: list[dict[str, Any]] = [{}]
        # A CPU without bfloat16 widens its products. A GPU would emulate them, and attention would grow.
        can_compute = not self.on_gpu or machine.has_bfloat16(on_gpu=True)
        if (
            config.optimizer["name"] == "adam_mini"
            and can_compute
            and not (self.fixed_dtype or config.model.in_bfloat16)
        ):
            dtypes.append({WEIGHTS_DTYPE: "bf16"})
        sizes = _halvings(self._plan({}).microbatch_size)

        for dtype, savings in itertools.product(dtypes, self._savings_by_speed()):
            overrides = dict(dtype)
            if savings.offload != config.memory.offload:
                overrides["memory.offload"] = savings.offload
            if savings.recompute != config.memory.activation_checkpointing:
                overrides["memory.activation_checkpointing"] = True
            if overridden(config, overrides).memory.saves_in_background:
                overrides["memory.background_save"] = False
            for size in sizes:
                try:
                    plan = self._plan(overrides, size)
                except ConfigError:  # The recipe has something that cannot be offloaded.
                    break
                yield self._with_generation_fitted(plan)

    def _savings_by_speed(self) -> list[_Savings]:
        """List the settings that save at least as much as the recipe's own, the fastest first."""
        memory = self.job.config.memory
        places = ["none", "cpu", "disk"]
        if not self.on_gpu and memory.offload != "cpu":  # There, offloading to the host saves nothing.
            places.remove("cpu")

        def slowdown(savings: _Savings) -> float:
            # Recomputing costs a third. Offload costs less than that with many microbatches, and more with few.
            recomputing = 1 / 3 if savings.recompute else 0
            return recomputing + _OFFLOAD_COST * places.index(savings.offload) / self.job.rank_batch_size

        offloads = places[places.index(memory.offload) :]
        recomputes = [True] if memory.activation_checkpointing else [False, True]
        return sorted((_Savings(offload, recompute) for offload in offloads for recompute in recomputes), key=slowdown)

    def _with_generation_fitted(self, plan: Plan) -> Plan:
        """Halve the number of answers that are generated at once, until generating fits."""
        key = self.job.recipe.generation_batch_key
        if key is None:
            return plan
        place = plan.estimate.compute_place
        for size in _halvings(plan.job.generation_batch_size // 2):
            if plan.estimate.peak(place, "generating") <= getattr(self.limits, place):
                break
            plan = self._plan({**plan.overrides, key: size}, plan.microbatch_size)
        return plan


def planner_for(job: Job, device: int | None, host: int | None) -> Planner:
    """Return a planner for machines that each have `host` bytes, and GPUs of `device` bytes. By default, this one."""
    ranks = ranks_per_machine(job)
    limits = Limits.here(job, device)
    on_gpu = limits.device is not None
    if host is not None:
        limits = replace(limits, host=host // ranks)
    elif on_gpu and not torch.cuda.is_available():  # It is another machine, of unknown size.
        limits = replace(limits, host=None)
    elif limits.host and (on_gpu or job.config.memory.budget_bytes is None):  # A CPU's budget is one rank's already.
        limits = replace(limits, host=limits.host // ranks)
    precision = job.precision
    if precision == "auto":
        precision = "amp_bf16" if machine.has_bfloat16(on_gpu) else "fp32"
    return Planner(job, limits, precision)


def next_step(failed: Plan, fixed_dtype: bool) -> str:
    """Say what to try after a plan that should have fitted ran out of memory."""
    tighter = replace(failed.limits, **{failed.estimate.compute_place: int(_AFTER_RUNNING_OUT * failed.peak)})
    job = checks.with_overrides(failed.job, {MICROBATCH: failed.microbatch_size})
    plan = Planner(job, tighter, failed.precision, fixed_dtype).fastest()
    if plan.peak < failed.peak and plan.arguments():
        return f"Try: {' '.join(plan.arguments())}"
    return _other_cures(failed.job)


def _first_that_fits(plans: Iterable[Plan]) -> Plan:
    """If none fits, return the last."""
    for plan in plans:
        if plan.fits:
            return plan
    return plan


def _other_cures(job: Job) -> str:
    """Name the changes that the planner does not make by itself."""
    config = job.config
    cures = ["a lower max_seq_len", "more ranks with fsdp_config.sharding_strategy=FULL_SHARD"]
    if config.optimizer["name"] != "adam_mini":
        cures.append("optimizer.name=adam_mini, which allows bfloat16 weights")
    if config.finetune and not config.model.peft_config:
        cures.append("LoRA (model.peft_config.r=16)")
    return f"Try {', or '.join(cures)}."


def _halvings(size: int) -> list[int]:
    """Return `size`, its half, its quarter and so on, down to 1."""
    return [size >> times for times in range(size.bit_length())]

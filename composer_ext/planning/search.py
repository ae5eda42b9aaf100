"""Search for the fastest settings with which a job fits."""

import itertools
import json
import math
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from composer_ext import machine, stack
from composer_ext.config import checks
from composer_ext.config.job import Job
from composer_ext.config.load import overridden
from composer_ext.errors import ConfigError
from composer_ext.planning.estimate import Estimate
from composer_ext.planning.plan import CHANGE_THE_RESULT, IN_4_BITS, MICROBATCH, WEIGHTS_DTYPE, Limits, Plan
from composer_ext.planning.workload import Workload, ranks_per_machine, workload

# Tokens in an `auto` microbatch: enough to keep the hardware busy.
_CPU_MICROBATCH_TOKENS, _GPU_MICROBATCH_TOKENS = 1024, 4096
# A setting that changes the result must make a step so many times as fast, counting no time under a second.
_WORTH_CHANGING_THE_RESULT = 1.5
_STORED_TEACHER = "distill.precompute"
_MOST_FOR_TEACHER = 256 << 30  # On a disk of unknown size.
_COMFORTABLE = 0.85  # The share of memory up to which a choice that the user cannot overrule may fill it.
_AFTER_RUNNING_OUT = 0.8  # The share of a failed plan's peak to aim for next.


class _Savings(NamedTuple):
    """The ways to save memory that leave the numbers as they are."""

    offload: str
    recompute: bool
    offload_weights: bool


class Planner:
    def __init__(self, job: Job, limits: Limits, precision: str, fixed_dtype: bool = False) -> None:
        """With `fixed_dtype`, the run has begun, so its weights stay in the dtype that they have."""
        self.job, self.limits, self.precision, self.fixed_dtype = job, limits, precision, fixed_dtype
        self.on_gpu = limits.device is not None
        self._fastest: Plan | None = None

    def as_written(self) -> Plan:
        """Return the job's own plan. What it leaves open, such as an automatic microbatch, is fitted."""
        config = self.job.config
        largest = self._largest_microbatch(self.job)
        sizes = _halvings(largest) if config.device_train_microbatch_size == "auto" else [largest]
        choices: list[dict[str, Any]] = [{}]
        if self.job.streams_weights and config.memory.offload == "none":
            choices = [{"memory.offload": place} for place in self._offload_places()[1:]]
        elif config.memory.background_save is None:
            choices.append({"memory.background_save": False})
        plans = (self._plan(choice, size) for size, choice in itertools.product(sizes, choices))
        plan = _first_that_fits(filter(self._is_prudent, plans))
        return replace(plan, overrides={}, filled_in=plan.overrides)

    def fastest(self) -> Plan:
        """Return the job's own plan if that fits, or else the fastest that does, or else the leanest."""
        if self._fastest is None:
            self._fastest = _first_that_fits(itertools.chain([self.as_written()], self._leaner_plans()))
        return self._fastest

    def advice(self) -> str:
        plan = self.fastest()
        settings = " ".join(plan.arguments()) or "those of the recipe"
        if plan.fits:
            advice = f"The fastest settings that fit: {settings}"
            if WEIGHTS_DTYPE in plan.overrides:
                advice += "\nThat trains bfloat16 weights, so the result differs a little."
            if IN_4_BITS in plan.overrides:
                advice += "\nThat trains the adapters on a base in 4 bits, so the result differs a little."
            if _STORED_TEACHER in plan.overrides:
                stored = machine.gibibytes(plan.estimate.disk["teacher"])
                advice += f"\nThat runs the teacher first, and keeps {stored} of its states on the disk."
            return "\n".join(filter(None, [advice, plan.time_note]))
        return (
            f"No settings fit. With the leanest ({settings}), it needs {'; '.join(plan.shortfalls())}.\n"
            f"{_cause(plan)} {self._cures(plan)}"
        )

    def _cures(self, leanest: Plan) -> str:
        """Name those of the changes that the planner does not make by itself with which the leanest plan would fit."""
        working = []
        for alternatives in _changes_to_try(self.job):
            for change in alternatives:
                with suppress(ConfigError):
                    if self._plan({**leanest.overrides, **change}, leanest.microbatch_size).fits:
                        working.append(" ".join(f"{key}={_as_yaml(value)}" for key, value in change.items()))
                        break
        if not working:
            return "No one change of the recipe is enough. It needs more memory, or more ranks to shard over."
        return f"It would fit with the leanest settings and {', or '.join(working)}."

    def _largest_microbatch(self, job: Job) -> int:
        size = job.config.device_train_microbatch_size
        if size == "auto":
            size = job.rank_batch_size if self.on_gpu and job.config.memory.offloads else self._busy_microbatch(job)
        return min(size, job.rank_batch_size)

    def _busy_microbatch(self, job: Job) -> int:
        tokens = _GPU_MICROBATCH_TOKENS if self.on_gpu else _CPU_MICROBATCH_TOKENS
        return math.ceil(tokens / job.sample_length / job.recipe.sequences_per_sample)

    def _is_prudent(self, plan: Plan) -> bool:
        """A microbatch that is larger only to save transfers leaves some of the device free."""
        is_ours = plan.job.config.device_train_microbatch_size == "auto"
        is_enlarged = is_ours and plan.microbatch_size > self._busy_microbatch(plan.job)
        return not is_enlarged or plan.peak <= _COMFORTABLE * (self.limits.device or 0)

    def _plan(self, overrides: dict[str, Any], largest_microbatch: int, traced: bool = True) -> Plan:
        job = checks.with_overrides(self.job, overrides)
        size = min(self._largest_microbatch(job), largest_microbatch)
        work = workload(job, self.on_gpu, self.precision, size, traced)
        # Two choices have no key. Each concerns one phase, and takes the fastest way in which that fits.
        further: list[Any] = ["host", "disk"] if self.on_gpu else ["disk"]
        while work.cutting and further and not self._phase_fits(work, "cutting"):
            work = replace(work, calibration_place=further.pop(0))
        if job.sharded and job.recipe.has_rounds and not work.offloads_frozen:
            work = replace(work, shards_reference=not self._phase_fits(work, "generating"))
        return Plan(job, overrides, size, self.precision, Estimate(work), self.limits)

    def _phase_fits(self, work: Workload, phase: str) -> bool:
        estimate = Estimate(work)
        limits = {place: getattr(self.limits, place) for place in estimate.places}
        return all(
            limit is None or estimate.peak(place, phase) <= _COMFORTABLE * limit for place, limit in limits.items()
        )

    def _leaner_plans(self) -> Iterator[Plan]:
        """Yield plans that may fit, from fast to slow, and at last the leanest."""
        if not self.job.config.trains:
            yield self._plan({"memory.offload_weights": True}, 1)
            return
        drafts = []
        for dtype, teacher, savings in itertools.product(self._dtypes(), self._teachers(), self._savings()):
            overrides = {**dtype, **teacher, **savings}
            with suppress(ConfigError):  # The recipe has something that does not go with them.
                largest = self._largest_microbatch(checks.with_overrides(self.job, overrides))
                drafts += [self._plan(overrides, size, traced=False) for size in _halvings(largest)]
        for draft in sorted(filter(self._has_disk_for_teacher, drafts), key=self._cost):
            if self._with_generation_fitted(draft, traced=False).fits:
                plan = self._with_generation_fitted(self._plan(draft.overrides, draft.microbatch_size))
                yield from filter(self._is_prudent, [plan])
        leanest = [draft for draft in drafts if not draft.overrides.keys() & {IN_4_BITS, _STORED_TEACHER}][-1]
        yield self._with_generation_fitted(self._plan(leanest.overrides, 1))

    def _cost(self, plan: Plan) -> tuple[bool, float]:
        """A dtype that the user named is overruled only if nothing else fits."""
        changed, seconds = plan.overrides.keys() & CHANGE_THE_RESULT, plan.step.seconds
        is_unwanted = any(map(self.job.config.is_given, changed))
        return is_unwanted, _WORTH_CHANGING_THE_RESULT * max(seconds, 1) if changed else seconds

    def _dtypes(self) -> list[dict[str, Any]]:
        config = self.job.config
        dtypes: list[dict[str, Any]] = [{}]
        if self.fixed_dtype:
            return dtypes
        if config.model.peft_config and not config.is_given(IN_4_BITS) and stack.has("bitsandbytes"):
            dtypes.append({IN_4_BITS: True})
        # A CPU without bfloat16 widens its products. A GPU would emulate them, and attention would grow.
        can_compute = not self.on_gpu or machine.has_bfloat16(on_gpu=True)
        if config.optimizer["name"] == "adam_mini" and can_compute and not config.model.in_bfloat16:
            dtypes.append({WEIGHTS_DTYPE: "bf16"})
        return dtypes

    def _teachers(self) -> list[dict[str, Any]]:
        config = self.job.config
        return [{}, {_STORED_TEACHER: True}] if config.teacher and not config.is_given(_STORED_TEACHER) else [{}]

    def _has_disk_for_teacher(self, plan: Plan) -> bool:
        room = _MOST_FOR_TEACHER if self.limits.disk is None else self.limits.disk // 2
        if _STORED_TEACHER not in plan.overrides:
            return True
        disk, seconds = plan.estimate.disk, plan.job.config.seconds
        if seconds:
            disk = Estimate(replace(plan.estimate.work, steps=math.ceil(seconds / plan.step.seconds))).disk
        return 0 < disk["teacher"] <= room

    def _savings(self) -> Iterator[dict[str, Any]]:
        """Yield the overrides that leave the numbers as they are, and save at least as much as the recipe does."""
        config, places = self.job.config, self._offload_places()
        memory, offloads = config.memory, places[places.index(config.memory.offload) :]
        recomputes = [True] if memory.activation_checkpointing else [False, True]
        found = [_Savings(offload, recompute, False) for offload in offloads for recompute in recomputes]
        streamed = [_Savings(offload, True, True) for offload in offloads if offload != "none" or self.job.sharded]
        for savings in streamed if memory.offload_weights else found + streamed:
            overrides: dict[str, Any] = {}
            if savings.offload != memory.offload:
                overrides["memory.offload"] = savings.offload
            if savings.offload_weights != memory.offload_weights:
                overrides["memory.offload_weights"] = True
            if savings.recompute != memory.activation_checkpointing and not savings.offload_weights:
                overrides["memory.activation_checkpointing"] = True
            if overridden(config, overrides).memory.saves_in_background:
                overrides["memory.background_save"] = False
            yield overrides

    def _offload_places(self) -> list[str]:
        """On a CPU, offloading to the host saves nothing."""
        has_host = self.on_gpu or self.job.config.memory.offload == "cpu"
        return ["none", "cpu", "disk"] if has_host else ["none", "disk"]

    def _with_generation_fitted(self, plan: Plan, traced: bool = True) -> Plan:
        """Halve the number of answers that are generated at once, until generating fits."""
        key = self.job.recipe.generation_batch_key
        if key is None:
            return plan
        place = plan.estimate.compute_place
        for size in _halvings(plan.job.generation_batch_size // 2):
            if plan.estimate.peak(place, "generating") <= getattr(self.limits, place):
                break
            plan = self._plan({**plan.overrides, key: size}, plan.microbatch_size, traced)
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
    return "Try a lower max_seq_len, or more ranks with fsdp_config.sharding_strategy=FULL_SHARD."


def _cause(plan: Plan) -> str:
    """Name what fills the first place that is too small."""
    place = next(iter(plan.overflows()))
    if place == "disk":
        return "Only the disk is too small: free some space, or set memory.offload_folder to a folder on a larger one."
    [(item, size)] = plan.estimate.items(place).most_common(1)
    return f"The largest item is {item}, at {machine.gibibytes(size)}, while {plan.estimate.fullest_phase(place)}."


def _first_that_fits(plans: Iterable[Plan]) -> Plan:
    """If none fits, return the last."""
    for plan in plans:
        if plan.fits:
            return plan
    return plan


def _changes_to_try(job: Job) -> Iterator[list[dict[str, Any]]]:
    """Yield kinds of change, each from its mildest form on."""
    config = job.config
    yield [{"max_seq_len": config.max_seq_len >> times} for times in (1, 2, 3) if config.max_seq_len >> times >= 64]
    if config.optimizer["name"] != "adam_mini":
        adam_mini = {"optimizer.name": "adam_mini"}
        yield [adam_mini, {**adam_mini, WEIGHTS_DTYPE: "bf16"}]
    if config.finetune and not config.model.peft_config:
        yield [{"model.peft_config": {"r": 16}}]
    if config.teacher and not config.stores_teacher:
        yield [{"distill.precompute": True}]
    if config.reference_models:
        yield [{"mixture.reference_models": None}]
    if job.pruning:
        yield [{"device_eval_batch_size": 1}]
        yield [{"prune.calibration_sequences": max(1, job.calibration_sequences // 4)}, {"prune.refit": False}]


def _as_yaml(value: Any) -> str:
    return shlex.quote(value if isinstance(value, str) else json.dumps(value))


def _halvings(size: int) -> list[int]:
    """Return `size`, its half, its quarter and so on, down to 1."""
    return [size >> times for times in range(size.bit_length())]

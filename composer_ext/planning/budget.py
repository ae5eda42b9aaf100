"""Settle the plan of a run that is starting: apply `memory.budget`, or refuse a run that cannot fit."""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import astuple, replace
from pathlib import Path

from composer_ext import machine
from composer_ext.config import checks
from composer_ext.config.job import Job
from composer_ext.errors import ConfigError
from composer_ext.parallel import collectives
from composer_ext.planning.estimate import Estimate
from composer_ext.planning.plan import CHANGE_THE_RESULT, Limits, Plan
from composer_ext.planning.search import Planner
from composer_ext.planning.workload import workload

log = logging.getLogger(__name__)

_TOLERANCE = 0.1  # The estimate's error. A run with no budget is refused only if it is over by more.

_SHARE_TO_USE = 0.8


def choose_plan(job: Job, precision: str, scratch: Path, resumed: bool, earlier: Mapping[str, str]) -> Plan:
    """Return the same plan on all ranks.

    Of the overrides of an `earlier` start's plan, those that the checkpoints depend on are kept. All else is planned
    afresh.
    """
    kept = {key: earlier[key] for key in CHANGE_THE_RESULT if key in earlier}
    job = checks.with_overrides(job, kept)
    # The plan travels from rank 0, but each machine keeps its own job, with its own paths and data files.
    planner = Planner(
        replace(job, domains=[], prompt_answers=None), _smallest_limits(job, scratch), precision, fixed_dtype=resumed
    )
    plan = collectives.on_first_rank(lambda: _plan_that_fits(planner))
    own_job = checks.with_overrides(job, {**plan.filled_in, **plan.overrides})
    return replace(plan, job=own_job, overrides={**kept, **plan.overrides}, scratch=scratch)


def generation_room_here(job: Job, precision: str) -> int:
    """For a command with no plan: the tokens in a batch of generated answers, the same on all ranks."""
    limits, job = Limits.here(job), replace(job, longest_sample=job.sample_length)
    estimate = Estimate(workload(job, limits.device is not None, precision, microbatch_size=1, traced=False))
    return min(collectives.gather(estimate.generation_room(int(_SHARE_TO_USE * (limits.device or limits.host or 0)))))


def warn_of_small_disk(plan: Plan, folder: Path) -> None:
    """What the run's `folder` holds already is taken to be part of the plan."""
    items = plan.estimate.disk.copy()
    if plan.job.config.memory.offload_folder:
        del items["scratch"]
    room = shutil.disk_usage(folder).free + sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if items.total() > room:
        log.warning(
            "save_folder: this run may need %s, and %s has room for %s. If it fills, free some space and run again.",
            ", ".join(f"{machine.gibibytes(size)} for {item}" for item, size in items.most_common()),
            folder,
            machine.gibibytes(room),
        )


def _smallest_limits(job: Job, scratch: Path) -> Limits:
    """Return the least that any rank has in each place."""
    try:
        scratch.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"memory.offload_folder: {scratch} cannot be written: {error.strerror}.") from error
    own = replace(Limits.here(job), disk=shutil.disk_usage(scratch).free)
    places = zip(*collectives.gather(astuple(own)), strict=True)
    return Limits(*(None if None in sizes else min(sizes) for sizes in places))


def _plan_that_fits(planner: Planner) -> Plan:
    memory = planner.job.config.memory
    if memory.budget is None:
        plan = planner.as_written()
        shortfalls = plan.shortfalls(margin=_TOLERANCE)
        hint = "\nmemory.budget=auto applies that choice. A size overrides what was found to be free."
    else:
        plan = planner.fastest()
        shortfalls = plan.shortfalls()
        if memory.budget_bytes and planner.on_gpu:  # The user has overruled the estimate, so the host is not checked.
            shortfalls = replace(plan, limits=replace(plan.limits, host=None)).shortfalls()
        hint = ""
    if shortfalls:
        raise ConfigError(
            f"memory.budget: this run needs {'; '.join(shortfalls)}.\n{plan.table()}\n{planner.advice()}{hint}"
        )
    if not plan.fits:
        log.warning("This run needs about %s, so it may run out. %s", "; ".join(plan.shortfalls()), planner.advice())
    if plan.arguments():
        log.info("memory.budget: %s", planner.advice())
    elif plan.time_note:
        log.info("%s", plan.time_note)
    return plan

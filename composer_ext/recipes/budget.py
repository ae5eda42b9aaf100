"""Check a run's plan before it loads weights, apply `memory.budget`, and explain running out of memory."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from composer_ext import machine
from composer_ext.config import checks
from composer_ext.config.load import overridden
from composer_ext.errors import ComposerExtError, ConfigError, first_line
from composer_ext.parallel import collectives
from composer_ext.recipes import record
from composer_ext.recipes.plan import Limits, Plan
from composer_ext.recipes.planner import BFLOAT16, Planner
from composer_ext.recipes.stage import Stage

log = logging.getLogger(__name__)

_ERROR = 0.1  # Of the estimate. A run is refused only if it is over by more.


@contextmanager
def within_budget(stage: Stage) -> Iterator[None]:
    """Give the stage its plan, and record the predicted peak beside the measured one."""
    job, earlier = stage.job, stage.summary.get("memory", {}).get("plan", {}).get("overrides", [])
    rounded = {BFLOAT16: "bf16"} if f"{BFLOAT16}=bf16" in earlier else {}
    job = checks.with_config(job, overridden(job.config, rounded))
    planner = Planner(job, _limits(stage), stage.runtime.precision, fixed_dtype=stage.resumed)
    plan = collectives.on_first_rank(lambda: _choose(planner))
    stage.adopt(plan := replace(plan, overrides={**rounded, **plan.overrides}))
    stage.note(memory={"plan": plan.describe()})
    stage.write_config()
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not any(
            words in str(error) for words in ("can't allocate memory", "out of memory")
        ):
            raise
        planner.fixed_dtype |= record.holds_work(stage.summary) or bool(stage.folder.checkpoints())
        raise ComposerExtError(
            f"Out of memory: {first_line(error):.160}\nThis was the plan:\n{plan.table()}\n{planner.next_step(plan)}\n"
            "The run resumes from its last checkpoint."
        ) from error
    measured = {"host": machine.peak_memory()}
    if plan.estimate.on_gpu:
        measured["device"] = torch.cuda.max_memory_reserved()
    peaks = {place: max(theirs[place] for theirs in collectives.gather(measured)) for place in measured}
    stage.note(memory={"plan": plan.describe(), "measured": peaks})
    log.info(
        "Peak memory: %s, against %s predicted.",
        machine.gibibytes(peaks.get("device", peaks["host"])),
        machine.gibibytes(plan.peak),
    )


def _limits(stage: Stage) -> Limits:
    """Return the limits of the rank that has least."""
    try:
        stage.scratch.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"memory.offload_folder: {stage.scratch} cannot be written: {error.strerror}.") from error
    everyone = collectives.gather(replace(Limits.here(stage.job), disk=shutil.disk_usage(stage.scratch).free))
    return min(everyone, key=lambda limits: (limits.device or 0, limits.host or 0))


def _choose(planner: Planner) -> Plan:
    budgeted = planner.job.config.memory.budget is not None
    plan = planner.fastest() if budgeted else planner.as_written()
    judged = plan
    if isinstance(planner.job.config.memory.budget, int) and planner.on_gpu:  # A size is the way past a wrong estimate.
        judged = replace(plan, limits=replace(plan.limits, host=None))
    if excess := judged.excess(0 if budgeted else _ERROR):
        hint = (
            "" if budgeted else "\nmemory.budget=auto applies that choice. A size overrides what was found to be free."
        )
        raise ConfigError(
            f"memory.budget: this run needs {'; '.join(excess)}.\n{plan.table()}\n{planner.advice()}{hint}"
        )
    if excess := plan.excess():
        log.warning("This run needs about %s, so it may run out. %s", "; ".join(excess), planner.advice())
    if plan.arguments():
        log.info("memory.budget: %s", planner.advice())
    return plan

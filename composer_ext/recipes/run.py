"""Run a recipe: do whatever an earlier start left undone, then export the model."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from composer_ext.checkpoint.location import open_folder
from composer_ext.config.checks import Job
from composer_ext.config.schema import Config
from composer_ext.errors import first_line
from composer_ext.parallel import collectives
from composer_ext.recipes import builders, training
from composer_ext.recipes.budget import within_budget
from composer_ext.recipes.runtime import Runtime
from composer_ext.recipes.self_play import SelfPlay
from composer_ext.recipes.stage import RESULT, Stage
from composer_ext.report import history, page

log = logging.getLogger(__name__)


def run(job: Job) -> dict[str, Any]:
    """Return the finished run's summary."""
    config = job.config
    _configure_cuda(config)
    runtime = Runtime.start(job.precision, config.dist_timeout)
    components = builders.Components(config)
    folder = open_folder(config.folder)
    collectives.on_first_rank(folder.lock)
    try:
        folder.require_shared()
        stage = Stage(job, runtime, folder)
        has_result = collectives.on_first_rank(lambda: folder.has(RESULT))
        key, goal = ("spin.rounds", config.spin.rounds) if config.spin else ("max_duration", config.max_duration)
        if stage.summary.get("finished") == goal and has_result:
            log.info("This run is already finished. To train on, raise %s.", key)
        else:
            log.info(
                "Running on %d %s rank(s) in %s.", collectives.world_size(), runtime.device.type, runtime.precision
            )
            stage.note_start()
            with _reporting(stage):
                with within_budget(stage), runtime.fast_products():
                    if stage.config.spin:
                        SelfPlay(stage, stage.config.spin).run()
                    else:
                        training.train(stage, components)
                stage.note(finished=goal, running=False)
        return stage.summary
    finally:
        if collectives.rank() == 0:
            folder.unlock()


def _configure_cuda(config: Config) -> None:
    settings = {"max_split_size_mb": config.max_split_size_mb, "expandable_segments": config.expandable_segments}
    if any(settings.values()):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ",".join(f"{key}:{value}" for key, value in settings.items() if value)


@contextmanager
def _reporting(stage: Stage) -> Iterator[None]:
    """Keep the run's events, and leave its report however it ends."""
    if collectives.rank():
        yield
        return
    folder = stage.folder
    try:
        with history.recording_events(folder.pull(history.EVENTS)):
            yield
    finally:
        try:
            page.write_report(folder.root, folder.location, stage.summary)
            for name in (history.EVENTS, page.NAME):
                folder.push(name)
        except Exception as error:  # It must not hide why the run stopped, nor fail one that has its model.
            log.warning("The report could not be written: %s", first_line(error))

"""What `composer-ext eval` measures. A run stands for its result, and lends the settings by which it held data out."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from composer_ext import recipes
from composer_ext.checkpoint.folder import Folder
from composer_ext.checkpoint.location import open_folder
from composer_ext.config import checks
from composer_ext.config.job import Job
from composer_ext.config.load import load, load_for_eval
from composer_ext.config.schema import Config
from composer_ext.data.reading import sources
from composer_ext.errors import ConfigError
from composer_ext.runs import names
from composer_ext.runs.saved import SavedRun

_LENT = (
    *("data_local", "max_seq_len", "seed", "precision"),
    *("eval_sequences", "eval_answers", "eval_subset_num_batches", "device_eval_batch_size"),
)


def of(models: Sequence[str], overrides: Sequence[str]) -> list[Job]:
    """The first run's settings apply to all models. A model that lies in a run's folder lends only the seed."""
    runs = {name: folder for name in models if (folder := run_at(name))}
    around = [folder for name in models if Path(name).is_dir() and (folder := run_at(str(Path(name).parent)))]
    paths = [_result_of(runs[name]) if name in runs else name for name in models]
    if around and not runs:
        jobs = lent_by(None, paths, overrides, {"seed": _config_of(around[0]).seed})
    else:
        jobs = lent_by(next(iter(runs.values()), None), paths, overrides)
    trained_on = {Path(_config_of(run).data_local or "").name for run in (*runs.values(), *around)}
    return [_with_whole_test_file(job, trained_on) for job in jobs]


def _with_whole_test_file(job: Job, trained_on: set[str]) -> Job:
    """A lone file with a name such as test.jsonl is held out whole, unless a run took its training data from it."""
    data_local = job.config.data_local
    if not sources.is_held_out_file(data_local) or Path(data_local or "").name in trained_on:
        return job
    return replace(job, domains=[replace(domain, train=[], held_out=domain.train) for domain in job.domains])


def lent_by(
    run: Folder | None, paths: Sequence[str], overrides: Sequence[str], lent: dict[str, Any] | None = None
) -> list[Job]:
    """Return a job for each model, with the data of any `run`."""
    recipe, answers = recipes.CONTINUE_PRETRAIN, None
    if run is not None:
        config = _config_of(run)
        lent = {key: config.lookup(key) for key in _LENT}
        if not any(override.startswith("data_local=") for override in overrides):
            if config.train_loader or config.eval_loader:
                raise ConfigError("data_local: name the data, since only a run takes its own loaders.")
            recipe = replace(recipe, reads=recipes.recipe_for(config).reads)
            if (record := SavedRun.read(run).record) and record.prompt_answers:
                from composer_ext.runs.folder import RunFolder
                from composer_ext.training.prompts import stored_answers

                answers = stored_answers(RunFolder(run, record.has_unchecked_models), record)
    jobs = [checks.check(load_for_eval(path, overrides, lent), recipe, 1, {}, download=True) for path in paths]
    return [replace(job, prompt_answers=answers) for job in jobs]


def run_at(location: str) -> Folder | None:
    if "://" not in location and not Path(location).expanduser().is_dir():
        return None
    folder = open_folder(location)
    return folder if folder.has(names.RECORD) and folder.has(names.CONFIG) else None


def _config_of(run: Folder) -> Config:
    return load(str(run.pull(names.CONFIG)))


def _result_of(run: Folder) -> str:
    from composer_ext.runs.result import verified_result

    record = SavedRun.read(run).record
    if record is None or record.finished is None or record.running:
        raise ConfigError(
            f"{run.location}: this run is not finished.\nTo measure its newest checkpoint, export that first."
        )
    return str(verified_result(run, record))

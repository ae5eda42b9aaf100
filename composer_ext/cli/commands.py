"""One function a command. Each checks its input first, and only then imports the libraries that take seconds."""

import json
import logging
import os
import re
import shutil
import warnings
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

from composer_ext import progress, recipes
from composer_ext.checkpoint.location import open_folder
from composer_ext.config.job import Job
from composer_ext.config.load import load, load_for_eval
from composer_ext.config.unused import warnings_for
from composer_ext.data.reading import first_records, sources, tasks
from composer_ext.errors import ConfigError
from composer_ext.files import atomic, for_terminal
from composer_ext.models.formats import FORMATS, USUAL
from composer_ext.report import answers, tables
from composer_ext.runs import names
from composer_ext.runs.saved import SavedRun

log = logging.getLogger(__name__)

_MOST_CANDIDATES = 10
LIBRARIES = ("composer", "llmfoundry", "streaming", "huggingface_hub")


def _show(text: str) -> None:
    print(for_terminal(text))


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _checked(arguments: Namespace, world_size: int, with_remote_folder: bool = False, download: bool = True) -> Job:
    """Check the recipe, and hold it against what its save_folder has, before anything is written there."""
    config = load(arguments.recipe, arguments.items)
    if "://" in config.folder and not with_remote_folder:
        return recipes.check(config, world_size, download=download)
    folder = open_folder(config.folder)
    saved = SavedRun.read(folder)
    job = recipes.check(config, world_size, saved.to_resume, download)
    saved.refuse_conflicts(job, folder)
    return job


def train(arguments: Namespace) -> None:
    """Run a recipe, or resume it."""
    job = _checked(arguments, int(os.environ.get("WORLD_SIZE", 1)), with_remote_folder=True)
    progress.bars_are_wanted = job.config.progress_bar
    if level := job.config.python_log_level:
        logging.basicConfig()
        warnings.simplefilter("default")
        for name in LIBRARIES:
            logging.getLogger(name).setLevel(level.upper())
    for change in job.fsdp.changes:
        log.info("%s", change)

    finished = recipes.train(job)
    if _is_first_rank():
        folder = job.config.folder.rstrip("/")
        _show(f"\n{tables.results_tables(finished.as_json())}\n")
        _show(f"The report is in {folder}/report.html\nThe model is in {folder}/{names.RESULT}")
        has_chats = finished.examples is not None
        for format in job.formats:
            path = f"{folder}/{names.export(format)}"
            _show(f"Its {format.name} export is {path}. To run it: {format.command(path, has_chats)}")
        if job.without_gguf:
            _show(job.without_gguf)


def check(arguments: Namespace) -> None:
    """Check a recipe and show what would run, without loading weights."""
    job = _checked(arguments, arguments.world_size, download=False)
    if sources.is_remote(job.config.data_local):
        log.info("data_local: it is remote, so it was not read. `composer-ext prepare` downloads and reads it.")
    elif job.config.data_local:
        first_records.check(job.answered_domains, job.recipe.reads)
    if job.trims and not sources.is_remote(job.config.data_local):
        from composer_ext.loading import sizing
        from composer_ext.loading.data import with_vocabulary

        job = with_vocabulary(sizing.with_sizes(job, sizing.gpu_memory()))
    for warning in warnings_for(job):
        log.warning("%s", warning)
    models = []
    if job.pruning is not None:
        source = job.pruning.source
        models = [("source", source), *(("target", source.resized(shape)) for shape in job.pruning.targets)]
    if arguments.json:
        result = {
            "world_size": arguments.world_size,
            "fsdp_config": job.fsdp.config,
            "changes": [asdict(change) for change in job.fsdp.changes],
            "shapes": [{"role": role, **model.as_dict()} for role, model in models],
            "domains": [domain.name for domain in job.domains],
        }
        _show(json.dumps(result, indent=2))
        return
    _show(f"The recipe is valid on {arguments.world_size} rank(s).")
    has_candidates = job.pruning is not None and len(job.pruning.targets) > 1
    for role, model in models[: 1 + _MOST_CANDIDATES]:
        label = "candidate" if role == "target" and has_candidates else role
        _show(f"{label}: {model.describe()}")
    if len(models) > 1 + _MOST_CANDIDATES:
        _show(f"and {len(models) - 1 - _MOST_CANDIDATES} more, which --json lists")
    _show(f"domains: {', '.join(domain.name for domain in job.domains) or 'those of train_loader'}")
    _print_list("fsdp_config", [f"{key}: {value}" for key, value in (job.fsdp.config or {}).items()], if_empty="null")
    _print_list("changes", [str(change) for change in job.fsdp.changes], if_empty="none")


def _print_list(title: str, lines: list[str], if_empty: str) -> None:
    _show("\n  ".join([f"{title}:", *lines]) if lines else f"{title}: {if_empty}")


def prepare(arguments: Namespace) -> None:
    """Tokenize a recipe's data ahead of its run, and show what will be trained on. No model and no GPU is needed."""
    job = _checked(arguments, 1)
    from composer_ext.cli import preview

    prepared = preview.prepare(job, arguments.show)
    _show(json.dumps(prepared, indent=2) if arguments.json else preview.as_text(prepared))


def plan(arguments: Namespace) -> None:
    """Itemise the memory that a recipe needs, and find the fastest settings that fit. No weights are loaded."""
    job = recipes.check(load(arguments.recipe, arguments.items), arguments.world_size, download=False)

    from composer_ext.loading import sizing
    from composer_ext.loading.data import with_real_lengths, with_vocabulary
    from composer_ext.planning.search import planner_for

    reads_data = (job.config.data_local or job.trims) and not sources.is_remote(job.config.data_local)
    given = job if reads_data else replace(job, domains=[])
    job = sizing.with_sizes(given, arguments.device_memory or sizing.gpu_memory())
    if reads_data:
        job, _ = with_real_lengths(with_vocabulary(job))
    planner = planner_for(job, arguments.device_memory, arguments.host_memory)
    written, fastest = planner.as_written(), planner.fastest()
    if arguments.json:
        choice = fastest.describe() if fastest.fits else None
        _show(json.dumps({"as_written": written.describe(), "choice": choice, "advice": planner.advice()}, indent=2))
        return
    if chosen := sizing.what_was_chosen(given, job):
        _show(chosen)
    device = "GPU" if planner.on_gpu else "CPU"
    _show(
        f"On {job.world_size} {device} rank(s) in {planner.precision}, in microbatches of {written.microbatch_size}:\n"
    )
    _show(f"{written.table()}\n")
    if written.fits:
        _show("\n".join(filter(None, ["This fits as it is.", written.time_note])))
        return
    _show(f"This needs {'; '.join(written.shortfalls())}.\n{planner.advice()}\n\n{fastest.table()}")


def verify(arguments: Namespace) -> None:
    """Check a checkpoint's files, or a run's, against their checksums."""
    from composer_ext.checkpoint import manifest, reader
    from composer_ext.runs.result import find

    checkpoint, result = find(arguments.checkpoint)
    if checkpoint:
        reader.verify(checkpoint)
        _show(f"{checkpoint}: a whole {manifest.format_of(checkpoint)} checkpoint.")
    if result:
        _show(f"{result}: the run's result, which is whole.")


def export(arguments: Namespace) -> None:
    """Write a run's result, a checkpoint or a model as a Hugging Face folder, a GGUF file or compressed-tensors."""
    from composer_ext.runs.result import is_model

    out = Path(arguments.out).expanduser().resolve()
    is_plain = not (arguments.items or is_model(arguments.checkpoint))
    format = FORMATS.get(arguments.format or (USUAL if out.suffix == ".gguf" else "" if is_plain else "bf16"))
    is_file = format is not None and format.is_gguf
    if out.exists() and (is_file or not out.is_dir() or any(out.iterdir())):
        raise ConfigError(
            f"{arguments.out}: this exists already. Name a new {'file' if is_file else 'or empty folder'}."
        )
    if format is not None:
        if arguments.adapter:
            raise ConfigError("--adapter: it takes a run or a checkpoint, and no format or settings.")
        from composer_ext.cli import exporting

        told = exporting.export(arguments.checkpoint, out, format, arguments.items)
        return _show(f"\n{told}") if _is_first_rank() else None

    from composer_ext.checkpoint import reader
    from composer_ext.export.checkpoints import export as write
    from composer_ext.runs.result import find

    checkpoint, result = find(arguments.checkpoint)
    if result and not arguments.adapter:
        with atomic(out) as scratch:
            shutil.copytree(result, scratch)  # No links: a write to the export must not reach the run's own.
    else:
        checkpoint = checkpoint or reader.locate(arguments.checkpoint)
        reader.verify(checkpoint)
        write(checkpoint, out, arguments.adapter)
    _show(f"The model is in {arguments.out}")


def evaluate(arguments: Namespace) -> None:
    """Compare models, or runs, on held-out data, domain by domain, and on tasks and prompts."""
    overrides = [item for item in arguments.items if re.match(r"[\w.]+=", item)]
    models = [item for item in arguments.items if item not in overrides]
    if not models:
        raise ConfigError("eval: name at least one model.")
    from composer_ext.cli import eval_jobs

    jobs = eval_jobs.of(models, overrides)
    for entry in jobs[0].foundry_tasks:
        if reason := tasks.why_not_ours(entry):
            raise ConfigError(f"icl_tasks: {entry.get('label')}: {reason}, so it is scored only during training.")

    from composer_ext.evaluation import comparison
    from composer_ext.evaluation.held_out import require_finite_losses

    measured = zip(models, comparison.of_jobs(jobs), strict=True)
    results = [{"model": name, **model.model_dump(), "tokens_per_second": speed} for name, (model, speed) in measured]
    for result in results:
        result["perplexity"] = {domain: tables.perplexity(loss) for domain, loss in result["loss"].items()}
    if _is_first_rank() and arguments.json:
        _show(json.dumps(json.loads(json.dumps(results), parse_constant=lambda not_finite: None), indent=2))
    elif _is_first_rank():
        by_name = {result["model"]: result for result in results}
        worse = answers.regressions(by_name, results[0], models[0])
        _show("\n\n".join([*worse, tables.comparison_table(results), *tables.comparisons(by_name)]))
    for result in results:
        require_finite_losses(result["model"], result["loss"])


def sample(arguments: Namespace) -> None:
    """Have a model write text, on which to prune it if you lack its training data."""
    path = Path(arguments.out)
    if path.suffix.lower() != ".jsonl" or path.exists():
        raise ConfigError(f"{path}: name a new file that ends in .jsonl.")
    job = recipes.check(load_for_eval(arguments.model, [f"max_seq_len={arguments.tokens}"]), 1)

    from composer_ext.training import sampling

    sampling.write_samples(job, path, arguments.documents)
    if _is_first_rank():
        _show(f"The text is in {path}")


def report(arguments: Namespace) -> None:
    """Build report.html from a run that is finished, running or killed."""
    from composer_ext.report import history, page

    folder = open_folder(arguments.folder)
    record = SavedRun.read(folder).record
    if record is None:
        raise ConfigError(f"{arguments.folder}: it holds no {names.RECORD}, so it is no run's save_folder.")
    for name in (history.METRICS, history.EVENTS, names.CONFIG):
        folder.pull(name)
    page.write_report(folder.root, folder.location, record.as_json())
    folder.push(history.REPORT)
    _show(f"The report is in {folder.root / history.REPORT}")

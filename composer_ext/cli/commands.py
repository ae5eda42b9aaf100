"""One function a command. Each checks its input first, and only then imports the libraries that take seconds."""

import json
import logging
import math
import os
import re
import warnings
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from composer_ext.config import checks
from composer_ext.config.load import load, load_for_eval
from composer_ext.errors import ConfigError
from composer_ext.recipes import record
from composer_ext.report import tables

log = logging.getLogger(__name__)

LIBRARIES = ("composer", "llmfoundry", "streaming", "huggingface_hub")


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _checked(arguments: Namespace, world_size: int) -> checks.Job:
    job = checks.check(load(arguments.recipe, arguments.items), world_size)
    summary = record.read(Path(job.config.folder).expanduser() / record.NAME)
    if summary is not None and record.holds_work(summary):
        record.refuse_changes(summary, record.identity(job.config), job.config.folder)
    return job


def train(arguments: Namespace) -> None:
    """Run a recipe, or resume it."""
    job = _checked(arguments, int(os.environ.get("WORLD_SIZE", 1)))
    if level := job.config.python_log_level:
        logging.basicConfig()
        warnings.simplefilter("default")
        for name in LIBRARIES:
            logging.getLogger(name).setLevel(level.upper())
    for change in job.fsdp.changes:
        log.info("%s", change)

    from composer_ext.recipes.run import RESULT, run

    summary = run(job)
    if _is_first_rank():
        folder = job.config.folder.rstrip("/")
        print(f"\n{tables.closing_table(summary['models'])}\n")
        print(f"The report is in {folder}/report.html\nThe model is in {folder}/{RESULT}")


def check(arguments: Namespace) -> None:
    """Check a recipe and show what would run, without loading weights."""
    job = _checked(arguments, arguments.world_size)
    source = job.source
    shapes = (
        [] if source is None else [("source", source), *(("target", source.resized(shape)) for shape in job.targets)]
    )
    if arguments.json:
        result = {
            "world_size": arguments.world_size,
            "fsdp_config": job.fsdp.config,
            "changes": [asdict(change) for change in job.fsdp.changes],
            "shapes": [{"role": role, **asdict(model.shape), "parameters": model.parameters} for role, model in shapes],
            "domains": [domain.name for domain in job.domains],
        }
        print(json.dumps(result, indent=2))
        return
    print(f"The recipe is valid on {arguments.world_size} rank(s).")
    for role, model in shapes:
        label = "candidate" if role == "target" and len(shapes) > 2 else role
        print(f"{label}: {model.shape}; {model.parameters:,} parameters")
    print(f"domains: {', '.join(domain.name for domain in job.domains) or 'those of train_loader'}")
    print(
        "fsdp_config:" + ("".join(f"\n  {key}: {value}" for key, value in (job.fsdp.config or {}).items()) or " null")
    )
    print("changes:" + ("".join(f"\n  {change}" for change in job.fsdp.changes) or " none"))


def plan(arguments: Namespace) -> None:
    """Itemise the memory that a recipe needs, and find the fastest settings that fit. No weights are loaded."""
    job = checks.check(load(arguments.recipe, arguments.items), arguments.world_size)

    from composer_ext.recipes.planner import planner_for

    planner = planner_for(job, arguments.device_memory, arguments.host_memory)
    written, fastest = planner.as_written(), planner.fastest()
    if arguments.json:
        choice = None if fastest.excess() else fastest.describe()
        print(json.dumps({"as_written": written.describe(), "choice": choice, "advice": planner.advice()}, indent=2))
        return
    device = "GPU" if planner.on_gpu else "CPU"
    print(f"On {job.world_size} {device} rank(s) in {planner.precision}, in microbatches of {written.rows}:\n")
    print(f"{written.table()}\n")
    if not written.excess():
        print("This fits as it is.")
        return
    print(f"This needs {'; '.join(written.excess())}.\n{planner.advice()}\n\n{fastest.table()}")


def verify(arguments: Namespace) -> None:
    """Check a checkpoint's files against their checksums."""
    from composer_ext.checkpoint import manifest, reader

    path = reader.locate(arguments.checkpoint)
    reader.verify(path)
    print(f"{path}: a whole {manifest.format_of(path)} checkpoint.")


def export(arguments: Namespace) -> None:
    """Convert a checkpoint of any format to a Hugging Face folder."""
    out = Path(arguments.out).expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{arguments.out}: this exists already. Name a new or empty folder.")

    from composer_ext.checkpoint import reader
    from composer_ext.checkpoint.export import export as write

    path = reader.locate(arguments.checkpoint)
    reader.verify(path)
    write(path, out, arguments.adapter)
    print(f"The model is in {arguments.out}")


def evaluate(arguments: Namespace) -> None:
    """Compare models on held-out data, domain by domain."""
    overrides = [item for item in arguments.items if re.match(r"[\w.]+=", item)]
    names = [item for item in arguments.items if item not in overrides]
    if not names:
        raise ConfigError("eval: name at least one model.")
    jobs = [checks.check(load_for_eval(name, overrides), 1) for name in names]

    from composer_ext.recipes.evaluation import measure_job

    results = [{"model": name, **measure_job(job)} for name, job in zip(names, jobs, strict=True)]
    for result in results:
        result["perplexity"] = {domain: math.exp(loss) for domain, loss in result["loss"].items()}
    if _is_first_rank():
        print(json.dumps(results, indent=2) if arguments.json else tables.comparison_table(results))


def report(arguments: Namespace) -> None:
    """Build report.html from a run that is finished, running or killed."""
    from composer_ext.checkpoint.location import open_folder
    from composer_ext.report import history, page

    folder = open_folder(arguments.folder)
    summary = record.read(folder.pull(record.NAME))
    if summary is None:
        raise ConfigError(f"{arguments.folder}: it holds no {record.NAME}, so it is no run's save_folder.")
    for name in (history.METRICS, history.EVENTS, "config.yaml"):
        folder.pull(name)
    page.write_report(folder.root, folder.location, summary)
    folder.push(page.NAME)
    print(f"The report is in {folder.root / page.NAME}")

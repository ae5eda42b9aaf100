"""What the benchmarks share."""

import json
import statistics
import time
from pathlib import Path
from unittest.mock import patch

import torch

from composer_ext.pruning.methods import one_shot
from composer_ext.report.tables import mean, table
from tests.support.ranks import Ranks
from tests.support.recipes import run_all

SMOL = "HuggingFaceTB/SmolLM2-135M"


def show(*rows):
    print(
        table([[f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]), flush=True
    )


def wait_for_gpu():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def median_seconds(contenders, rounds):
    """Time each function in turn, round after round, so that a slow spell of the machine hits all alike."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, function in contenders.items():
            started = time.perf_counter()
            function()
            wait_for_gpu()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def in_new_process(function, *arguments):
    """Run `function` in a fresh process that has its imports done, and return its result and its seconds."""
    process = Ranks(1, _timed, function, arguments, threads=torch.get_num_threads(), gpu=True)
    codes, [result] = process.wait(seconds=24 * 3600)
    assert codes == [0], result
    return result


def _timed(function, arguments):
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def _run(command, pruner):
    with patch.object(one_shot, "prune_source", pruner or one_shot.prune_source):
        run_all(command)


def run_recipe(recipe, folder, *overrides, pruner=None):
    """Return each model's mean held-out loss, and the run's seconds. A run that `folder` holds is not repeated."""
    took = Path(folder) / "seconds"
    if not took.exists():
        command = ["train", recipe, f"save_folder={folder}", "save_interval=1000000ba", *overrides]
        took.write_text(str(in_new_process(_run, command, pruner)[1]))
    models = json.loads((Path(folder) / "summary.json").read_text())["models"]
    return {name: mean(model["loss"]) for name, model in models.items()}, round(float(took.read_text()))

"""The seconds that `make prune` takes up to the end of its recovery, and its gap, here and in other checkouts."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import show
from composer_ext.report.tables import mean


def until_recovered(checkout, folder, settings=()):
    own_python = Path(checkout, ".venv/bin/python").absolute()
    command = [
        own_python if own_python.exists() else sys.executable,
        "train.py",
        "yamls/prune.yaml",
        f"save_folder={folder}",
        *("max_duration=32ba", "max_seq_len=256", "global_train_batch_size=2"),  # The same work in every release.
        *settings,
    ]
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=checkout, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        assert any(line.startswith("Comparing") for line in run.stdout), "the run failed"
        seconds = time.perf_counter() - started
        run.kill()
    models = json.loads((folder / "summary.json").read_text())["models"]
    models.setdefault("recovered", models["cut"])  # If training did harm.
    return round(seconds), *(mean(models[row]["loss"]) - mean(models["source"]["loss"]) for row in ("cut", "recovered"))


def compare(checkouts, work, settings=()):
    rows = [[each, *until_recovered(each, work / f"main-{number}", settings)] for number, each in enumerate(checkouts)]
    show(["checkout", "seconds", "gap: cut", "recovered"], *rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("others", type=Path, nargs="*")
    given = parser.parse_args()
    compare([*given.others, Path()], given.work.resolve())

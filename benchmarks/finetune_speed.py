"""Fine-tuning SmolLM2-135M, against the Hugging Face Trainer."""

import argparse
import itertools
import json
import shutil
import statistics
from pathlib import Path

from benchmarks.common import show
from benchmarks.shapes import DISK, LEAN, long_examples, long_examples_file, measured, train
from composer_ext.report.history import read_lines

LENGTH, STEPS = 512, 3


def ours(work, *settings):
    """Return the median seconds of a step after the first, and the peak GiB."""
    folder = work / "run"
    shutil.rmtree(folder, ignore_errors=True)
    common = [long_examples(work), f"max_seq_len={LENGTH}", f"max_duration={STEPS}ba", "eval_sequences=1"]
    common += ["precision=fp32", "optimizer.lr=5e-5", "global_train_batch_size=2", "callbacks.speed_monitor={}"]
    _, peak, _ = train("finetune", folder, *common, *settings)
    return step_seconds(
        [3600 * row["time/train"] for row in read_lines(folder / "metrics.jsonl") if "time/train" in row]
    ), peak


def step_seconds(ends):
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    work = parser.parse_args().work
    peak, _ = measured("-m", "benchmarks.stock_trainer", str(long_examples_file(work)), str(LENGTH), str(STEPS))
    theirs = step_seconds(json.loads((work / "steps.json").read_text()))
    imports = [
        measured("-c", f"import {name}")[0] for name in ("benchmarks.stock_trainer", "composer_ext.recipes.prune")
    ]
    rows = [["2 sequences a step", "tokens/s", "peak GiB", "above the imports"]]
    rows.append(["Hugging Face Trainer", round(2 * LENGTH / theirs), peak, peak - imports[0]])
    for name, settings in {"fast": [], "lean": [*LEAN, DISK]}.items():
        seconds, peak = ours(work, *settings)
        rows.append([name, round(2 * LENGTH / seconds), peak, peak - imports[1]])
    show(*rows)

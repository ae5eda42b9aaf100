"""1,000 seeded faults across prune, finetune and spin, on tiny models: kills, damaged files and full disks.

After each, the same command must export the unbroken run's model byte for byte, or stop and name the cause. The full
disk is a real one: a small tmpfs, which takes root to mount (`sudo`, or `unshare --user --map-root-user --mount`).
"""

import argparse
import collections
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import show
from tests.support import models
from tests.support.faults import Trials

# The recipe, its settings, its ranks, and its share of the faults.
CASES = {
    "prune": ("prune", [], 1, 0.22),
    "prune, 2 ranks": ("prune", [], 2, 0.06),
    "prune by shear": ("shear", ["eval_interval=2ba"], 1, 0.10),
    "finetune": ("finetune", [], 1, 0.20),
    "finetune, LoRA, disk offload": ("finetune", ["model.peft_config.r=4", "memory.offload=disk"], 1, 0.12),
    "spin": ("spin", ["spin.mix_previous=true"], 1, 0.30),
}
KINDS = {"kill": 0.3, "damage": 0.5, "fill_disk": 0.2}
VERDICTS = ("same", "named", "other")


def run_case(name, count, seed, work):
    recipe, settings, ranks, _ = CASES[name]
    root = Path(tempfile.mkdtemp(dir=work))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", root], check=True)
    try:
        data = work / ("sums.jsonl" if recipe in ("finetune", "spin") else "corpus")
        trials = Trials(recipe, settings, ranks, work / "source", data, root, Path(tempfile.mkdtemp(dir=work)))
        rng, counts = random.Random(f"{seed}/{name}"), collections.Counter()
        for kind, share in KINDS.items():
            for _ in range(round(count * share)):
                outcome = getattr(trials, kind)(rng)
                counts[kind, outcome.verdict] += 1
                if outcome.verdict != "same":
                    print(f"{outcome.verdict}: {name}: {outcome.fault}: {outcome.detail}", flush=True)
        return counts
    finally:
        subprocess.run(["umount", "--lazy", root], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="cases that run at once")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as threads:
        work = Path(scratch)
        models.save_model(work / "source")
        models.save_corpus(work / "corpus")
        models.write_records(work / "sums.jsonl", models.questions(100))
        largest_first = sorted(CASES, key=lambda name: -CASES[name][3])
        running = {
            name: threads.submit(run_case, name, arguments.faults * CASES[name][3], arguments.seed, work)
            for name in largest_first
        }
        counts = {name: running[name].result() for name in CASES}
    total = sum(counts.values(), collections.Counter())
    rows = [
        [name, *(sum(found[kind, verdict] for kind in KINDS) for verdict in VERDICTS)] for name, found in counts.items()
    ]
    rows += [[f"all, {kind}", *(total[kind, verdict] for verdict in VERDICTS)] for kind in KINDS]
    show(["faults", "same model", "stopped, cause named", "other"], *rows)
    return any(total[kind, "other"] for kind in KINDS)


if __name__ == "__main__":
    sys.exit(main())

"""What offload adds to a step of 8 microbatches of 1,024 tokens.

One process for each setting trains the same model. They take turns, a microbatch each, so that a slow spell
hits all alike.
"""

import argparse
import multiprocessing
import shutil
import statistics
import time
from pathlib import Path
from unittest.mock import patch

from composer import Callback

from benchmarks.common import show, wait_for_gpu
from benchmarks.shapes import DISK, INSTRUCT, WEIGHTS, long_examples
from composer_ext.training import builders
from tests.support.recipes import run_all

RECOMPUTE = "memory.activation_checkpointing=true"
# In pairs: without the offload, and with it. Offloaded weights are always recomputed.
SETTINGS = [[], [DISK], [RECOMPUTE], [DISK, WEIGHTS]]


class Turns(Callback):
    """A step's first turn includes what comes before its first microbatch, and its last includes the optimizer."""

    def __init__(self, place, barrier, results):
        self.place, self.barrier, self.results = place, barrier, results

    def _wait(self, turns):
        for _ in range(turns):
            self.barrier.wait()

    def _begin_turn(self):
        self._wait(self.place + 1)
        self.started = time.perf_counter()

    def _end_turn(self):
        wait_for_gpu()
        self.seconds += time.perf_counter() - self.started
        self._wait(self.barrier.parties - self.place)

    def batch_start(self, state, logger):
        self.seconds, self.microbatches = 0.0, 0
        self._begin_turn()

    def before_forward(self, state, logger):
        if self.microbatches:
            self._end_turn()
            self._begin_turn()
        self.microbatches += 1

    def batch_end(self, state, logger):
        self._end_turn()
        self.results.put((self.place, self.seconds))


def train(command, turns):
    try:
        with patch.object(builders, "callbacks", lambda _: [turns]):
            run_all(command)
    except BaseException:
        turns.barrier.abort()
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default=INSTRUCT)
    parser.add_argument("--steps", type=int, default=3, help="that are timed, after one that is not")
    arguments = parser.parse_args()
    common = [f"model.pretrained_model_name_or_path={arguments.model}", long_examples(arguments.work)]
    common += ["max_seq_len=1024", "global_train_batch_size=8", "device_train_microbatch_size=1", "optimizer.lr=1e-5"]
    common += [f"max_duration={arguments.steps + 1}ba", "eval_first=false", "eval_sequences=1"]
    context = multiprocessing.get_context("spawn")
    barrier, results, processes = context.Barrier(len(SETTINGS)), context.SimpleQueue(), []
    for place, settings in enumerate(SETTINGS):
        folder = arguments.work / f"run-{place}"
        shutil.rmtree(folder, ignore_errors=True)
        command = ["train", "finetune", f"save_folder={folder}", *common, *settings]
        processes.append(context.Process(target=train, args=(command, Turns(place, barrier, results))))
        processes[-1].start()
    for process in processes:
        process.join()
        assert process.exitcode == 0
    seconds = [[] for _ in SETTINGS]
    while not results.empty():
        place, took = results.get()
        seconds[place].append(took)
    medians = [statistics.median(each[1:]) for each in seconds]
    rows = [["settings", "seconds of each step", "median", "added"]]
    for place, settings in enumerate(SETTINGS):
        added = f"{medians[place] / medians[place - 1] - 1:+.1%}" if place % 2 else ""
        rows.append([" ".join(settings), " ".join(f"{took:.1f}" for took in seconds[place]), medians[place], added])
    show(*rows)


if __name__ == "__main__":
    main()

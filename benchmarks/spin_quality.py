"""Self-play on SmolLM2-135M-Instruct round by round, beside plain fine-tuning that is given as many seconds.

Both use their recipes' defaults and the built-in questions. Seconds count generating, scoring and training, and leave
out loading, saving and evaluating. Both are judged on the same held-out pairs: a real answer, and the starting model's.
"""

import argparse
import time
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.common import show
from composer_ext import recipes
from composer_ext.config.load import load
from composer_ext.loading.data import Data
from composer_ext.objectives.pairs import Pairs, answer_scores, collate_pairs
from composer_ext.resumable.row_store import RowStore
from composer_ext.training.callbacks.progress import Progress
from tests.support.recipes import run_all, summary

seconds = 0.0


def counted(function):
    def wrapper(*arguments):
        global seconds
        started = time.perf_counter()
        function(*arguments)
        seconds += (time.perf_counter() - started) * ("held-out" not in str(getattr(arguments[0], "folder", "")))

    return wrapper


def on_batches(after):
    """Count the time of each batch, then call `after(state)`."""

    def end(self, state, logger):
        global seconds
        seconds += time.perf_counter() - self.batch_started
        after(state)

    start = lambda self, state, logger: setattr(self, "batch_started", time.perf_counter())  # noqa: E731
    return patch.multiple(Progress, batch_start=start, batch_end=end)


@torch.no_grad()
def judge(model, pairs):
    batches = [collate_pairs([[pairs[number]]]) for number in range(len(pairs))]
    scores = torch.cat([answer_scores(model, batch) for batch in batches])
    lengths = torch.stack([(batch["labels"] != -100).sum(1) for batch in batches])
    per_token = scores / lengths
    return float(-scores[:, 0].sum() / lengths[:, 0].sum()), float((per_token[:, 0] > per_token[:, 1]).float().mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a new folder")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    folder, budgets, tuned = arguments.work / "spin", [], []
    with patch.object(RowStore, "fill", counted(RowStore.fill)), on_batches(lambda state: None):
        for number in range(1, arguments.rounds + 1):
            run_all(["train", "spin", f"save_folder={folder}", f"spin.rounds={number}", "precision=fp32"])
            budgets.append(seconds)

    data = Data(recipes.check(load("spin"), 1))
    rows = RowStore(folder / "round-0" / "held-out-pairs").rows
    pairs = Pairs([rows[number] for number in sorted(rows)], {name: d.held_out for name, d in data.domains.items()})

    def check(state):
        if seconds >= budgets[len(tuned)]:
            tuned.append(judge(state.model.model, pairs))
        if len(tuned) == len(budgets):
            raise StopIteration

    seconds = 0.0
    try:
        with on_batches(check):  # With no end in view, the rate is constant.
            settings = [
                "precision=fp32",
                "optimizer.lr=5e-5",
                "scheduler=null",
                "max_duration=99ep",
                "eval_first=false",
            ]
            run_all(["train", "finetune", f"save_folder={arguments.work / 'plain'}", *settings])
    except StopIteration:
        rounds = summary(folder)["rounds"].values()
    plain = [("", ""), *tuned]
    show(
        ["round", "seconds", "self-play: loss", "prefers real", "margin", "plain: loss", "prefers real"],
        *(
            [number, round(spent), found["loss"], found["prefers_real"], found["margin"], *other]
            for number, (spent, found, other) in enumerate(zip([0, *budgets], rounds, plain, strict=True))
        ),
    )

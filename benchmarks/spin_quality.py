"""Give a model that is already fine-tuned on some data the same time of self-play, and of more fine-tuning."""

import argparse
from pathlib import Path

from benchmarks.common import in_new_process, show
from composer_ext import scores
from composer_ext.models.hub import MODEL_KEY
from tests.support.recipes import run_all, summary


def row(name, model):
    errors = model["standard_errors"]
    marks = (f"{model[score.name]:.1%} ±{100 * errors[score.name]:.1f}" for score in scores.SCORES)
    return [name, *marks, *model["loss"].values()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, help="with one domain")
    parser.add_argument("work", type=Path)
    parser.add_argument("--duration", default="6min")
    parser.add_argument("--prompts", type=int, default=192, help="of a round: about as many as it has time to train on")
    parser.add_argument("--rates", nargs="+", default=["2e-6", "2e-5"], help="of self-play")
    given = parser.parse_args()
    both = [f"{MODEL_KEY}={given.model}", f"data_local={given.data}", f"max_duration={given.duration}"]
    both += ["max_seq_len=auto", "eval_sequences=32"]
    playing = ["spin", f"spin.prompts={given.prompts}", "spin.max_new_tokens=128"]
    runs = {f"spin-{rate}": [*playing, f"optimizer.lr={rate}"] for rate in given.rates}
    runs["finetune"] = ["finetune", "seed=18"]  # Another order than the first time.
    for name, settings in runs.items():
        in_new_process(run_all, ["train", *settings, *both, f"save_folder={given.work / name}"])
    show(
        ["", *(score.label for score in scores.SCORES), "loss"],
        *(row(f"{name}: {key}", model) for name in runs for key, model in summary(given.work / name)["models"].items()),
    )

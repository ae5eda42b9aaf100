"""Predicted against measured peak memory, over runs that vary the model, length, recipe, offload and ranks."""

import argparse
import shutil
from pathlib import Path

from benchmarks.common import show
from benchmarks.shapes import BF16, DISK, LEAN, SHARD, WEIGHTS, long_examples, random_model, train

ON_THE_HUB = {
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M",
    "pythia-160m": "EleutherAI/pythia-160m",
    "gpt2": "openai-community/gpt2",
}
LITTLE_TEXT = "prune.calibration_sequences=8"
# The recipe, the model, its length, the ranks and other settings. Only the last two were used to correct the planner.
RUNS = [
    ("finetune", "gemma-3-270m", 512, 1, []),
    ("finetune", "qwen3-0.6b", 256, 1, [WEIGHTS, "model.peft_config.r=8"]),
    ("finetune", "SmolLM2-360M", 384, 1, [WEIGHTS, BF16, *LEAN]),
    ("finetune", "mixtral-small", 448, 1, [DISK]),
    ("finetune", "pythia-160m", 320, 2, [SHARD, *LEAN]),
    ("continue_pretrain", "gpt2", 1024, 1, [*LEAN, "optimizer.name=decoupled_adamw"]),
    ("distill", "pythia-160m", 256, 1, ["distill.teacher=EleutherAI/pythia-70m", "distill.precompute=true"]),
    ("prune", "phi-3-small", 256, 1, [LITTLE_TEXT, "prune.target={hidden_size: 768, intermediate_size: 2048}"]),
    ("shear", "pythia-160m", 128, 1, [LITTLE_TEXT, "prune.target.intermediate_size=1536"]),
    ("dpo", "pythia-160m", 448, 1, LEAN),
    ("finetune", "olmoe-small", 512, 1, [DISK]),
    ("dpo", "gpt2", 384, 1, [DISK]),
]


def model_setting(name, work):
    return f"model.pretrained_model_name_or_path={ON_THE_HUB[name]}" if name in ON_THE_HUB else random_model(name, work)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--runs", nargs="+", type=int, default=range(len(RUNS)), help="their positions in RUNS")
    arguments = parser.parse_args()
    rows = [["settings", "recipe", "model", "tokens", "ranks", "predicted GiB", "measured GiB", "error"]]
    for recipe, model, length, ranks, settings in (RUNS[number] for number in arguments.runs):
        folder = arguments.work / "run"
        common = [
            model_setting(model, arguments.work),
            f"max_seq_len={length}",
            "max_duration=2ba",
            "optimizer.lr=1e-5",
        ]
        common += ["global_train_batch_size=2", "eval_sequences=1", "save_interval=1ba"]
        common += [long_examples(arguments.work, count=8)] * (recipe in ("finetune", "dpo"))
        shutil.rmtree(folder, ignore_errors=True)
        predicted, peak, _ = train(recipe, folder, *common, *settings, ranks=ranks)
        rows.append([" ".join(settings), recipe, model, length, ranks, predicted, peak, f"{predicted / peak - 1:+.0%}"])
        show(rows[-1])
    show(*rows)

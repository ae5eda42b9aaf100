"""Predicted against measured peak memory, over runs that vary the model, length, recipe, offload and ranks."""

import argparse
import shutil
from pathlib import Path

from benchmarks.common import SMOL, show
from benchmarks.shapes import BF16, LEAN, long_examples, train

MODELS = {"smol": SMOL, "pythia": "EleutherAI/pythia-70m", "gpt2": "distilbert/distilgpt2"}
DISK, SHARD = "memory.offload=disk", "fsdp_config.sharding_strategy=FULL_SHARD"
ONE = "device_train_microbatch_size=1"
RUNS = [
    ("shear", "smol", 96, 1, ["prune.calibration_sequences=4", DISK]),
    ("continue_pretrain", "gpt2", 768, 1, [*LEAN, DISK]),
    ("prune", "smol", 192, 1, ["prune.calibration_sequences=4"]),
    ("finetune", "smol", 640, 1, []),
    ("finetune", "smol", 192, 1, [*LEAN, DISK]),
    ("finetune", "pythia", 384, 1, [*LEAN, BF16]),
    ("finetune", "gpt2", 384, 1, ["model.peft_config.r=16"]),
    ("finetune", "pythia", 768, 1, ["optimizer.name=decoupled_adamw", "memory.offload=cpu"]),
    ("finetune", "pythia", 256, 2, []),
    ("finetune", "gpt2", 256, 2, [DISK]),
    ("finetune", "gpt2", 128, 2, [SHARD]),
    ("continue_pretrain", "pythia", 2048, 1, [ONE]),
    ("spin", "gpt2", 256, 1, ["spin={rounds: 1, prompts: 2}"]),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--runs", nargs="+", type=int, default=range(len(RUNS)), help="their positions in RUNS")
    arguments = parser.parse_args()
    rows = [["settings", "recipe", "model", "tokens", "ranks", "predicted GiB", "measured GiB", "error"]]
    for recipe, model, length, ranks, settings in (RUNS[number] for number in arguments.runs):
        folder = arguments.work / "run"
        common = [f"model.pretrained_model_name_or_path={MODELS[model]}", f"max_seq_len={length}", "max_duration=2ba"]
        common += ["global_train_batch_size=2", "eval_sequences=1", "save_interval=1ba"]
        common += [long_examples(arguments.work)] * (recipe in ("finetune", "spin"))
        shutil.rmtree(folder, ignore_errors=True)
        predicted, peak, _ = train(recipe, folder, *common, *settings, ranks=ranks)
        rows.append([" ".join(settings), recipe, model, length, ranks, predicted, peak, f"{predicted / peak - 1:+.0%}"])
        show(rows[-1])
    show(*rows)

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
    ("finetune", "smol", 1024, 1, []),
    ("finetune", "smol", 512, 1, [*LEAN, DISK]),
    ("finetune", "smol", 256, 1, [*LEAN, BF16]),
    ("finetune", "smol", 512, 1, ["model.peft_config.r=16"]),
    ("finetune", "pythia", 1024, 1, ["optimizer.name=decoupled_adamw", "memory.offload=cpu"]),
    ("finetune", "gpt2", 512, 2, []),
    ("finetune", "pythia", 512, 2, [DISK]),
    ("finetune", "smol", 256, 2, [SHARD]),
    ("continue_pretrain", "smol", 256, 1, [ONE]),
    ("continue_pretrain", "gpt2", 1024, 1, [*LEAN, DISK]),
    ("prune", "smol", 256, 1, ["prune.calibration_sequences=8"]),
    ("shear", "smol", 128, 1, ["prune.calibration_sequences=8", DISK]),
    ("spin", "pythia", 512, 1, ["spin={rounds: 1, prompts: 2}"]),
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

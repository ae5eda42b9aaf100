"""Peak resident memory of large shapes with random weights: trained on 1,024 tokens, or cut and refitted."""

import argparse
import shutil
from pathlib import Path

from benchmarks.common import show
from benchmarks.shapes import BF16, DISK, LEAN, WEIGHTS, long_examples, measured, random_model, train

ONE, TWO = "global_train_batch_size=1", "global_train_batch_size=2"
TRAINING = ["max_seq_len=1024", BF16, *LEAN, "optimizer.lr=1e-5", "scheduler=null", "eval_first=false"]
QLORA = ["model.peft_config.r=16", "model.load_in_4bit=true", "optimizer.lr=1e-4", "scheduler=null"]
# Both the hidden size and the FFN shrink, which is the refit that holds most.
TO_4B = ["prune.target={hidden_size: 3072, intermediate_size: 7424}", "memory.budget=8GiB"]
TO_HALF = ["prune.target={hidden_size: 768, intermediate_size: 1792}", "prune.calibration_sequences=8", WEIGHTS]
# The recipe, the model, its settings, and the durations to run it to, one after another.
CASES = {
    "falcon": ("finetune", "falcon-rw-1b", [*TRAINING, TWO], ["1ba", "2ba"]),
    "falcon-disk": ("finetune", "falcon-rw-1b", [*TRAINING, TWO, DISK], ["1ba", "2ba"]),
    "falcon-weights": ("finetune", "falcon-rw-1b", [*TRAINING, TWO, WEIGHTS], ["1ba", "2ba"]),
    "phi-disk": ("finetune", "phi-2", [*TRAINING, ONE, DISK], ["1ba"]),
    "phi-weights": ("finetune", "phi-2", [*TRAINING, ONE, WEIGHTS], ["1ba", "2ba"]),
    "phi-spin": ("spin", "phi-2", [*TRAINING[:-1], ONE, DISK, "spin={rounds: 1, prompts: 1}"], ["1ba"]),
    "8b-lora": ("finetune", "llama-8b", [*TRAINING, ONE, WEIGHTS, "model.peft_config.r=16"], ["1ba"]),
    "8b-qlora": ("finetune", "llama-8b", [*QLORA, ONE, "max_seq_len=1024"], ["1ba"]),
    "8b-cut": ("prune", "llama-8b", [*TO_4B, "prune.calibration_sequences=4"], ["0ba"]),
    "8b-cut-all-text": ("prune", "llama-8b-1-layer", [*TO_4B, "data_local=null"], ["0ba"]),
    "shallow-cut": ("prune", "llama-8-layers", TO_HALF, ["0ba"]),
    "deep-cut": ("prune", "llama-32-layers", TO_HALF, ["0ba"]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder with 70 GB free")
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "plan", "export"], default=[*CASES, "plan", "export"])
    arguments = parser.parse_args()
    work, rows = arguments.work, [["case", "to", "predicted GiB", "measured GiB", "seconds"]]
    for case in arguments.cases:
        if case == "plan":
            model = random_model("llama-70b", work, weights=False)
            sharded = ["max_seq_len=4096", "fsdp_config={}", "--world-size=8", "--device-memory=80GiB"]
            rows.append([case, "", "", *measured("-m", "composer_ext", "plan", "finetune", model, *sharded)])
            continue
        if case == "export":
            model = random_model("llama-8b-1-layer", work).partition("=")[2]
            command = ["export", model, f"{work}/8b.gguf", "eval_sequences=1"]
            rows.append([case, "", "", *measured("-m", "composer_ext", *command)])
            continue
        recipe, name, settings, durations = CASES[case]
        common = [random_model(name, work), long_examples(work), "eval_sequences=1"]
        for duration in durations:
            rows.append([case, duration, *train(recipe, work / case, *common, *settings, f"max_duration={duration}")])
            show(rows[0], rows[-1])
        for folder in (case, name):
            shutil.rmtree(work / folder)
    show(*rows)

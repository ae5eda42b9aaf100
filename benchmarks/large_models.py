"""Peak resident memory of the falcon-rw-1b and phi-2 shapes, with all weights trained on 1,024 tokens."""

import argparse
import shutil
from pathlib import Path

from benchmarks.common import show
from benchmarks.shapes import BF16, LEAN, long_examples, measured, random_model, train

DISK, TWO = "memory.offload=disk", "global_train_batch_size=2"
# The recipe, the model, its settings, and the durations to run it to, one after another.
CASES = {
    "falcon-disk": ("finetune", "falcon-rw-1b", [DISK, TWO], ["1ba", "2ba"]),
    "falcon": ("finetune", "falcon-rw-1b", [TWO], ["1ba", "2ba"]),
    "phi-disk": ("finetune", "phi-2", [DISK, "global_train_batch_size=1"], ["1ba"]),
    "phi-spin": ("spin", "phi-2", [DISK, "global_train_batch_size=1", "spin={rounds: 1, prompts: 1}"], ["1ba"]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder with 40 GB free")
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "plan"], default=[*CASES, "plan"])
    arguments = parser.parse_args()
    work, rows = arguments.work, [["case", "to", "predicted GiB", "measured GiB", "seconds"]]
    for case in arguments.cases:
        if case == "plan":
            model = random_model("llama-70b", work, weights=False)
            sharded = ["max_seq_len=4096", "fsdp_config={}", "--world-size=8", "--device-memory=80GiB"]
            rows.append([case, "", "", *measured("-m", "composer_ext", "plan", "finetune", model, *sharded)])
            continue
        recipe, name, settings, durations = CASES[case]
        common = [random_model(name, work), long_examples(work), "max_seq_len=1024", "eval_sequences=1", BF16, *LEAN]
        for duration in durations:
            result = train(
                recipe,
                work / case,
                *common,
                *settings,
                "scheduler=null",
                "eval_first=false",
                f"max_duration={duration}",
            )
            rows.append([case, duration, *result])
            show(rows[0], rows[-1])
        shutil.rmtree(work / case)
    show(*rows)

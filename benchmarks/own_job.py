"""Fine-tune SmolLM2-135M on a task, prune it to a size, and have llama.cpp's server answer the task's test file."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError

from benchmarks.common import SMOL, in_new_process, show
from benchmarks.quantization import speed
from composer_ext import scores
from composer_ext.models.hub import MODEL_KEY
from tests.support.llama_cpp import serving
from tests.support.recipes import run_all

AT_ONCE = 16


def served(model, records):
    def is_exact(record):
        try:
            text, _ = answer(record["prompt"])
        except HTTPError:  # The server refuses an answer that is no UTF-8.
            return False
        return scores.of_answer(text, record["response"])["exact_match"]

    with serving(model, AT_ONCE) as answer, ThreadPoolExecutor(AT_ONCE) as pool:
        exact = sum(pool.map(is_exact, records)) / len(records)
    return f"{model.stat().st_size / 2**20:.1f}", f"{exact:.1%}", speed(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("test", type=Path, help="JSON Lines with a prompt and a response")
    parser.add_argument("work", type=Path)
    parser.add_argument("--size", default="22MiB")
    parser.add_argument("--duration", default="40min")
    given = parser.parse_args()
    tuned, small, data = given.work / "tuned", given.work / "small", f"data_local={given.data}"
    tuning = ["finetune", f"{MODEL_KEY}={SMOL}", f"save_folder={tuned}", "export.formats=[q8_0]"]
    pruning = ["prune", f"{MODEL_KEY}={tuned}/huggingface", f"save_folder={small}", f"max_duration={given.duration}"]
    pruning += [f"prune.target.size={given.size}", "prune.target.vocab_size=auto"]
    in_new_process(run_all, ["train", *tuning, data], ["train", *pruning, data])
    records = [json.loads(line) for line in given.test.read_text().splitlines()]
    show(
        ["", "MiB", "exact match", "tokens/s"],
        ["fine-tuned, q8_0", *served(tuned / "exports" / "q8_0.gguf", records)],
        ["pruned, q4_0", *served(small / "exports" / "q4_0.gguf", records)],
    )

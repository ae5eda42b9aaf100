"""Fine-tune SmolLM2-135M on a task, prune it to a size, and have llama.cpp's server answer the task's test file."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from urllib.error import HTTPError

from benchmarks.common import SMOL, in_new_process, show
from benchmarks.quantization import llama, speed
from composer_ext import scores
from composer_ext.models.hub import MODEL_KEY
from tests.support.llama_cpp import serving
from tests.support.recipes import run_all

AT_ONCE = 64  # From 32 on, llama.cpp multiplies with BLAS, which in some builds is ten times as fast.


def served(name, model, records):
    def is_exact(record):
        try:
            text, _ = answer(record["prompt"])
        except HTTPError as error:
            if error.code != HTTPStatus.INTERNAL_SERVER_ERROR:  # Which is its reply if the answer is no UTF-8.
                raise
            return None
        return scores.of_answer(text, record["response"])["exact_match"]

    with serving(model, AT_ONCE) as answer, ThreadPoolExecutor(AT_ONCE) as pool:
        results = list(pool.map(is_exact, records))
    exact = f"{results.count(True) / len(records):.1%}"
    show(
        ["", "MiB", "exact match", "refused", "tokens/s"],
        [name, f"{model.stat().st_size / 2**20:.1f}", exact, results.count(None), speed(model)],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("test", type=Path, help="JSON Lines with a prompt and a response")
    parser.add_argument("work", type=Path)
    parser.add_argument("--size", default="22MiB")
    parser.add_argument("--duration", default="30min")
    given = parser.parse_args()
    tuned, small, data = given.work / "tuned", given.work / "small", f"data_local={given.data}"
    tuning = ["finetune", f"{MODEL_KEY}={SMOL}", f"save_folder={tuned}", "export.formats=[q8_0]"]
    pruning = ["prune", f"{MODEL_KEY}={tuned}/huggingface", f"save_folder={small}", f"max_duration={given.duration}"]
    pruning += [f"prune.target.size={given.size}", "prune.target.vocab_size=auto"]
    in_new_process(run_all, ["train", *tuning, data], ["train", *pruning, data])
    records = [json.loads(line) for line in given.test.read_text().splitlines()]
    served("fine-tuned, q8_0", tuned / "exports" / "q8_0.gguf", records)
    served("pruned, q4_0", small / "exports" / "q4_0.gguf", records)
    # A build can be far slower with one format than with another.
    llama("quantize", "--allow-requantize", tuned / "exports" / "q8_0.gguf", given.work / "tuned.gguf", "q4_0")
    print(f"The fine-tuned model in q4_0 writes {speed(given.work / 'tuned.gguf')} tokens/s.")

"""Fine-tune SmolLM2-135M on a task, prune it to a size, and have llama.cpp's server answer the task's test file."""

import argparse
import json
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.common import SMOL, in_new_process, show
from benchmarks.quantization import speed
from composer_ext import scores
from composer_ext.models.hub import MODEL_KEY
from tests.support.ranks import free_port
from tests.support.recipes import run_all

AT_ONCE = 16


@contextmanager
def serving(model):
    """Yield a function from a prompt to its greedy answer."""
    port, local = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    address = f"http://127.0.0.1:{port}"

    def answer(prompt):
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 200}
        with local.open(f"{address}/v1/chat/completions", json.dumps(body).encode()) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    def is_ready():
        with suppress(OSError), local.open(f"{address}/health"):
            return True

    command = ["llama-server", "-m", model, "--port", port, "--parallel", AT_ONCE, "-c", 512 * AT_ONCE, "--log-disable"]
    with subprocess.Popen(list(map(str, command))) as server:
        try:
            while not is_ready():
                assert server.poll() is None, "llama-server did not start"
                time.sleep(0.2)
            yield answer
        finally:
            server.terminate()


def served(model, records):
    with serving(model) as answer, ThreadPoolExecutor(AT_ONCE) as pool:
        answers = list(pool.map(answer, [record["prompt"] for record in records]))
    marks = [scores.of_answer(text, record["response"]) for text, record in zip(answers, records, strict=True)]
    exact = sum(mark["exact_match"] for mark in marks) / len(records)
    return f"{model.stat().st_size / 2**20:.1f}", f"{exact:.1%}", speed(model)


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
    show(
        ["", "MiB", "exact match", "tokens/s"],
        ["fine-tuned, q8_0", *served(tuned / "exports" / "q8_0.gguf", records)],
        ["pruned, q4_0", *served(small / "exports" / "q4_0.gguf", records)],
    )

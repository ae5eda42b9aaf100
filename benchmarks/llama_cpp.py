"""Convert an export to GGUF, and compare llama.cpp's greedy tokens with those of transformers."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import show
from tests.support.ranks import free_port

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "In this paper, we show that",
    "Q: Why is the sky blue?\nA:",
]
TOKENS = 32


def post(port, path, **body):
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode())
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(300):
        try:
            with without_proxy.open(request) as response:
                return json.load(response)
        except urllib.error.URLError:  # It is still loading.
            time.sleep(0.2)
    raise TimeoutError("llama-server does not answer.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--converter", required=True, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--server", default="llama-server")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.export)
    model = AutoModelForCausalLM.from_pretrained(arguments.export).float()
    rows, port = [["prompt", "same prompt tokens", "same greedy tokens"]], free_port()
    with tempfile.TemporaryDirectory() as folder:
        gguf = f"{folder}/model.gguf"
        convert = [sys.executable, arguments.converter, arguments.export, "--outtype", "f32", "--outfile", gguf]
        subprocess.run(convert, check=True, stderr=subprocess.DEVNULL)
        options = f"--host 127.0.0.1 --port {port} -c 256 -ctk f32 -ctv f32 -fa off --log-disable".split()
        with subprocess.Popen([arguments.server, "-m", gguf, *options]) as server:
            try:
                for prompt in PROMPTS:
                    ids = tokenizer(prompt)["input_ids"]
                    ours = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=TOKENS)[0, len(ids) :]
                    theirs = post(port, "completion", prompt=ids, n_predict=TOKENS, temperature=0, return_tokens=True)
                    same_prompt = post(port, "tokenize", content=prompt, add_special=True)["tokens"] == ids
                    rows.append([repr(prompt), same_prompt, theirs["tokens"] == ours.tolist()])
            finally:
                server.terminate()
    show(*rows)
    sys.exit(not all(all(row[1:]) for row in rows[1:]))


if __name__ == "__main__":
    main()

"""Run llama.cpp's programs, which `make test-slow` installs, and make tokenizers of the kinds that it knows."""

import json
import shutil
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from composer_ext.models import llama_cpp
from tests.support.models import VOCABULARY, documents
from tests.support.ranks import free_port

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not on the PATH")
TEXTS = ["the cat sees 12 + 345 owls.", "  Don't\tstop:\n\nnaïve 猫 🦉 HELLOworld's", "x = f(1,2);  // a  b"]


def run(program, model, *arguments):
    command = [f"llama-{program}", "-m", str(model), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@contextmanager
def serving(model, at_once=1):
    """Yield a function from a prompt to its greedy answer, and whether that ended.

    `llama-completion` would not do: it prints from a thread, and a small model is done before that has printed.
    """
    port, local = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    address = f"http://127.0.0.1:{port}"

    def answer(prompt):
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 200}
        with local.open(f"{address}/v1/chat/completions", json.dumps(body).encode()) as reply:
            [choice] = json.load(reply)["choices"]
        return choice["message"]["content"], choice["finish_reason"] == "stop"

    def is_ready():
        with suppress(OSError), local.open(f"{address}/health"):
            return True

    command = ["llama-server", "-m", model, "--port", port, "--parallel", at_once, "-c", 512 * at_once, "--log-disable"]
    with subprocess.Popen(list(map(str, command))) as server:
        try:
            while not is_ready():
                assert server.poll() is None, "llama-server did not start"
                time.sleep(0.2)
            yield answer
        finally:
            server.terminate()


def tokens(model, text):
    return json.loads(run("tokenize", model, "--ids", "--no-escape", "--log-disable", "-p", text))


def last_logits(model, text):
    with tempfile.TemporaryDirectory() as folder:
        exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-c", "256", "--no-warmup", "--no-escape"]
        run("debug", model, "-p", text, "--save-logits", "--logits-output-dir", folder, *exact)
        [file] = (path for path in Path(folder).glob("*.bin") if not path.stem.endswith("tokens"))
        return torch.from_numpy(np.fromfile(file, np.float32))


def _trained(tokenizer, **options):
    trainer = trainers.BpeTrainer(show_progress=False, **options)
    tokenizer.train_from_iterator([*documents("pets", 50), *documents("sums", 50), *TEXTS * 20], trainer)
    return tokenizer


def tokenizer_like(name, size=VOCABULARY + 100):
    """`name` is llama.cpp's for its rules."""
    if name == llama_cpp.SENTENCEPIECE:
        return _sentencepiece(size)
    pattern, skips_merges = next(rules for rules, known in llama_cpp._SPLITTERS.items() if known == name)
    first = {"bytes": [], "digits bytes": [pre_tokenizers.Digits(individual_digits=True)]}.get(pattern)
    rules = [pre_tokenizers.Split(Regex(pattern), "isolated")] if first is None else first
    tokenizer = Tokenizer(models.BPE(ignore_merges=skips_merges))
    by_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=first is not None)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*rules, by_bytes]), decoders.ByteLevel()
    _trained(tokenizer, vocab_size=size - 1, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.add_special_tokens(["<eos>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")


def _sentencepiece(size):
    """As Llama 2's was converted: every pair that makes a token is a merge, in the order of the tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    learned = _trained(tokenizer, vocab_size=size - 259, limit_alphabet=40).get_vocab()
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(learned, key=learned.get)]
    pairs = [(text[:cut], text[cut:]) for text in texts[259:] for cut in range(1, len(text))]
    merges = [pair for pair in pairs if all(part in learned for part in pair)]
    words = {text: id_ for id_, text in enumerate(texts)}
    tokenizer = Tokenizer(models.BPE(words, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials)

"""Large models with random weights, long examples for them, and a way to measure a whole command."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers

from composer_ext import stack
from composer_ext.data.reading import builtin
from composer_ext.models import hub
from composer_ext.stack import configs
from composer_ext.tensors.streaming import LazyTensor, write_weights

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIGS = {
    "falcon-rw-1b": transformers.FalconConfig(
        num_hidden_layers=24, hidden_size=2048, num_attention_heads=32, vocab_size=50304,
        alibi=True, bias=True, multi_query=False, parallel_attn=False,
    ),
    "phi-2": transformers.PhiConfig(
        num_hidden_layers=32, hidden_size=2560, intermediate_size=10240, num_attention_heads=32, vocab_size=51200,
        partial_rotary_factor=0.4,
    ),
    "gemma-3-270m": transformers.Gemma3TextConfig(
        num_hidden_layers=18, hidden_size=640, intermediate_size=2048, num_attention_heads=4, num_key_value_heads=1,
        vocab_size=262144, sliding_window=512,
    ),
    "qwen3-0.6b": transformers.Qwen3Config(
        num_hidden_layers=28, hidden_size=1024, intermediate_size=3072, num_attention_heads=16, num_key_value_heads=8,
        vocab_size=151936, tie_word_embeddings=True,
    ),
    "olmoe-small": transformers.OlmoeConfig(
        num_hidden_layers=6, hidden_size=768, intermediate_size=512, num_attention_heads=12, num_experts=24,
        num_experts_per_tok=4,
    ),
    "mixtral-small": transformers.MixtralConfig(
        num_hidden_layers=5, hidden_size=640, intermediate_size=1792, num_attention_heads=10, num_key_value_heads=2,
        num_local_experts=8, vocab_size=49152,
    ),
    "phi-3-small": transformers.Phi3Config(
        num_hidden_layers=8, hidden_size=1024, intermediate_size=4096, num_attention_heads=16, vocab_size=49152,
    ),
    "llama-small": transformers.LlamaConfig(
        num_hidden_layers=4, hidden_size=256, intermediate_size=1024, num_attention_heads=8,
        num_key_value_heads=2, vocab_size=8192, tie_word_embeddings=True,
    ),
    "llama-135m": transformers.LlamaConfig(
        num_hidden_layers=30, hidden_size=576, intermediate_size=1536, num_attention_heads=9,
        num_key_value_heads=3, vocab_size=49152, tie_word_embeddings=True,
    ),
    "llama-1b": transformers.LlamaConfig(
        num_hidden_layers=16, hidden_size=2048, intermediate_size=8192, num_attention_heads=32,
        num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192, tie_word_embeddings=True,
    ),
    "llama-8b": transformers.LlamaConfig(
        num_hidden_layers=32, hidden_size=4096, intermediate_size=14336, num_attention_heads=32,
        num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192,
    ),
    "llama-8b-1-layer": transformers.LlamaConfig(
        num_hidden_layers=1, hidden_size=4096, intermediate_size=14336, num_attention_heads=32,
        num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192,
    ),
    **{
        f"llama-{depth}-layers": transformers.LlamaConfig(
            num_hidden_layers=depth, hidden_size=1024, intermediate_size=3584, num_attention_heads=8,
            num_key_value_heads=2, vocab_size=49152,
        )
        for depth in (8, 32)
    },
    "llama-70b": transformers.LlamaConfig(
        num_hidden_layers=80, hidden_size=8192, intermediate_size=28672, num_attention_heads=64,
        num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192,
    ),
}  # fmt: skip
LEAN = ["memory.activation_checkpointing=true", "device_train_microbatch_size=1"]
BF16, SHARD = "model.master_weights_dtype=bf16", "fsdp_config.sharding_strategy=FULL_SHARD"
DISK, WEIGHTS = "memory.offload=disk", "memory.offload_weights=true"


def random_model(name, work, weights=True, tokenizer=None):
    folder = Path(work) / name
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        skeleton = hub.empty_model(CONFIGS[name], torch.bfloat16)
        noise = (0.02 * torch.randn(1 << 24)).bfloat16()

        def values(key, weight):
            if weight.ndim == 1:
                return torch.full(weight.shape, float("bias" not in key))
            return noise.roll(int(torch.randint(len(noise), ()))).repeat(-(-weight.numel() >> 24) + 1)[: weight.numel()]

        lazy = {
            key: LazyTensor(tuple(weight.shape), torch.bfloat16, lambda key=key, weight=weight: values(key, weight))
            for key, weight in skeleton.named_parameters()
        }
        if weights:
            write_weights(folder, lazy)
        (tokenizer or transformers.AutoTokenizer.from_pretrained(INSTRUCT)).save_pretrained(folder)
        setattr(skeleton.config, stack.DTYPE, torch.bfloat16)  # The plan reads it.
        configs.write(skeleton.config, folder)
    return f"model.pretrained_model_name_or_path={folder}"


def long_examples(work, count=64):
    return f"data_local={long_examples_file(work, count)}"


def long_examples_file(work, count=64):
    """Return examples, with a worse answer each, that fill 1,024 tokens and are nearly all answer."""
    path = Path(work) / f"long-{count}.jsonl"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        code = "".join(record.value for record in builtin.DOMAINS["anything"]["code"]())
        parts = [code[start : start + 8000] for start in range(0, 2 * count * 8000, 8000)]
        rows = (
            {"prompt": "Write code.", "chosen": a, "rejected": b} for a, b in zip(parts[::2], parts[1::2], strict=True)
        )
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def measured(*command, ranks=1):
    """Run a Python command in a new process. Return the peak resident GiB of any one process, and the seconds."""
    launcher = ["-m", "composer.cli.launcher", "-n", str(ranks)] if ranks > 1 else []
    # A process starts with its parent's peak, so a small one goes between.
    report = "import os, subprocess, sys; p = subprocess.Popen(sys.argv[1:], stdout=2); print(*(r := os.wait4(p.pid, 0))[1:2], r[2].ru_maxrss)"  # noqa: E501
    started = time.perf_counter()
    environment = {"OMP_NUM_THREADS": str(max(1, os.cpu_count() // ranks)), **os.environ}
    output = subprocess.check_output(
        [sys.executable, "-c", report, sys.executable, *launcher, *command], env=environment
    )
    status, peak = map(int, output.split())
    assert status == 0, command
    return peak / 2**20, time.perf_counter() - started


def train(recipe, folder, *overrides, ranks=1):
    """Return a run's predicted and measured peaks in GiB, and its seconds."""
    peak, seconds = measured("train.py", recipe, f"save_folder={folder}", *overrides, ranks=ranks)
    plan = json.loads((Path(folder) / "summary.json").read_text())["memory"]["plan"]
    return plan["host"]["peak"] / 2**30, peak, seconds

"""Run the bundled recipes on a tiny model, as the command line does."""

import contextlib
import io
import json

from safetensors.torch import load_file

from composer_ext.cli import main
from composer_ext.report.history import read_lines
from tests.support.models import largest_difference

TINY_TARGET = ["num_hidden_layers=2", "num_attention_heads=4", "num_key_value_heads=2", "intermediate_size=32"]


def tiny(recipe, model, corpus, folder, *overrides):
    """Return the command line of a short fp32 run."""
    settings = [
        f"model.pretrained_model_name_or_path={model}",
        f"data_local={corpus}",
        f"save_folder={folder}",
        "max_seq_len=16",
        "max_duration=6ba",
        "global_train_batch_size=4",
        "save_interval=2ba",
        "precision=fp32",
        "eval_sequences=5",
        "eval_answers=0",
        "export.formats=[]",
        "optimizer.lr=1e-3",
        "algorithms.gradient_clipping.clipping_threshold=0.5",
    ]
    if recipe in ("prune", "shear"):
        settings += [f"prune.target.{size}" for size in TINY_TARGET]
    if recipe in ("finetune", "spin", "dpo"):
        settings += ["max_seq_len=64"]
    if recipe == "spin":
        settings += ["spin.prompts=10", "spin.max_new_tokens=8", "max_duration=4ba"]
    return ["train", recipe, *settings, *overrides]


def run_all(*commands):
    for command in commands:
        assert main(command) == 0, command


def said_by(command):
    """Return the exit code of a command, and what it wrote."""
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        return main(command), output.getvalue()


def weights(folder):
    return load_file(folder / "huggingface" / "model.safetensors")


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def assert_trained(folder, start):
    """Runs that are compared must have moved their weights by far more than the tolerance."""
    assert largest_difference(weights(folder), load_file(start / "model.safetensors")) > 1e-3


def loaded_batches(folder):
    """Return the batch of each checkpoint that the run resumed from. Equal weights do not show a resume."""
    events = [event["text"] for event in read_lines(folder / "events.jsonl")]
    return [int(text.split()[-1].rstrip(".")) for text in events if text.startswith("Loaded ")]

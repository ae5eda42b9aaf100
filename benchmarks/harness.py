"""Score a multiple-choice task with `composer-ext eval` and with lm-evaluation-harness, which must be installed."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml
from transformers import AutoTokenizer

from benchmarks.common import show


def ours(model, questions):
    task = {"label": "task", "dataset_uri": str(questions), "icl_task_type": "multiple_choice", "num_fewshot": [0]}
    tasks = json.dumps([{**task, "continuation_delimiter": "\nAnswer: "}])
    options = [f"icl_tasks={tasks}", "icl_seq_len=1024", "eval_sequences=1", "precision=fp32", "--json"]
    [result] = json.loads(subprocess.check_output([sys.executable, "-m", "composer_ext", "eval", model, *options]))
    return result["tasks"]["task/0-shot"]["accuracy"]


def theirs(model, questions, folder):
    """Return its `acc`, its `acc_norm`, and the accuracy that its log-likelihoods give per token."""
    task = {
        "task": "task",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(questions)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{ query | trim }}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "task.yaml").write_text(yaml.safe_dump(task))
    options = ["--model_args", f"pretrained={model},dtype=float32", "--device", "cpu", "--batch_size", "8"]
    output = ["--include_path", folder, "--tasks", "task", "--log_samples", "--output_path", folder / "out"]
    subprocess.run([sys.executable, "-m", "lm_eval", *options, *output], check=True, stdout=subprocess.DEVNULL)
    [file] = folder.rglob("samples_*.jsonl")
    samples, tokenizer = list(map(json.loads, file.read_text().splitlines())), AutoTokenizer.from_pretrained(model)

    def is_right_per_token(sample):
        lengths = [len(tokenizer.tokenize(f" {choice}")) for choice in sample["doc"]["choices"]]
        likelihoods = [float(likelihood) for likelihood, _ in sample["filtered_resps"]]
        return np.argmax(np.divide(likelihoods, lengths)) == sample["doc"]["gold"]

    return np.mean([[sample["acc"], sample["acc_norm"], is_right_per_token(sample)] for sample in samples], axis=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("questions", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        harness = theirs(arguments.model, arguments.questions.resolve(), Path(scratch))
    header = ["ours", "its acc", "its acc_norm", "its likelihoods per token"]
    show(header, [ours(arguments.model, arguments.questions), *harness])

"""`composer-ext prepare`: tokenize a recipe's data, and show what a run would train on."""

import itertools
from collections import Counter
from typing import Any

import numpy as np

from composer_ext.config.job import Job
from composer_ext.data.tokenizing import statistics
from composer_ext.data.tokenizing.examples import Example
from composer_ext.errors import ConfigError
from composer_ext.loading import data_notes, sizing
from composer_ext.loading.data import Data
from composer_ext.report.tables import table

_OPEN, _CLOSE = "[[", "]]"
_MOST_FILES = 10


def prepare(job: Job, shown: int) -> dict[str, Any]:
    """Fill the token cache, log what a run would warn of, and describe the data and its first `shown` samples."""
    if job.config.train_loader:
        raise ConfigError("train_loader: prepare works on data_local. llm-foundry's loaders tokenize as they train.")
    data = Data(sizing.with_sizes(job, sizing.gpu_memory()))
    data_notes.log_counts(data.counts())
    data_notes.log_left_out(data.domains)
    domains = {}
    for domain in job.domains:
        tokenized = data.domains[domain.name]
        domains[domain.name] = {
            "train": {"files": [source.name for source in domain.train], **statistics.sizes(tokenized.train)},
            "held_out": {"files": [source.name for source in domain.held_out], **statistics.sizes(tokenized.held_out)},
            "counts": dict(sum((Counter(file.counts) for file in tokenized.files), Counter())),
            "held_out_also_trained": tokenized.held_out_also_trained,
        }
    assert data.order is not None
    drawn = [data.order.draw(quietly=True) for _ in range(shown)]
    samples = [{"domain": name, "parts": _parts(data.domains[name].train[index], data)} for name, index in drawn]
    return {"domains": domains, "samples": samples}


def _parts(sample: Example | np.ndarray, data: Data) -> list[dict[str, Any]]:
    """Divide a sample into runs of tokens that are trained on, and runs that are not."""
    ids, trained, rejected, *_ = Example.from_sample(sample)
    runs = itertools.groupby(zip(ids.tolist(), trained.tolist(), strict=True), key=lambda pair: pair[1])
    parts = [
        {"text": data.tokenizer.decode([id_ for id_, _ in run]), "trained": is_trained} for is_trained, run in runs
    ]
    if len(rejected) and data.reads_pairs:
        parts.append({"text": data.tokenizer.decode(rejected), "trained": True, "rejected": True})
    return parts


def as_text(prepared: dict[str, Any]) -> str:
    lines = []
    for name, domain in prepared["domains"].items():
        parts = {"trained on": domain["train"], "held out": domain["held_out"]}
        columns = [key for key in domain["train"] if key != "files"]
        rows = [[label, *(f"{part[key]:,}" for key in columns)] for label, part in parts.items()]
        lines += [f"Domain {name}", table([["", *columns], *rows])]
        for label, part in parts.items():
            more = [f"and {len(part['files']) - _MOST_FILES:,} more"] * (len(part["files"]) > _MOST_FILES)
            lines.append(
                f"{label}: {', '.join([*part['files'][:_MOST_FILES], *more]) or 'documents drawn by the seed'}"
            )
        if counts := {key: count for key, count in domain["counts"].items() if "/" not in key}:
            lines.append(", ".join(f"{key.replace('_', ' ')}: {count:,}" for key, count in counts.items()))
        lines.append("")
    for number, sample in enumerate(prepared["samples"], 1):
        text = "".join(map(_marked, sample["parts"]))
        lines += [f"Sample {number}, from {sample['domain']}. What is in {_OPEN} {_CLOSE} is trained on.", text, ""]
    return "\n".join(lines).rstrip()


def _marked(part: dict[str, Any]) -> str:
    heading = "\nRejected in place of the last answer:\n" if part.get("rejected") else ""
    return heading + (_OPEN + part["text"] + _CLOSE if part["trained"] else part["text"])

"""Have a model write text, to stand in for the data that it was trained on."""

import json
from pathlib import Path

import numpy as np

from composer_ext import files
from composer_ext.config.job import Job
from composer_ext.data.tokenizing import encoding
from composer_ext.errors import ConfigError
from composer_ext.generation import sampler
from composer_ext.loading.data import load_tokenizer
from composer_ext.loading.frozen import FrozenModels
from composer_ext.models import hub
from composer_ext.parallel import collectives
from composer_ext.parallel.runtime import Runtime
from composer_ext.resumable.row_store import Row, RowStore

_BATCH = 32


def write_samples(job: Job, path: Path, documents: int) -> None:
    """Write JSON Lines. Each document is drawn from the model's own distribution, from the start of a text on."""
    config = job.config
    runtime = Runtime.start(job.precision, config.dist_timeout)
    tokenizer = load_tokenizer(job)
    bos = encoding.leading_bos(tokenizer)
    start = np.array([tokenizer.eos_token_id if bos is None else bos])
    frozen = FrozenModels(job, runtime)
    model = frozen.load(config.source, frozen.like_training())

    def sample(numbers: list[int]) -> list[Row]:
        prompts, limits = [start] * len(numbers), [config.max_seq_len - 1] * len(numbers)
        seeds = [[config.seed, number] for number in numbers]
        with runtime.autocast():
            drawn = sampler.generate(model, prompts, seeds, limits, {tokenizer.eos_token_id}, temperature=1, top_p=1)
        return [{"text": tokenizer.decode(ids, skip_special_tokens=True)} for ids in drawn]

    unfinished = path.with_name(f".{path.name}.unfinished")
    version = job.commit_of(config.source) or collectives.on_first_rank(lambda: hub.checksum_of_folder(config.source))
    store = RowStore(unfinished / files.fingerprint([config.source, version, config.max_seq_len]))
    missing = store.missing(documents)
    store.fill([missing[first : first + _BATCH] for first in range(0, len(missing), _BATCH)], sample, "Sampling")

    def finish() -> None:
        if path.exists():
            raise ConfigError(f"{path}: this was made meanwhile. Move it and run again, which samples nothing twice.")
        rows = (store.rows[number] for number in range(documents))
        files.write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows if row["text"]))
        files.remove(unfinished)

    collectives.on_first_rank(finish)

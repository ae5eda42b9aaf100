"""What a step of `distill` moves and waits for on the pretended GPU."""

import argparse
import shutil
from pathlib import Path

from benchmarks import shapes
from benchmarks.common import show
from tests.support import pretend
from tests.support.models import save_corpus, save_model
from tests.support.ranks import on_ranks
from tests.support.recipes import tiny

# The 8B shape's proportions.
SIZES = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 8, "max_position_embeddings": 2048}
SETTINGS = ["precision=amp_bf16", "max_duration=2ba", "global_train_batch_size=16", "fsdp_config=null"]


def counts(work):
    model, corpus = save_model(work / "model", **SIZES, tie_word_embeddings=False), save_corpus(work / "corpus")
    rows = [["16 sequences", "microbatch", "MiB moved", "waits", "launches"]]
    for offload in ("memory.offload=none", "memory.offload=cpu", shapes.WEIGHTS):
        for size in (2, 8):
            shutil.rmtree(work / "run", ignore_errors=True)
            own = [offload, f"device_train_microbatch_size={size}", f"distill.teacher={model}"]
            [found] = on_ranks(1, pretend.counted_steps, tiny("distill", model, corpus, work / "run", *SETTINGS, *own))
            step = found[0][-1]
            rows.append([offload, size, step["bytes"] / 2**20, step["waits"], step["launches"]])
    show(*rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    counts(parser.parse_args().work)

"""The peak memory of a rank while SmolLM2-360M is ranked, cut and distilled on 1, 2 and 4 CPU ranks."""

import tempfile
import threading
import time

import psutil

from benchmarks.common import show
from composer_ext.cli import main
from tests.support.ranks import Ranks

SETTINGS = [
    "model.pretrained_model_name_or_path=HuggingFaceTB/SmolLM2-360M",
    "prune.target={num_hidden_layers: 32, num_attention_heads: 10, num_key_value_heads: 5, intermediate_size: 2048}",
    "prune.calibration_sequences=4",
    "max_seq_len=32",
    "max_duration=2ba",
    "optimizer.lr=1e-5",
    "eval_sequences=4",
    "fsdp_config.state_dict_type=sharded",
]


def peak_of(command):
    """Return the most memory that this rank held, less the file pages, which ranks share and the kernel can drop."""

    def private():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def watch():
        while True:
            samples.append(private())
            time.sleep(0.02)

    samples = [private()]
    threading.Thread(target=watch, daemon=True).start()
    assert main(command) == 0
    return (max(samples) - samples[0]) / 2**30


if __name__ == "__main__":
    rows = [["ranks", "peak of any rank above the imports, GiB"]]
    for ranks in (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder:
            codes, peaks = Ranks(ranks, peak_of, ["train", "prune", f"save_folder={folder}", *SETTINGS]).wait(3600)
        assert not any(codes), peaks
        rows.append([ranks, max(peaks)])
    show(*rows)

"""Time and peak memory of preparing a corpus, and ten copies of it."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.common import SMOL, show
from benchmarks.shapes import measured

PREPARE = f"""
import sys, time, pathlib, transformers
from composer_ext.data import sources, tokens
tokenizer, started = transformers.AutoTokenizer.from_pretrained("{SMOL}"), time.perf_counter()
for domain in sources.find_domains(sys.argv[1]):
    tokens.prepare(domain, tokenizer, 256, 17)
pathlib.Path(sys.argv[1], "seconds").write_text(str(time.perf_counter() - started))
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    corpus, rows = parser.parse_args().corpus, [["copies", "MB", "seconds", "peak GiB"]]
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"], size = f"{folder}/.cache", 0
            for file in corpus.glob("*/*.jsonl"):
                (target := Path(folder) / file.relative_to(corpus)).parent.mkdir(exist_ok=True)
                size += target.write_bytes(file.read_bytes() * copies)
            peak, _ = measured("-c", PREPARE, folder)
            rows.append([copies, round(size / 1e6), float(Path(folder, "seconds").read_text()), peak])
    show(*rows)

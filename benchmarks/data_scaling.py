"""Time and peak memory of preparing text and chats, beside `datasets.map`."""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.common import SMOL, show
from benchmarks.shapes import measured

SCRIPT = """
import os, pathlib, sys, time
data = sys.argv[1]
os.environ["TOKENIZERS_PARALLELISM"] = "false"  # As the command sets it.
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("{model}")
{imports}
started = time.perf_counter()
{work}
pathlib.Path(data, ".seconds").write_text(str(time.perf_counter() - started))
"""
CONTENDERS = {
    "ours": (
        "from composer_ext.data.reading import sources; from composer_ext.data.tokenizing import domains",
        'domains.prepare(domains.groups_of(sources.find_domains(data), "anything"), tokenizer, 1024, 17)',
    ),
    "datasets.map": (
        "import datasets; datasets.disable_progress_bars(); datasets.config.HF_HUB_OFFLINE = True",
        'rows = datasets.Dataset.from_json([str(path) for path in pathlib.Path(data).glob("*/*.jsonl")], '
        'cache_dir=os.environ["XDG_CACHE_HOME"])\n'
        'rows.map(lambda batch: tokenizer(batch["text"], return_attention_mask=False, verbose=False), batched=True, '
        "num_proc=2, remove_columns=rows.column_names)",
    ),
}


def measure(name, folder):
    """Return the seconds, without the imports, and the peak GiB of any one process."""
    imports, work = CONTENDERS[name]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        script = SCRIPT.format(model=f"{SMOL}-Instruct", imports=imports, work=work)
        peak, _ = measured("-c", script, folder)
    return float(Path(folder, ".seconds").read_text()), peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("chats", type=Path)
    arguments = parser.parse_args()
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    rows = [["data", "MB", "by", "seconds", "peak GiB"]]
    for kind, root, all_copies in (("text", arguments.corpus, (1, 10)), ("chats", arguments.chats, (1, 10, 100))):
        for copies in all_copies:
            with tempfile.TemporaryDirectory() as folder:
                size = 0
                for file in root.rglob("*.jsonl"):
                    (target := Path(folder, file.parent.name, file.name)).parent.mkdir(exist_ok=True)
                    size += target.write_bytes(file.read_bytes() * copies)
                results = {name: [] for name in (CONTENDERS if kind == "text" else ["ours"])}
                for _ in range(3 if size < 10**7 else 1):
                    for name in results:
                        results[name].append(measure(name, folder))
            for name, runs in results.items():
                rows.append([kind, f"{size / 1e6:.1f}", name, *map(statistics.median, zip(*runs, strict=True))])
    show(*rows)

"""Our GGUF files beside `llama-quantize`'s, all measured by llama.cpp, whose programs must be on the PATH."""

import argparse
import json
import re
import subprocess
from pathlib import Path

import torch

from benchmarks.common import SMOL, in_new_process, show
from composer_ext import recipes
from composer_ext.config.load import load_for_eval
from composer_ext.data.batching.loaders import evenly_spaced
from composer_ext.export.gguf import file
from composer_ext.loading.data import Data
from composer_ext.models import hub
from composer_ext.quantization.model import RoundedWeights
from tests.support.recipes import run_all

CONTEXT = 512


def llama(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def prepare(corpus, work):
    """Write the source in 16 bits, our calibration text, and held-out text from each domain."""
    data = Data(recipes.check(load_for_eval(SMOL, [f"data_local={corpus}"]), 1))
    calibration = torch.cat([batch.ids for batch in data.calibration(96).batches])
    held_out = [
        each.held_out[index] for each in data.domains.values() for index in evenly_spaced(len(each.held_out), 12)
    ]
    for name, rows in (("calibration", calibration), ("held-out", held_out)):
        (work / f"{name}.txt").write_text("".join(data.tokenizer.decode(row) for row in rows))
    file.write(work / "whole.gguf", RoundedWeights(hub.load_model(SMOL), {}, None), data.tokenizer, [], "fp16", {})


def speed(model):
    report = llama("bench", "-m", model, "-p", 0, "-n", 128, "-r", 3, "-o", "jsonl")
    return round(json.loads(re.search(r"^{.*", report, re.MULTILINE)[0])["avg_ts"])


def figures(model, work):
    report = llama("perplexity", "-m", model, "-c", CONTEXT, "--kl-divergence-base", work / "logits", "--kl-divergence")
    gap, kl = (
        float(re.search(rf"Mean +{name} *: *(\S+)", report)[1]) for name in (r"ln\(PPL\(Q\)/PPL\(base\)\)", "KLD")
    )
    return f"{model.stat().st_size / 2**20:.1f}", gap, kl, speed(model)


def compare(corpus, work, formats, others):
    work.mkdir(parents=True, exist_ok=True)
    whole, importance = work / "whole.gguf", work / "importance.gguf"
    if not importance.exists():
        in_new_process(prepare, corpus, work)
        llama(
            "perplexity",
            "-m",
            whole,
            "-c",
            CONTEXT,
            "-f",
            work / "held-out.txt",
            "--kl-divergence-base",
            work / "logits",
        )
        llama("imatrix", "-m", whole, "-c", CONTEXT, "-f", work / "calibration.txt", "--no-ppl", "-o", importance)
    rows = [
        ["", "MiB", "gap", "KL", "tokens/s"],
        ["16 bits", f"{whole.stat().st_size / 2**20:.1f}", "", "", speed(whole)],
    ]
    for format in formats:
        ours, theirs = work / f"{format}.gguf", work / f"theirs-{format}.gguf"
        if format.startswith(("q4", "q8")):
            if not ours.exists():
                in_new_process(run_all, ["export", SMOL, str(ours), "--format", format, f"data_local={corpus}"])
            rows.append([f"{format}, ours", *figures(ours, work)])
        llama("quantize", "--imatrix", importance, whole, theirs, format)
        rows.append([f"{format}, llama-quantize", *figures(theirs, work)])
    show(*rows, *([str(other), *figures(other, work)] for other in others))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("others", type=Path, nargs="*", help="further files, such as a pruned model's")
    parser.add_argument("--formats", nargs="+", default=["q4_k_m", "q4_0", "iq2_xxs"])
    given = parser.parse_args()
    compare(given.corpus, given.work, given.formats, given.others)

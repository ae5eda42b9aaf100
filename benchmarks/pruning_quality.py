"""Held-out loss before and after equal recovery, and time, for our pruning methods and for peers.

python -m benchmarks.pruning_quality DATA WORK_FOLDER [--tokens N] [--cases ...] [--methods ...] [--fmchisel PYTHON]
"""

import argparse
import functools
from pathlib import Path

from benchmarks import peers
from benchmarks.common import run_recipe, show

CASES = {
    "default": [],
    "hidden": [
        "prune.target={hidden_size: 448, num_hidden_layers: 28, num_attention_heads: 9, intermediate_size: 1152}"
    ],
    "pythia": [
        "model.pretrained_model_name_or_path=EleutherAI/pythia-160m",
        "prune.target={num_hidden_layers: 10, intermediate_size: 2048}",
        "prune.target={num_attention_heads: null, num_key_value_heads: null}",
        "optimizer.lr=1e-5",
    ],
}
METHODS = {
    "activation": [],
    "activation, no refit": ["prune.refit=false"],
    "shear": ["prune.method=shear"],
    "magnitude": ["prune.method=magnitude"],
    "torch-pruning": [],
    "fmchisel": [],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("work")
    parser.add_argument("--tokens", type=int, default=102_400)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--fmchisel", metavar="PYTHON", help="the interpreter of an environment that has fmchisel")
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="overrides for all cases")
    arguments = parser.parse_args()

    rows = [["case", "method", "source", "cut", "trained", "seconds"]]
    for case in arguments.cases:
        for method in arguments.methods:
            if method == "fmchisel" and not (arguments.fmchisel and case == "default"):  # It cannot cut the others.
                continue
            folder = Path(arguments.work, f"{case}-{method}-{arguments.tokens}".replace(" ", "").replace(",", "-"))
            pruner = {
                "torch-pruning": peers.torch_pruning,
                "fmchisel": functools.partial(peers.fmchisel, arguments.fmchisel, str(folder)),
            }.get(method)
            settings = [
                f"data_local={arguments.data}",
                f"max_duration={arguments.tokens}tok",
                *arguments.set,
                *CASES[case],
                *METHODS[method],
            ]
            losses, seconds = run_recipe("prune", folder, *settings, pruner=pruner)
            # Learned masks are cut after training, so they have no loss before it.
            cut, trained = (losses["cut"], losses["recovered"]) if "recovered" in losses else ("-", losses["cut"])
            rows.append([case, method, losses["source"], cut, trained, seconds])
    show(*rows)


if __name__ == "__main__":
    main()

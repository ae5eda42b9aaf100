"""Our pruning methods and other projects', on the same calibration text and with the same recovery.

The default method runs first and chooses the shape. The others get that shape, or its parameter count if they cannot
reach it. All the models are then measured together, on more held-out text than a run uses.
"""

import argparse
import functools
import json
import subprocess
import sys
from pathlib import Path

from benchmarks import peers
from benchmarks.common import SMOL, run_recipe, show
from composer_ext.models.architecture import AXES
from composer_ext.report import tables

METHODS = ("activation", "fmchisel", "torch-pruning", "magnitude")


def prune_by_each(arguments):
    """Return the folders of the cut and the trained models, by name."""
    settings = [f"model.pretrained_model_name_or_path={arguments.model}", f"data_local={arguments.data}"]
    settings += ["prune.calibration_sequences=96"]  # For any model: the peers are slow on more.
    settings += [f"max_duration={arguments.tokens}tok"] if arguments.tokens else []
    run_recipe("prune", arguments.work / "activation", *settings)
    shape = json.loads((arguments.work / "activation" / "summary.json").read_text())["shape"]
    settings += [f"prune.target.{axis}={shape[axis]}" for axis in AXES if axis in shape]
    models = {}
    for method in arguments.methods:
        folder = arguments.work / method
        pruner = {
            "torch-pruning": peers.torch_pruning,
            "fmchisel": functools.partial(peers.fmchisel, arguments.fmchisel, folder),
        }.get(method)
        own = [] if pruner else [f"prune.method={method}"]
        run_recipe("prune", folder, *settings, *own, pruner=pruner)
        models |= {f"{method}, cut": folder / "cut", f"{method}, trained": folder / "huggingface"}
    return models


def measure(models, arguments):
    tasks = [
        {
            "label": path.stem,
            "dataset_uri": str(path),
            "icl_task_type": "multiple_choice",
            "num_fewshot": [0],
            "continuation_delimiter": "\nAnswer: ",
        }
        for path in arguments.tasks
    ]
    options = [f"data_local={arguments.data}", f"eval_sequences={arguments.sequences}", "--json"]
    options += [f"icl_tasks={json.dumps(tasks)}"] if tasks else []
    output = subprocess.check_output([sys.executable, "-m", "composer_ext", "eval", *models.values(), *options])
    return dict(zip(models, json.loads(output), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("work", type=Path, help="a folder for this model and number of tokens")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--methods", nargs="+", default=METHODS[:3], choices=METHODS)
    parser.add_argument("--tokens", type=int, help="of recovery; by default, the recipe's")
    parser.add_argument("--sequences", type=int, default=24, help="held out in each domain")
    parser.add_argument("--tasks", nargs="+", type=Path, default=[], help="multiple-choice files")
    parser.add_argument("--fmchisel", metavar="PYTHON", help="the interpreter of an environment that has fmchisel")
    arguments = parser.parse_args()
    if "fmchisel" in arguments.methods and not arguments.fmchisel:
        parser.error("give --fmchisel, or leave it out of --methods")

    results = measure({"source": arguments.model, **prune_by_each(arguments)}, arguments)
    show(*tables.loss_rows(results))
    show(*zip(*tables.comparison_rows(results), strict=True))


if __name__ == "__main__":
    main()

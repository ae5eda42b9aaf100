"""Drop experts from a mixture: ours against dropping the least used and random ones, before and after the same refit.

It calibrates on the training chats, and takes the loss of the answers in the held-out ones.
"""

import argparse
import dataclasses

import torch

from benchmarks.common import show
from composer_ext import recipes
from composer_ext.config.load import load
from composer_ext.data.examples import Example
from composer_ext.pruning import activation, refit
from composer_ext.pruning.calibration import Calibration
from composer_ext.pruning.cut import Cut
from composer_ext.pruning.parts import Parts
from composer_ext.pruning.selection import select_by_heads
from composer_ext.training.frozen import FrozenModels
from composer_ext.training.run_data import Data
from composer_ext.training.runtime import Runtime

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def as_calibration(examples):
    return Calibration.of_examples(
        [(torch.from_numpy(each.ids), torch.from_numpy(each.is_answer)) for each in examples]
    )


def scores_by_method(source, calibration):
    """Use is counted on the text that our ranking reads."""
    counts = torch.zeros(source.shape.num_hidden_layers, source.shape.num_experts)
    batches = calibration.for_ranking().batches
    hooks = []
    for index, layer in enumerate(source.layers):
        upcoming = iter(batches)

        def count(_, inputs, index=index, layer=layer, upcoming=upcoming):
            counts[index] += layer.mixture.route(inputs[0][next(upcoming).present > 0]).chosen.sum(0).cpu()

        hooks.append(layer.mlp.register_forward_pre_hook(count))
    ours = activation.score_units(source, calibration)
    for hook in hooks:
        hook.remove()
    random = torch.rand(counts.shape, generator=torch.Generator().manual_seed(0))
    others = {"least used": counts, "random": random}
    return {"ours": ours, **{name: dataclasses.replace(ours, experts=each) for name, each in others.items()}}


def losses(source, selections, text, fits):
    students = [refit.Student(Cut(source, each), source, each, text, fits=fits) for each in selections]
    streams = refit.take_layers(students, "measuring")
    return text.mean_loss(source.ends, streams), [student.loss(streams) for student in students]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--experts", nargs="+", type=int, default=[24, 16])
    parser.add_argument("--sequences", type=int, default=96, help="of calibration text, as prune.calibration_sequences")
    arguments = parser.parse_args()
    settings = [f"model.pretrained_model_name_or_path={arguments.model}", f"data_local={arguments.chats}"]
    job = recipes.check(load("prune", [*settings, f"prune.target.num_experts={arguments.experts[0]}"]), 1)
    runtime, data = Runtime.start(job.precision), Data(job)
    source = Parts(FrozenModels(job, runtime).load_offloaded(arguments.model))
    calibration = as_calibration(data.calibration_examples(arguments.sequences * job.config.max_seq_len))
    rows = [domain.held_out for domain in data.domains.values()]
    held_out = as_calibration([Example.from_sample(each[index]) for each in rows for index in range(len(each))])
    scores = scores_by_method(source, calibration)
    cases = [(count, method) for count in arguments.experts for method in scores]
    shapes = {count: dataclasses.replace(source.shape, num_experts=count) for count in arguments.experts}
    selections = [select_by_heads(scores[method], source.shape, shapes[count]) for count, method in cases]

    whole, dropped = losses(source, selections, held_out, fits=False)
    print(f"The source's loss is {whole:.3f}, on {held_out.labelled_tokens:,} tokens.")
    show(["experts", "method", "dropped"], *([*case, loss] for case, loss in zip(cases, dropped, strict=True)))
    # Nothing is fitted to tokens that are not present, and only labelled ones count in the loss.
    judged = [batch._replace(present=torch.zeros_like(batch.present)) for batch in held_out.batches]
    fitted = [batch._replace(labels=torch.full_like(batch.labels, -100)) for batch in calibration.batches]
    _, refitted = losses(source, selections, Calibration(judged + fitted, shared=False), fits=True)
    results = zip(cases, dropped, refitted, strict=True)
    show(["experts", "method", "dropped", "refitted"], *([*case, *both] for case, *both in results))


if __name__ == "__main__":
    main()

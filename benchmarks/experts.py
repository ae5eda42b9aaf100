"""Cut a mixture to fewer experts, beside dropping random ones.

It calibrates on the training chats, and takes the loss and the KL of the answers in all the held-out ones.
"""

import argparse
from dataclasses import replace

import torch

from benchmarks.common import show
from composer_ext import recipes
from composer_ext.calibration.layerwise import LayerArguments, first_states
from composer_ext.calibration.text import Calibration
from composer_ext.config.load import load
from composer_ext.data.tokenizing.examples import Example
from composer_ext.loading.data import Data
from composer_ext.loading.frozen import FrozenModels
from composer_ext.models.decoder import DecoderModules
from composer_ext.parallel.runtime import Runtime
from composer_ext.pruning.cut import Cut
from composer_ext.pruning.methods import activation
from composer_ext.pruning.selection import Selection, select_by_heads

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def as_calibration(examples):
    return Calibration.of_examples(
        [(torch.from_numpy(each.ids), torch.from_numpy(each.is_answer)) for each in examples]
    )


def scores_by_method(source, calibration, seeds):
    ours = activation.score_units(source, calibration)
    drawn = (torch.rand(ours.experts.shape, generator=torch.Generator().manual_seed(seed)) for seed in range(seeds))
    return {"ours": ours, **{f"random, seed {seed}": replace(ours, experts=each) for seed, each in enumerate(drawn)}}


def last_states(model, selection, text):
    cut = Cut(model, selection)
    states, arguments = first_states(model, text), LayerArguments(model, text)
    for position, index in enumerate(selection.layers):
        layer = cut.layer(position)
        states = text.hold(layer.run(*batch) for batch in zip(states, arguments[int(index)], strict=True))
    return states


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--experts", nargs="+", type=int, default=[24, 16])
    parser.add_argument("--seeds", type=int, default=3, help="the number of random choices")
    arguments = parser.parse_args()
    settings = [f"model.pretrained_model_name_or_path={arguments.model}", f"data_local={arguments.chats}"]
    job = recipes.check(load("prune", [*settings, f"prune.target.num_experts={arguments.experts[0]}"]), 1)
    models, data = FrozenModels(job, Runtime.start(job.precision)), Data(job)
    source = DecoderModules(models.load(arguments.model, models.offloaded))
    tokens = job.calibration_sequences * job.config.max_seq_len
    scores = scores_by_method(source, data.calibration(tokens // data.config.max_seq_len), arguments.seeds)
    rows = [domain.held_out for domain in data.domains.values()]
    held_out = as_calibration([Example.from_sample(each[index]) for each in rows for index in range(len(each))])
    wanted = last_states(source, Selection.whole(source.shape), held_out)
    print(f"The source's loss is {held_out.mean_loss(source.output_head, wanted):.3f}.")
    print(f"{held_out.labelled_tokens:,} tokens count.", flush=True)
    for count in arguments.experts:
        shape, table = replace(source.shape, num_experts=count), [[f"{count} experts", "loss", "KL"]]
        for name, each in scores.items():
            states = last_states(source, select_by_heads(each, source.shape, shape), held_out)
            divergence = held_out.mean_divergence(source.output_head, states, source.output_head, wanted)
            table.append([name, held_out.mean_loss(source.output_head, states), divergence])
        show(*table)


if __name__ == "__main__":
    main()

"""A training step of SmolLM2-135M with gates on every axis, against the same step without."""

import warnings

import torch
from composer import Trainer
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from benchmarks.common import SMOL, median_seconds, show
from composer_ext import AdamMini, Shearing
from composer_ext.models import hub
from composer_ext.models.architecture import AXES
from composer_ext.objectives.causal_lm import CausalLM
from composer_ext.parallel.runtime import Runtime


def stepper(algorithms):
    runtime = Runtime.start("auto")
    model = CausalLM(hub.load_model(SMOL).float(), AutoTokenizer.from_pretrained(SMOL), runtime)
    loader = DataLoader([{"input_ids": ids, "labels": ids} for ids in torch.randint(40_000, (4, 256))], batch_size=4)
    trainer = Trainer(
        model=model,
        train_dataloader=loader,
        optimizers=AdamMini(model, lr=1e-5),
        algorithms=algorithms,
        precision=runtime.composer_precision,
        progress_bar=False,
    )
    return lambda: trainer.fit(duration="1ba")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    target = dict(zip(AXES, (448, 26, 4, 2, 1024), strict=False))
    seconds = median_seconds({"plain": stepper([]), "gated": stepper([Shearing(target)])}, rounds=7)
    show(["step", "seconds", "ratio"], *([name, time, time / seconds["plain"]] for name, time in seconds.items()))

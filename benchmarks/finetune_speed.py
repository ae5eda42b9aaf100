"""Tokens a second on the same chats, batches and precision: `finetune` against TRL, `distill` against a plain loop."""

import argparse
import itertools
import os
import shutil
import statistics
import time
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks import stock_trainer
from benchmarks.common import in_new_process, show, wait_for_gpu
from benchmarks.shapes import INSTRUCT
from composer_ext import machine, recipes
from composer_ext.config.load import load
from composer_ext.data.batching.microbatches import collate
from composer_ext.loading.data import Data
from composer_ext.models import hub
from composer_ext.tensors import heap
from composer_ext.training.callbacks.peak_memory import PeakMemory
from tests.support.recipes import said_by

BATCH, HELD_OUT = 8, 16
KINDS = ("full", "lora", "distill")
# Ours, and AdamW's. On so short a run, AdamMini wants the lower rate.
RATES = {"full": (5e-5, 1e-4), "lora": (5e-4, 5e-4), "distill": (5e-5, 1e-4)}


class Trained(BaseException):
    """Ends a run before its save and its export."""


def settings_of(model, chats, work, steps):
    return [
        f"{hub.MODEL_KEY}={model}",
        f"data_local={chats}",
        f"save_folder={work / 'run'}",
        f"max_duration={steps}ba",
        f"global_train_batch_size={BATCH}",
        *("max_seq_len=1024", "eval_first=false", "eval_sequences=1", "scheduler=null", "save_interval=1000ba"),
    ]


def examples_of(settings, steps):
    """Return the batches that our run takes, and some held-out examples."""
    data = Data(recipes.check(load("finetune", settings), 1))
    drawn = itertools.islice(data.training().dataloader.dataset.global_batches(), steps)
    held_out = next(iter(data.domains.values())).held_out
    return [[rows[index] for rows, index in batch] for batch in drawn], list(itertools.islice(held_out, HELD_OUT))


@torch.no_grad()
def held_out_loss(model, examples):
    total = 0
    for example in examples:
        batch = {key: collate([[example]])[key].to(stock_trainer.DEVICE) for key in ("input_ids", "labels")}
        total += float(model.eval()(**batch, use_cache=False).loss) * example.is_answer.sum()
    return float(total / sum(example.is_answer.sum() for example in examples))


def ours(recipe, settings, held_out):
    ends = []

    def batch_end(self, state, logger):
        wait_for_gpu()
        ends.append(time.perf_counter())
        if state.timestamp.batch == state.max_duration:
            raise Trained(held_out_loss(state.model.model, held_out))

    try:
        with patch.object(PeakMemory, "batch_end", batch_end, create=True):
            raise AssertionError(said_by(["train", recipe, *settings, "fsdp_config=null"])[1])
    except Trained as trained:
        return ends, trained.args[0]


def theirs(train, arguments, options, held_out):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):  # Or it would wrap the model in DDP.
        del os.environ[name]
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    torch.distributed.destroy_process_group()
    with heap.keeping(2 << 30):  # As we do. Page faults would take a quarter of its time.
        ends, model = train(*arguments, **options)
    return ends, held_out_loss(model, held_out)


def step_seconds(ends):
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))


def compare(model, teacher, chats, work, steps, kinds=KINDS, their_settings=({"at_once": 1},), our_settings=([],)):
    """A speed is the median of the steps after the first."""
    common = settings_of(model, chats, work, steps)
    (batches, held_out), _ = in_new_process(examples_of, common, steps)
    tokens = [sum(len(example.ids) for example in batch) for batch in batches]
    bf16 = machine.has_bfloat16(torch.cuda.is_available())
    rows = [["", "tokens/s", "held-out loss", "seconds in all"]]

    def add(name, *call):
        shutil.rmtree(work / "run", ignore_errors=True)
        (ends, loss), seconds = in_new_process(*call, held_out)
        speeds = [
            count / (end - start) for count, (start, end) in zip(tokens[1:], itertools.pairwise(ends), strict=True)
        ]
        rows.append([name, round(statistics.median(speeds)), loss, round(seconds)])

    for kind in kinds:
        our_rate, their_rate = RATES[kind]
        own = {"full": [], "lora": ["model.peft_config.r=16"], "distill": [f"distill.teacher={teacher}"]}[kind]
        for settings in our_settings:
            recipe = "distill" if kind == "distill" else "finetune"
            add(
                f"{kind}: ours {' '.join(settings)}",
                ours,
                recipe,
                [*common, *own, f"optimizer.lr={our_rate}", *settings],
            )
        for options in their_settings:
            if kind != "distill":
                arguments = model, batches, work / "run", their_rate, bf16, kind == "lora"
                add(f"{kind}: {stock_trainer.TRAINER} {options}", theirs, stock_trainer.trainer, arguments, options)
            elif options.keys() == {"at_once"}:
                arguments = model, batches, teacher, their_rate, bf16
                add(f"{kind}: two models {options}", theirs, stock_trainer.two_models, arguments, options)
    show(*rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    given = parser.parse_args()
    compare(
        INSTRUCT,
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        given.chats,
        given.work,
        given.steps,
        given.kinds,
        their_settings=({"at_once": 1}, {"at_once": 4, "padding_free": True}),
    )

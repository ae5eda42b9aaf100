"""How long a save of SmolLM2-135M with AdamW state holds up training, and how much memory its export takes."""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp
from composer import Trainer
from composer.callbacks import CheckpointSaver
from composer.models import HuggingFaceModel
from composer.utils import dist
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.data import DataLoader

from benchmarks.common import SMOL, show
from composer_ext import SafeCheckpointSaver
from composer_ext.models import hub
from composer_ext.parallel.fsdp_keys import FORMATS

EXPORT = """
import re, sys, transformers.models.llama.modeling_llama, composer_ext.export.checkpoints
from composer_ext.cli import main
def status(name): return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
imports = status("VmRSS")
assert main(["export", *sys.argv[1:]]) == 0
print(status("VmHWM") - imports)
"""


def compare(source, folder, formats, rounds, with_async_save):
    model = HuggingFaceModel(source)
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.arange(8)
    loader = DataLoader([{"input_ids": ids, "labels": ids}])
    trainer = Trainer(
        model=model, optimizers=optimizer, train_dataloader=loader, max_duration="1ba", progress_bar=False
    )
    trainer.fit()
    state, logger = trainer.state, trainer.logger
    moments = [entry[name] for entry in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    tensors = [weight.detach() for weight in model.parameters()] + moments
    copies = [torch.empty_like(tensor, device="cpu") for tensor in tensors]

    def ours(saver):
        saver.batch_checkpoint(state, logger)
        return saver.wait

    def async_save():
        weights, moments = get_state_dict(model, optimizer)
        return dcp.async_save({"model": weights, "optimizer": moments}, checkpoint_id=f"{folder}/dcp").result

    # Each contender returns what to wait on, if it goes on in the background.
    stock = CheckpointSaver(f"{folder}/stock", save_interval=lambda *_: True, num_checkpoints_to_keep=1)
    contenders = {
        "a plain copy in memory": lambda: (
            [copy.copy_(tensor) for copy, tensor in zip(copies, tensors, strict=True)] and None
        ),
        "Composer": lambda: stock.batch_checkpoint(state, logger),
    }
    if with_async_save:
        dist.initialize_dist("cpu")  # It needs a process group.
        contenders["torch async_save"] = async_save
    for format_ in formats:
        saver = SafeCheckpointSaver(f"{folder}/{format_}", lambda *_: True, format=format_, num_checkpoints_to_keep=1)
        saver.init(state, logger)
        saver.fit_start(state, logger)
        contenders[f"ours, {format_}"] = functools.partial(ours, saver)

    stalls = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        state.timestamp = state.timestamp.to_next_batch()
        for name, save in contenders.items():
            started = time.perf_counter()
            wait = save()
            stalls[name].append(time.perf_counter() - started)
            if wait:
                wait()
    print(f"State: {sum(tensor.nbytes for tensor in tensors) / 2**30:.2f} GiB")
    show(["stall, s", "first", "later"], *([name, t[0], statistics.median(t[1:])] for name, t in stalls.items()))


def main(folder):
    model = hub.load_model(SMOL).float()
    compare(model, folder, FORMATS, rounds=4, with_async_save=True)
    weights = sum(weight.nbytes for weight in model.parameters())
    commands = {name: [sys.executable, "-c", EXPORT, f"{folder}/{name}", f"{folder}/{name}-out"] for name in FORMATS}
    peaks = {name: int(subprocess.check_output(command).split()[-1]) for name, command in commands.items()}
    show(["export", "peak above imports, times the weights"], *([name, peak / weights] for name, peak in peaks.items()))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)

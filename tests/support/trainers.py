"""A user's own Trainer: tied and frozen weights, two parameter groups, a buffer, a scheduler and clipping."""

from contextlib import nullcontext
from pathlib import Path

import torch
from composer import Callback, Trainer
from composer.algorithms import GradientClipping
from composer.devices import DeviceGPU
from composer.models import HuggingFaceModel
from composer.optim import CosineAnnealingScheduler
from composer.utils import FSDP2Config, dist
from torch.utils.data import DataLoader

from composer_ext import AdamMini, SafeCheckpointSaver
from composer_ext.parallel import compat, layout
from tests.support.models import tiny_model, token_ids
from tests.support.ranks import teach_gloo_to_average

GLOBAL_BATCH = 12
FULL_SHARD = {"sharding_strategy": "FULL_SHARD"}


class Counter(Callback):
    """Has state of kinds that are easy to lose: integer keys, a tensor, a tuple and an empty dict."""

    def __init__(self):
        self.state = {"seen": {}, "total": torch.zeros(2), "pair": (1, "a"), "empty": {}}

    def batch_end(self, state, logger):
        self.state["seen"][int(state.timestamp.batch)] = int(state.timestamp.sample)
        self.state["total"] += 1

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class At(Callback):
    """Calls `action(state)` once a given batch has ended."""

    def __init__(self, batch, action):
        self.batch, self.action = batch, action

    def batch_end(self, state, logger):
        if state.timestamp.batch == self.batch:
            self.action(state)


def build(
    folder=None,
    fsdp=None,
    *,
    optimizer="adamw",
    saver=None,
    plain=False,
    sizes=None,
    callbacks=(),
    algorithms=(),
    tokenizer=None,
    microbatch=2,
    **options,
):
    """`plain` leaves out the frozen weight and the groups, which flat parameters do not allow."""
    inner = tiny_model(use_cache=False, **(sizes or {})).train()
    inner.model.register_buffer("offset", torch.arange(3.0))
    for layer in inner.model.layers:
        layer._fsdp_wrap = layer._activation_checkpointing = True
    model = HuggingFaceModel(inner, tokenizer)
    groups = list(model.parameters())
    if not plain:
        inner.model.layers[0].mlp.up_proj.weight.requires_grad_(False)
        small = [weight for weight in groups if weight.ndim == 1]
        groups = [{"params": [weight for weight in groups if weight.ndim > 1]}, {"params": small, "lr": 3e-3}]
    if optimizer == "adamw":
        optimizer = torch.optim.AdamW(groups, lr=1e-3, eps=1e-6)
    elif optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, lr=0.1)
    else:
        optimizer = AdamMini(model, lr=1e-3, weight_decay=0.1, params=groups)

    rows = [{"input_ids": ids, "labels": ids} for ids in token_ids(4 * GLOBAL_BATCH, 8)]
    loader = DataLoader(rows, GLOBAL_BATCH // dist.get_world_size(), sampler=dist.get_sampler(rows, shuffle=True))
    if fsdp == "fsdp2":
        teach_gloo_to_average()
        fsdp = FSDP2Config(mixed_precision="FULL")
    has_checkpoints = isinstance(folder, Path) and any(folder.glob("ep*"))
    must_resume = options.get("load_path") or (options.get("autoresume") and has_checkpoints)
    must_resume = must_resume and not options.get("load_weights_only")
    if folder is not None:
        callbacks = [*callbacks, SafeCheckpointSaver(folder, **{"save_interval": "2ba", **(saver or {})})]
    # The saver applies the FSDP patches itself.
    with (
        compat.fsdp_wrapping(on_cpu=not torch.cuda.is_available())
        if folder is None and options.pop("patched", True)
        else nullcontext()
    ):
        trainer = Trainer(
            **{
                "model": model,
                "train_dataloader": loader,
                "optimizers": optimizer,
                "schedulers": CosineAnnealingScheduler(t_max="8ba"),
                "algorithms": [*algorithms, *[GradientClipping("norm", 0.5)] * (not isinstance(fsdp, FSDP2Config))],
                "max_duration": "6ba",
                "device_train_microbatch_size": microbatch,
                "parallelism_config": fsdp and {"fsdp": fsdp},
                "callbacks": list(callbacks),
                "run_name": "test",
                "seed": 5,
                "precision": "fp32",
                "device": DeviceGPU(allow_tf32=False) if torch.cuda.is_available() else None,
                "progress_bar": False,
                **options,
            }
        )
    if must_resume:  # A run that began anew would reach the same weights.
        assert trainer.state.timestamp.batch > 0
    return trainer


def whole_weights(model):
    return {shard.name: layout.gather(shard).clone() for shard in layout.shards(model)}


def train(*arguments, **options):
    trainer = build(*arguments, **options)
    trainer.fit()
    trainer.close()
    return whole_weights(trainer.state.model)


def train_each(*cases):
    return [train(**case) for case in cases]

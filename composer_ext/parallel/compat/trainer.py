"""What Composer's Trainer has no public way to do."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from composer import State, TimeUnit, Trainer
from composer.algorithms.gradient_clipping.gradient_clipping import _apply_agc
from composer.devices import Device
from composer.trainer import trainer as trainer_module
from composer.utils import checkpoint
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def torch_device(device: Device) -> torch.device:
    return device._device


def wrap_with_fsdp(state: State) -> None:
    state._apply_fsdp()


def describe_integrations(state: State) -> dict[str, Any]:
    """Return what a checkpoint says of the Hugging Face model and its tokenizer."""
    return state._get_integrations_state_dict()


def clip_adaptively(parameters: Iterable[torch.Tensor], threshold: float) -> None:
    """Apply Composer's adaptive clipping to some parameters. Its public function takes only a whole model."""
    _apply_agc(parameters, threshold)


def free_ddp_buckets(model: DistributedDataParallel) -> None:
    """DDP has no way to close, and its buckets are as large as the gradients."""
    model._remove_autograd_hooks()
    del model.reducer, model.logger


@contextmanager
def leaving_weights(model: nn.Module, device: Device) -> Iterator[None]:
    """While this is open, a Trainer does not move the model to its device. It has no option for that."""
    stock = device.module_to_device
    with patch.object(device, "module_to_device", lambda module: module if module is model else stock(module)):
        yield


def without_ddp() -> AbstractContextManager[Any]:
    """While this is open, a Trainer leaves its model unwrapped. DDP would keep a copy of the gradients."""
    return patch.object(trainer_module, "prepare_ddp_module", lambda module, find_unused_parameters: module)


@contextmanager
def checkpoint_loading(state: State, find_latest: Callable[[], str | None], load: Callable[..., Any]) -> Iterator[None]:
    """While this is open, the Trainer that owns `state` autoresumes with `find_latest` and loads with `load`.

    The Trainer has no hook for either. It looks only at the `latest` link, and it picks its reader from the config,
    not from the files.
    """
    stock_find, stock_load = Trainer._get_autoresume_checkpoint, checkpoint.load_checkpoint
    stock_is_sharded: Any = vars(State)["fsdp_sharded_state_dict_enabled"]

    def find(trainer: Trainer, **kwargs: Any) -> str | None:
        return find_latest() if trainer.state is state else stock_find(trainer, **kwargs)

    def load_checkpoint(**kwargs: Any) -> Any:
        return (load if kwargs["state"] is state else stock_load)(**kwargs)

    # For sharded state dicts the Trainer searches inline, bypassing the method replaced here.
    is_sharded = property(lambda other: other is not state and stock_is_sharded.fget(other))
    with (
        patch.object(Trainer, "_get_autoresume_checkpoint", find),
        patch.object(checkpoint, "load_checkpoint", load_checkpoint),
        patch.object(State, "fsdp_sharded_state_dict_enabled", is_sharded),
    ):
        yield


def state_without_weights(state: State, integrations: dict[str, Any]) -> dict[str, Any]:
    """Return `state.state_dict()` less the model and the optimizer.

    Composer always includes them, through FSDP hooks that gather, and that crash on CPU ranks. It also saves the
    tokenizer to disk to describe it, every time, so the caller passes the `integrations` that it got once.
    """
    others = [name for name in state.serialized_attributes if name not in ("model", "optimizers")]
    with (
        patch.object(state, "serialized_attributes", others),
        patch.object(state, "_get_integrations_state_dict", lambda: integrations),
    ):
        return state.state_dict()


def elapsed(state: State) -> float:
    """Return the share of the run that is done. Composer's own figure moves only once an epoch if it counts epochs."""
    if state.max_duration.unit == TimeUnit.EPOCH and state.dataloader_len:
        epochs = int(state.timestamp.epoch) + int(state.timestamp.batch_in_epoch) / int(state.dataloader_len)
        return min(1.0, epochs / state.max_duration.value)
    return min(1.0, float(state.get_elapsed_duration()))

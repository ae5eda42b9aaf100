"""FSDP on CPU ranks, FSDP with `cpu_offload`, and FSDP's private attributes."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from composer import State
from composer.distributed import dist_strategy
from torch import nn
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, _init_utils

from composer_ext.tensors import pages


def unwrapped(module: nn.Module) -> Any:
    return module.module if isinstance(module, FullyShardedDataParallel) else module


def flat_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that really hold the weights. With `use_orig_params`, the model lists only views."""
    handles = [module._handle for module in FullyShardedDataParallel.fsdp_modules(model)]
    return [handle.flat_param for handle in handles if handle is not None]


@contextmanager
def fsdp_wrapping(on_cpu: bool) -> Iterator[None]:
    """While this is open, Composer can wrap a model with FSDP on CPU ranks, and with `cpu_offload`."""

    class Wrapper(type):
        # Composer uses the one name both to construct and in isinstance().
        def __call__(cls, *args: Any, **kwargs: Any) -> FullyShardedDataParallel:
            root = FullyShardedDataParallel(*args, **kwargs)
            _keep_frozen_weights_registered(root)
            if root.cpu_offload.offload_params:
                _accumulate_offloaded_gradients(root)
                if on_cpu:
                    _offload_without_accelerator(root)
            return root

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, FullyShardedDataParallel)

    with ExitStack() as patches:
        if on_cpu:  # Composer passes the current CUDA device to FSDP, which would accept the CPU.
            patches.enter_context(patch.object(torch.cuda, "current_device", lambda: torch.device("cpu")))
        # Composer raises "FSDP CPU Offload not supported yet", though torch has it.
        patches.enter_context(
            patch.object(dist_strategy, "get_cpu_offload", lambda cpu_offload: CPUOffload(cpu_offload))
        )
        patches.enter_context(patch.object(dist_strategy, "FullyShardedDataParallel", Wrapper("FSDP", (), {})))
        yield


@contextmanager
def converting_while_wrapping(dtype: torch.dtype) -> Iterator[None]:
    """While this is open, FSDP converts each block's weights just before it shards them, and their pages are released.

    It keeps them in the dtype that they come in. So a rank would have to convert the whole model first.
    """
    stock = _init_utils._init_param_handle_from_params

    def shard(state: Any, weights: list[nn.Parameter], module: nn.Module) -> Any:
        stored = [weight.data for weight in weights]
        for weight in weights:
            weight.data = weight.data.to(dtype)
        result = stock(state, weights, module)
        pages.release(*stored)
        return result

    with patch.object(_init_utils, "_init_param_handle_from_params", shard):
        yield


@functools.cache
def wrap_anywhere() -> None:
    """From now on, Trainers wrap within `fsdp_wrapping`. That changes only what would have raised or crashed.

    This one patch outlasts its call, since a config is a plain dict, with no hook by which to scope it.
    """
    stock = State._apply_fsdp

    def apply_fsdp(state: State) -> None:
        on_cpu = state.device.name == "cpu"
        with fsdp_wrapping(on_cpu):
            stock(state)
        for module in FullyShardedDataParallel.fsdp_modules(state.model) if on_cpu else []:
            if module._handle is not None:
                # To save, FSDP moves whole weights to the CPU and frees the original, which here is the same memory.
                vars(module._handle)["to_cpu"] = nullcontext

    State._apply_fsdp = apply_fsdp


def _keep_frozen_weights_registered(root: FullyShardedDataParallel) -> None:
    """For a backward pass, FSDP swaps a unit's weights for views. It swaps them back as it reshards the unit.

    Under NO_SHARD it takes a wholly frozen unit, such as LoRA's embeddings, for resharded already, and the next step
    crashes. Frozen weights need no views, unless they are computed in another dtype or on another device.
    """

    def use_views(stock: Any, flat: Any, as_params: bool) -> None:
        stock(as_params or (not flat.requires_grad and flat.data_ptr() == flat._local_shard.data_ptr()))

    for module in FullyShardedDataParallel.fsdp_modules(root):
        handle = module._handle
        if handle and handle._use_orig_params and not (handle.uses_sharded_strategy or handle.flat_param.requires_grad):
            handle._use_unsharded_views = functools.partial(use_views, handle._use_unsharded_views, handle.flat_param)


def _offload_without_accelerator(root: FullyShardedDataParallel) -> None:
    """Offload pins memory and waits on a stream. A CPU rank can do neither, and needs neither."""
    stream = SimpleNamespace(wait_stream=lambda other: None, synchronize=lambda: None)
    for module in FullyShardedDataParallel.fsdp_modules(root):
        vars(module._device_handle)["current_stream"] = lambda: stream
        handle = module._handle
        if handle is not None:
            unpinned = patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor)
            handle.init_flat_param_attributes = unpinned(handle.init_flat_param_attributes)


def _accumulate_offloaded_gradients(root: FullyShardedDataParallel) -> None:
    """Make offloaded gradients add up across microbatches, and start afresh after `zero_grad`.

    FSDP keeps them in a host buffer that it never clears. On a GPU each backward pass overwrites that buffer, so only
    the last microbatch counts. On a CPU rank it is added to, and FULL_SHARD with `use_orig_params` re-attaches it
    during the forward pass, after `zero_grad`, so that each step also gets the gradient of the step before.
    """
    modules = FullyShardedDataParallel.fsdp_modules(root)
    totals = [_HostGradient(module._handle) for module in modules if module._handle is not None]

    def before_forward(*_: Any) -> None:
        for total in totals:
            total.notice_zero_grad()

    root.register_forward_pre_hook(before_forward)


class _HostGradient:
    """Lets FSDP compute each backward pass's gradient from nothing, then adds the earlier ones on the host."""

    def __init__(self, handle: Any) -> None:
        self.flat = handle.flat_param
        self.in_use = False
        self.earlier: torch.Tensor | None = None
        self.publish = handle.prepare_gradient_for_optim
        handle.prepare_gradient_for_backward = self.before_backward
        handle.prepare_gradient_for_optim = self.after_backward

    def notice_zero_grad(self) -> None:
        if self.in_use and all(weight.grad is None for weight in self.flat._params or [self.flat]):
            self.in_use = False
            self.flat._cpu_grad.zero_()

    def before_backward(self) -> None:
        self.flat.grad = None
        if self.in_use and self.earlier is None:
            self.earlier = self.flat._cpu_grad.clone()

    def after_backward(self) -> None:
        if self.flat._post_backward_called:
            self.in_use = True
            if self.earlier is not None:
                self.flat._cpu_grad += self.earlier
        self.earlier = None
        self.publish()

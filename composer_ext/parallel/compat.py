"""Every patch to a dependency, with its reason. tests/parallel/test_compat.py shows that each is still needed."""

import itertools
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from composer import State, Trainer
from composer.distributed import dist_strategy
from composer.trainer import trainer as trainer_module
from composer.utils import checkpoint
from torch import Tensor
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel

TEMPLATE_DATE = "26 Jul 2024"  # Llama 3.1's default.
_TILE = 2048
_WORTH_WIDENING = 8  # Rows. With fewer, reading the weights takes longer than multiplying.


@contextmanager
def fsdp_wrapping(on_cpu: bool) -> Iterator[None]:
    """While this is open, Composer can wrap a model with FSDP on CPU ranks, and with `cpu_offload`."""

    class Wrapper(type):
        # Composer uses the one name both to construct and in isinstance().
        def __call__(cls, *args: Any, **kwargs: Any) -> FullyShardedDataParallel:
            root = FullyShardedDataParallel(*args, **kwargs)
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


def _offload_without_accelerator(root: FullyShardedDataParallel) -> None:
    """Offload pins memory and waits on a stream. A CPU rank can do neither, and needs neither."""
    stream = SimpleNamespace(wait_stream=lambda other: None, synchronize=lambda: None)
    for module in FullyShardedDataParallel.fsdp_modules(root):
        vars(module._device_handle)["current_stream"] = lambda: stream
        if (handle := module._handle) is not None:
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


def model_being_optimized() -> torch.nn.Module:
    """Return the model that llm-foundry is building an optimizer for. It gives the optimizer only bare parameters."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "build_optimizer" and isinstance(
            model := frame.f_locals.get("model"), torch.nn.Module
        ):
            return model
    raise TypeError("Outside llm-foundry's build_optimizer, call composer_ext.AdamMini(model, lr=...).")


def without_ddp() -> AbstractContextManager[Any]:
    """While this is open, a Trainer leaves its model unwrapped. DDP would keep a copy of the gradients."""
    return patch.object(trainer_module, "prepare_ddp_module", lambda module, find_unused_parameters: module)


def undated_templates() -> AbstractContextManager[Any]:
    """llm-foundry gives chat templates today's date, so a run that is resumed tomorrow would get other tokens."""
    return patch("llmfoundry.data.finetuning.tasks.get_date_string", lambda: TEMPLATE_DATE)


@contextmanager
def widened_bfloat16() -> Iterator[None]:
    """While this is open, a CPU multiplies bfloat16 matrices in float32, tile by tile.

    torch emulates them where the CPU has no bfloat16, at a fifth of this speed. Both sum in float32 and round once.
    """
    buffers = torch.empty(3, _TILE**2)  # Kept, since fresh pages would cost as much as the product.

    def widened(tile: Tensor, buffer: Tensor) -> Tensor:
        if tile.stride(0) < tile.stride(1):  # Transposed, and copied fastest if it stays so.
            return widened(tile.T, buffer).T
        return buffer[: tile.numel()].view(tile.shape).copy_(tile)

    def product(
        left: Tensor, right: Tensor, out: Tensor, added: Tensor | None, beta: Any = 1, alpha: Any = 1
    ) -> Tensor:
        fits = left.ndim == right.ndim == 2 and left.shape[1] == len(right) > 0 and len(left) >= _WORTH_WIDENING
        if not (fits and left.dtype == right.dtype == torch.bfloat16):
            if added is None:
                return torch.mm(left, right, out=out)
            return torch.addmm(added, left, right, beta=beta, alpha=alpha, out=out)
        out.resize_(len(left), right.shape[1])
        rows, columns, inner = ([slice(at, at + _TILE) for at in range(0, n, _TILE)] for n in (*out.shape, len(right)))
        for tile in itertools.product(rows, columns):
            total, kept = buffers[0, : out[tile].numel()].view(out[tile].shape), 0 if added is None else beta
            if added is not None:
                total.copy_(added.expand_as(out)[tile])
            for part in inner:
                factors = widened(left[tile[0], part], buffers[1]), widened(right[part, tile[1]], buffers[2])
                torch.addmm(total, *factors, beta=kept, alpha=alpha, out=total)
                kept = 1
            out[tile] = total
        return out

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        library.impl("mm", lambda a, b: product(a, b, a.new_empty(0), None), "CPU")
        library.impl("addmm", lambda c, a, b, **scales: product(a, b, a.new_empty(0), c, **scales), "CPU")
        library.impl("addmm_", lambda c, a, b, **scales: product(a, b, c, c, **scales), "CPU")
        yield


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
    if state.max_duration.unit == "ep" and state.dataloader_len:
        epochs = int(state.timestamp.epoch) + int(state.timestamp.batch_in_epoch) / int(state.dataloader_len)
        return min(1.0, epochs / state.max_duration.value)
    return min(1.0, float(state.get_elapsed_duration()))

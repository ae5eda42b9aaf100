"""A CUDA device that is pretended on the CPU, by a tag on each storage. It spoils its process, so use a new one.

It fails where CUDA would, on tensors of mixed devices. It counts the bytes that cross the bus, the times that the host
waits for the stream that computes, and the launches. A launch is one operation, or what a `_foreach` one splits into.
"""

import math
import os
import sys
import threading
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
counts = Counter()  # Of "bytes", "waits", "launches", and "unpinned bytes".
waits_by_line = Counter()
_thread = threading.local()
_READING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount", "_linalg_check_errors"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_MAY_MIX = {"copy_", "_foreach_copy_", "__set__", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}
_FREE = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "set_", "resize_", "record_stream"}


def _tag(tensor, name):
    with torch._C.DisableTorchFunction():
        return type(tensor).__name__ != "FakeTensor" and getattr(tensor.untyped_storage(), name, False)


def is_on_gpu(tensor):
    return _tag(tensor, "on_gpu")


def tagged(tensor, name="on_gpu"):
    with torch._C.DisableTorchFunction():
        setattr(tensor.untyped_storage(), name, True)
    return tensor


def _wait():
    if threading.current_thread() is threading.main_thread():
        counts["waits"] += 1
        frames = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
        frame = next(frame for frame in reversed(frames) if frame.filename != __file__)
        waits_by_line[f"{'/'.join(frame.filename.split('/')[-2:])}:{frame.lineno}"] += 1


def _cross(nbytes, on_host, non_blocking):
    counts["bytes"] += nbytes
    counts["unpinned bytes"] += 0 if _tag(on_host, "pinned") else nbytes
    if not non_blocking:
        _wait()


@contextmanager
def _unwatched():
    before, _thread.is_unwatched = _is_unwatched(), True
    try:
        yield
    finally:
        _thread.is_unwatched = before


def _is_unwatched():
    return getattr(_thread, "is_unwatched", False)


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        with torch._C.DisableTorchFunction():
            return self._run(operation, arguments, options or {})

    def _run(self, operation, arguments, options):
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        name, on_gpu = operation.overloadpacket.__name__, [tensor for tensor in tensors if is_on_gpu(tensor)]
        if _is_unwatched() or not on_gpu:
            return operation(*arguments, **options)
        if name == "copy_" and len(on_gpu) == 1:
            host = next(tensor for tensor in tensors if not is_on_gpu(tensor))
            _cross(on_gpu[0].nbytes, host, arguments[2:3] == (True,) or options.get("non_blocking"))
            return operation(*arguments, **options)
        if name in _INDEXING and is_on_gpu(arguments[0]):
            indices = [index for index in arguments[1] if index is not None]
            if any(index.dtype == torch.bool or not is_on_gpu(index) for index in indices):
                _wait()
        if name in _READING or (name == "repeat_interleave" and options.get("output_size") is None):
            _wait()
        if name.startswith("_foreach"):  # A launch takes some 48 tensors, or 320 chunks.
            chunks = sum(math.ceil(tensor.numel() / 65536) for tensor in arguments[0])
            counts["launches"] += max(math.ceil(len(arguments[0]) / 48), math.ceil(chunks / 320))
        elif not operation.is_view and name not in _FREE:
            counts["launches"] += 1
        with _unwatched():  # A library's own operation runs its CPU kernel.
            result = operation(*arguments, **options)
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                tagged(leaf)
        return result


def _refuse_mixed_devices(name, arguments, options):
    """As on CUDA, a number or an index may be on the host."""
    if name in ("__getitem__", "__setitem__") and is_on_gpu(arguments[0]):
        return
    with torch._C.DisableTorchFunction():
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        places = {is_on_gpu(tensor) for tensor in tensors if is_on_gpu(tensor) or (tensor.ndim and not tensor.is_meta)}
    if len(places) > 1 and name not in _MAY_MIX:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}.")


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, to_gpu, dtype, non_blocking):
        ctx.back = not to_gpu, tensor.dtype
        with _unwatched():
            moved = tensor.to(dtype, copy=True)
        _cross(moved.nbytes, tensor if to_gpu else moved, non_blocking)
        return tagged(moved) if to_gpu else moved

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, *ctx.back, False), None, None, None


def _move(tensor, *arguments, copy=False, memory_format=None, **options):
    if arguments and isinstance(arguments[0], torch.Tensor):
        arguments = GPU if is_on_gpu(arguments[0]) else HOST, arguments[0].dtype, *arguments[1:]
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
    dtype = dtype or tensor.dtype
    if device is not None and device.type == "meta":
        return tensor.to(device, dtype)
    if device is None or (device.type == "cuda") == is_on_gpu(tensor):
        return tensor.to(dtype, copy=copy)
    return _Move.apply(tensor, device.type == "cuda", dtype, non_blocking)


class _Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return function(*arguments)
        if function is torch.Tensor.to:
            return _move(*arguments, **options)
        if function in (torch.Tensor.cpu, torch.Tensor.cuda):
            return _move(arguments[0], HOST if name == "cpu" else GPU)
        if function in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            return self._differentiate(function, arguments, options)
        if name == "pin_memory":
            return tagged(arguments[0].clone(), "pinned")
        if name in ("numpy", "__array__") and is_on_gpu(arguments[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        if name == "tolist" and is_on_gpu(arguments[0]):
            return _move(arguments[0], HOST).tolist()
        if name == "__deepcopy__" and is_on_gpu(arguments[0]):
            with _unwatched():
                return tagged(function(*arguments))
        _refuse_mixed_devices(name, arguments, options)
        is_pinned, device = options.pop("pin_memory", False), options.get("device")
        wants_gpu = device is not None and torch.device(device).type == "cuda"
        if device is None or name in ("_parse_to", "device"):
            result = function(*arguments, **options)
            return tagged(result, "pinned") if is_pinned else result
        if name in ("tensor", "as_tensor"):
            return _move(function(*arguments, **{**options, "device": None}), device)
        with _unwatched():
            result = function(*arguments, **({**options, "device": HOST} if wants_gpu else options))
        counts["launches"] += wants_gpu and name not in _FREE
        return tagged(result) if wants_gpu else tagged(result, "pinned") if is_pinned else result

    def _differentiate(self, function, arguments, options):
        """A mode is off while it handles a call, but hooks and recomputed blocks need it."""
        outputs = tuple(tree_leaves(arguments[0]))
        given = options.get("gradient", options.get("grad_tensors", options.get("grad_outputs")))
        seeds = tuple(torch.ones_like(output) for output in outputs) if given is None else tuple(tree_leaves(given))
        inputs = tuple(arguments[1]) if function is torch.autograd.grad else ()
        with self:
            return torch.autograd.Variable._execution_engine.run_backward(
                outputs, seeds, bool(options.get("retain_graph")), False, inputs, True, accumulate_grad=not inputs
            )


def _patch_tensors():
    """Hooks ask for these while the mode is off."""

    def on_gpu_it_is(value, stock):
        return property(lambda tensor: value if is_on_gpu(tensor) and not _is_unwatched() else stock.__get__(tensor))

    for name, value in {"device": GPU, "is_cuda": True, "is_cpu": False}.items():
        setattr(torch.Tensor, name, on_gpu_it_is(value, getattr(torch.Tensor, name)))
    torch.Tensor.record_stream = lambda tensor, stream: None


class _Stream:
    """Or an event. All work is done as it is queued."""

    device = GPU

    def __init__(self, *_, **__):
        pass

    def synchronize(self):
        _wait()

    def query(self):
        return True

    def record_event(self):
        return self

    record = wait = wait_event = wait_stream = __init__


def _patch_cuda(memory):
    generator = torch.Generator()
    card = SimpleNamespace(name="pretended", major=9, minor=0, total_memory=memory, multi_processor_count=1)
    constants = {
        **dict.fromkeys(("is_available", "is_bf16_supported"), True),
        **dict.fromkeys(("current_device", "max_memory_reserved", "max_memory_allocated", "memory_allocated"), 0),
        **dict.fromkeys(("set_device", "empty_cache", "manual_seed", "manual_seed_all", "set_rng_state", "init")),
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_capability": (9, 0),
        "get_device_name": card.name,
        "get_device_properties": card,
        "get_arch_list": ["sm_90"],
        "get_rng_state": generator.get_state(),
        "mem_get_info": (memory, memory),
        "memory_stats": Counter(),
        "current_stream": _Stream(),
        "stream": nullcontext(),
    }
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    torch.cuda.Stream = torch.cuda.Event = _Stream
    torch.cuda.synchronize = lambda *_: _wait()
    group = torch._C._group_tensors_by_device_and_dtype
    torch._C._group_tensors_by_device_and_dtype = lambda lists, *rest: {
        (lists[0][0].device, dtype): grouped for (_, dtype), grouped in group(lists, *rest).items()
    }
    stock_generator = torch.Generator
    torch.Generator = lambda device=None: stock_generator()


def _patch_autocast():
    """The CPU's autocast stands in for CUDA's."""
    stock = torch.autocast.__init__

    def init(self, device_type, dtype=None, enabled=True, cache_enabled=None):
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cpu")
        stock(self, device_type, dtype, enabled, cache_enabled)

    torch.autocast.__init__ = init
    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    torch.is_autocast_enabled, torch.get_autocast_dtype = lambda *_: is_enabled("cpu"), lambda _: get_dtype("cpu")


@contextmanager
def _watching():
    with _Calls(), _Operations():
        yield


@contextmanager
def pretended_gpu(memory=80 << 30):
    from composer.devices import DeviceGPU

    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    sys.modules["triton"] = sys.modules.get("triton") if "TRITON_INTERPRET" in os.environ else None
    _patch_cuda(memory)
    _patch_tensors()
    _patch_autocast()
    DeviceGPU.dist_backend = "gloo"
    run = threading.Thread.run

    def watched_run(thread):
        with _watching():
            run(thread)

    threading.Thread.run = watched_run
    with _watching():
        yield counts


class Counts(NamedTuple):
    steps: list[Counter]  # Of each training step after the first.
    waits_in_steps: Counter  # By file and line.
    other_waits: Counter


def counted_steps(command):
    """Run a command on the pretended device."""
    from composer_ext.cli import main
    from composer_ext.training.callbacks.peak_memory import PeakMemory

    steps, lines, before = [], Counter(), Counter()

    def batch_start(self, state, logger):
        counts.clear()
        before.update(waits_by_line)
        waits_by_line.clear()

    def batch_end(self, state, logger):
        steps.append(Counter(counts))
        lines.update(waits_by_line)
        waits_by_line.clear()

    PeakMemory.batch_start, PeakMemory.batch_end = batch_start, batch_end
    with pretended_gpu():
        assert main(command) == 0, command
    return Counts(steps[1:], lines, before)

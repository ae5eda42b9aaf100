"""Learn a model's sizes from its config alone, by running one layer of each kind on fake tensors, with no data."""

import json
import logging
import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from composer_ext import files, stack
from composer_ext.errors import first_line
from composer_ext.memory.recompute import checkpoint_blocks
from composer_ext.models import experts, hub, quantized, wrappers
from composer_ext.models.architecture import Architecture
from composer_ext.models.experts import MoE
from composer_ext.planning.model_spec import ModelSpec
from composer_ext.stack.weights import restacked
from composer_ext.storage import checked

log = logging.getLogger(__name__)

_VERSION = 4
# A CPU's SDPA keeps all attention scores under dropout. A GPU's is either fused, or keeps them always.
Attention = Literal["cpu", "fused", "whole"]


class Sizes(NamedTuple):
    """Counts of elements."""

    weights: int
    trained: int
    largest: int  # The largest trained weight.
    block: int  # The largest transformer block.
    outside: int  # The weights in no block.
    head: int  # The output layer's weights.
    tied: bool
    layers: int
    hidden: int
    cache_per_token: int  # Keys and values, in all layers.
    copied: int  # The weights that transformers makes anew in host memory as it loads: restacked or dequantised.


class Activations(NamedTuple):
    """Bytes, for one microbatch."""

    kept: int  # From the forward pass for the backward pass.
    working: int  # The most above that at any time.


def sizes(spec: ModelSpec) -> Sizes:
    return Sizes(*_cached(spec, [], lambda: _count_sizes(spec.build())))


def _count_sizes(model: Any) -> Sizes:
    config = model.config.get_text_config()
    blocks = [_count(block) for block in hub.blocks_of(model)]
    towers = set(wrappers.tower_weights(model).values())
    trained = [weight.numel() for weight in model.parameters() if weight.requires_grad and weight not in towers]
    embedding = model.get_input_embeddings().weight
    head = getattr(model.get_output_embeddings(), "weight", embedding)
    hidden = embedding.shape[1]
    layers = getattr(config, "num_hidden_layers", len(blocks))
    values = {**{key: getattr(config, key) for key in config.attribute_map if hasattr(config, key)}, **config.to_dict()}
    heads = values.get("num_attention_heads") or 1
    key_value_heads, head_dim = values.get("num_key_value_heads") or heads, values.get("head_dim") or hidden // heads
    is_quantized = quantized.method_of(model.config.to_dict()) is not None
    return Sizes(
        weights=_count(model),
        trained=sum(trained),
        largest=max(trained),
        block=max(blocks, default=0),
        outside=_count(model) - sum(blocks),
        head=head.numel(),
        tied=head is embedding,
        layers=layers,
        hidden=hidden,
        cache_per_token=2 * layers * key_value_heads * head_dim,
        copied=_count(model) if is_quantized else restacked(model),
    )


def activations(
    spec: ModelSpec,
    shape: tuple[int, int],
    weights: torch.dtype,
    compute: torch.dtype,
    checkpointing: bool,
    dropout: bool,
    attention: Attention,
) -> Activations:
    """Return what a microbatch of `shape` takes, without its logits."""

    def measure() -> Activations:
        model = sizes(spec)
        try:
            return _trace(spec, shape, weights, compute, checkpointing, dropout, attention)
        except Exception as error:  # A model that branches on its data.
            log.warning("This model cannot be traced (%s), so its activations are a rough guess.", first_line(error))
            hidden_states = math.prod(shape) * model.hidden * weights.itemsize
            per_layer = hidden_states * (1 if checkpointing else 24)
            return Activations(model.layers * per_layer, working=32 * hidden_states)

    return Activations(*_cached(spec, [shape, str(weights), str(compute), checkpointing, dropout, attention], measure))


def _trace(
    spec: ModelSpec,
    shape: tuple[int, int],
    weights: torch.dtype,
    compute: torch.dtype,
    checkpointing: bool,
    dropout: bool,
    attention: Attention,
) -> Activations:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    # The first layer is traced apart, since its input may need no gradient.
    kinds = [None, *_kinds(spec.build())[1:]]
    traced = sorted({kinds.index(kind) for kind in kinds})
    # With a tiny vocabulary, the embedding's gradient and the logits stay out of the count.
    model = spec.build(weights, traced, vocab_size=8, pad_token_id=0).train(dropout)
    _route_evenly(model)
    if checkpointing:
        checkpoint_blocks(model)
    tracker = MemTracker()
    around_blocks: list[int] = []

    def used(kind: str = "current") -> int:
        return int(tracker.get_tracker_snapshot(kind)[torch.device("cpu")]["Total"])

    # The tracker warns of modules that it cannot place, and only its total is read.
    with FakeTensorMode(allow_non_fake_inputs=True), warnings.catch_warnings(action="ignore", category=UserWarning):
        _make_fake(model)
        for block in hub.blocks_of(model):
            block.register_forward_pre_hook(lambda *_: around_blocks.append(used()))
            block.register_forward_hook(lambda *_: around_blocks.append(used()))
        tracker.track_external(model)
        # Without its hooks on gradients, which frozen weights refuse and which would keep them in the count.
        vars(tracker)["_track_module_params_and_buffers"] = lambda *_, **__: (0, 0)
        with tracker, _attending(attention):
            at_start = used()
            with torch.autocast("cpu", compute, cache_enabled=False) if compute != torch.float32 else nullcontext():
                loss = model(input_ids=torch.zeros(shape, dtype=torch.long), use_cache=False).logits.sum()
            after_forward = used()
            loss.backward()
    by_block = zip(traced, around_blocks[::2], around_blocks[1::2], strict=False)  # Recomputed, they run again later.
    untraced = sum((kinds.count(kinds[index]) - 1) * (after - before) for index, before, after in by_block)
    return Activations(after_forward - at_start + untraced, used("peak") - after_forward)


def _attending(attention: Attention) -> AbstractContextManager[Any]:
    """Have the CPU's SDPA keep what the kernel that will run does."""
    stock = F.scaled_dot_product_attention

    def fused(*inputs: Any, **options: Any) -> Tensor:
        return stock(*inputs, **{**options, "dropout_p": 0.0})

    if attention == "fused":
        return patch.object(F, "scaled_dot_product_attention", fused)
    return sdpa_kernel(SDPBackend.MATH) if attention == "whole" else nullcontext()


def _kinds(model: Any) -> list[Any]:
    """Return, for each layer, something that differs where its weights or its type do."""
    blocks = hub.blocks_of(model)
    types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(blocks)
    return [
        (kind, [(name, weight.shape) for name, weight in block.named_parameters()])
        for kind, block in zip(types, blocks, strict=False)
    ]


class _Keeping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, kept: Tensor) -> Tensor:
        ctx.save_for_backward(kept)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _route_evenly(model: Any) -> None:
    """Fake tensors have no values to route by. How the tokens are divided among experts hardly changes the memory."""
    architecture = Architecture.if_known(model.config.to_dict(), model)
    if architecture is None or architecture.family.experts is None:
        return

    def forward(moe: MoE, hidden: Tensor) -> Any:
        flat = hidden.flatten(0, -2)
        routing = moe.route(flat)
        # One expert takes all the tokens. Under autocast, each of the others would keep a copy of its weights too.
        output = moe.output(flat, routing, [torch.arange(len(flat)).repeat(moe.per_token)])
        first = [weight for weight in next(moe.experts()) if weight is not None]
        if torch.is_autocast_enabled("cpu") and first[0].dtype != torch.get_autocast_dtype("cpu"):
            copies = (moe.count - 1) * sum(weight.numel() for weight in first)
            output = _Keeping.apply(output, torch.empty(copies, dtype=torch.get_autocast_dtype("cpu")))
        return moe.as_returned(output.view_as(hidden), routing.logits)

    for block in filter(experts.path_in, hub.blocks_of(model)):
        moe = MoE(block, architecture)
        moe.module.forward = partial(forward, moe)


def _make_fake(model: nn.Module) -> None:
    """Replace meta tensors by fake ones, whose gradients are dropped as soon as they are made."""

    def drop_gradient(weight: Tensor) -> None:
        weight.grad = None

    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            fake = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad)
            setattr(module, name, fake)
            if fake.requires_grad:
                fake.register_post_accumulate_grad_hook(drop_gradient)
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _cached(spec: ModelSpec, settings: list[Any], compute: Callable[[], tuple[Any, ...]]) -> list[Any]:
    """A trace takes a second, a search takes many, and every start of every rank needs the same ones."""
    config = {**spec.config.to_dict(), "_name_or_path": ""}
    key = json.dumps(
        [
            _VERSION,
            torch.__version__,
            stack.TRANSFORMERS,
            config,
            spec.options,
            spec.adapters,
            spec.mpt_class,
            settings,
        ],
        default=str,
    )
    path = files.cache_root() / "traces" / files.fingerprint(key)
    stored = checked.read(path)
    if stored is not None:
        return list(stored["result"])
    with torch.random.fork_rng(devices=[]):
        result = list(compute())
    with suppress(OSError):  # The cache is full or read-only, or another process is writing the same.
        checked.write(path, {"result": result})
    return result

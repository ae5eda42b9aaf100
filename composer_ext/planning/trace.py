"""Learn a model's sizes from its config alone, by running two of its layers on fake tensors, which hold no data."""

import json
import logging
import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from composer_ext import files, stack
from composer_ext.errors import first_line
from composer_ext.memory.recompute import checkpoint_blocks
from composer_ext.models import hub
from composer_ext.models.architecture import Architecture
from composer_ext.models.experts import MoE
from composer_ext.planning.model_spec import ModelSpec
from composer_ext.storage import checked

log = logging.getLogger(__name__)

_VERSION = 3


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


class Activations(NamedTuple):
    """Bytes, for one microbatch."""

    kept: int  # From the forward pass for the backward pass.
    working: int  # The most above that at any time.


class _TwoLayers(NamedTuple):
    """Bytes, as traced."""

    kept: int
    kept_per_layer: int
    working: int


def sizes(spec: ModelSpec) -> Sizes:
    return Sizes(*_cached(spec, [], lambda: _count_sizes(spec.build())))


def _count_sizes(model: Any) -> Sizes:
    config = model.config.get_text_config()
    blocks = [_count(block) for block in hub.blocks_of(model)]
    trained = [weight.numel() for weight in model.parameters() if weight.requires_grad]
    embedding = model.get_input_embeddings().weight
    head = getattr(model.get_output_embeddings(), "weight", embedding)
    hidden = embedding.shape[1]
    layers = getattr(config, "num_hidden_layers", len(blocks))
    heads = getattr(config, "num_attention_heads", 1)
    key_value_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or hidden // heads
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
    )


def activations(
    spec: ModelSpec,
    shape: tuple[int, int],
    weights: torch.dtype,
    compute: torch.dtype,
    checkpointing: bool,
    dropout: bool,
) -> Activations:
    """Return what a microbatch of `shape` takes, without its logits."""

    def measure() -> Activations:
        model = sizes(spec)
        try:
            traced = _trace(spec, shape, weights, compute, checkpointing, dropout)
        except Exception as error:  # A model that branches on its data.
            log.warning("This model cannot be traced (%s), so its activations are a rough guess.", first_line(error))
            hidden_states = math.prod(shape) * model.hidden * weights.itemsize
            per_layer = hidden_states * (1 if checkpointing else 24)
            traced = _TwoLayers(kept=2 * per_layer, kept_per_layer=per_layer, working=32 * hidden_states)
        return Activations(traced.kept + (model.layers - 2) * traced.kept_per_layer, traced.working)

    return Activations(*_cached(spec, [shape, str(weights), str(compute), checkpointing, dropout], measure))


def _trace(
    spec: ModelSpec,
    shape: tuple[int, int],
    weights: torch.dtype,
    compute: torch.dtype,
    checkpointing: bool,
    dropout: bool,
) -> _TwoLayers:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    # With a tiny vocabulary, the embedding's gradient and the logits stay out of the count.
    model = spec.build(weights, num_hidden_layers=2, vocab_size=8, pad_token_id=None).train(dropout)
    _route_evenly(model)
    if checkpointing:
        checkpoint_blocks(model)
    tracker = MemTracker()
    around_last_block: list[int] = []

    def used(kind: str = "current") -> int:
        return int(tracker.get_tracker_snapshot(kind)[torch.device("cpu")]["Total"])

    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(model)
        last_block = hub.blocks_of(model)[-1]
        last_block.register_forward_pre_hook(lambda *_: around_last_block.append(used()))
        last_block.register_forward_hook(lambda *_: around_last_block.append(used()))
        tracker.track_external(model)
        # Without its hooks on gradients, which frozen weights refuse and which would keep them in the count.
        vars(tracker)["_track_module_params_and_buffers"] = lambda *_, **__: (0, 0)
        with tracker:
            at_start = used()
            with torch.autocast("cpu", compute, cache_enabled=False) if compute != torch.float32 else nullcontext():
                loss = model(input_ids=torch.zeros(shape, dtype=torch.long), use_cache=False).logits.sum()
            after_forward = used()
            loss.backward()
    before, after = around_last_block[:2]  # With checkpointing, it runs again later.
    return _TwoLayers(after_forward - at_start, after - before, used("peak") - after_forward)


def _route_evenly(model: Any) -> None:
    """Fake tensors have no values to route by. How the tokens are divided among experts hardly changes the memory."""
    architecture = Architecture.if_known(model.config.to_dict())
    if architecture is None or architecture.family.experts is None:
        return

    def forward(moe: MoE, hidden: Tensor) -> Any:
        flat = hidden.flatten(0, -2)
        routing = moe.route(flat)
        tokens = torch.arange(len(flat)).repeat(moe.per_token).tensor_split(moe.count)
        return stack.as_mixture_output(moe.output(flat, routing, list(tokens)).view_as(hidden), routing.logits)

    for block in hub.blocks_of(model):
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

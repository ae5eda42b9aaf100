"""Learn a model's sizes from its config alone, by running two of its layers on fake tensors, which hold no data."""

import copy
import json
import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from composer_ext import files
from composer_ext.errors import first_line
from composer_ext.memory.recompute import checkpoint_blocks
from composer_ext.models import hub, lora

log = logging.getLogger(__name__)

_VERSION = 1
_MPT_NAMES = {"num_hidden_layers": "n_layers"}


class Sizes(NamedTuple):
    """Counts of elements."""

    weights: int
    trained: int
    largest: int  # The largest trained weight.
    block: int
    outside: int  # The weights in no block.
    head: int  # The output layer's weights.
    tied: bool
    layers: int
    hidden: int
    cache_per_token: int


class Activations(NamedTuple):
    """Bytes, for one microbatch."""

    kept: int  # From the forward pass for the backward pass.
    working: int  # The most above that at any time.


class Blueprint(NamedTuple):
    config: Any  # A transformers config.
    options: Mapping[str, Any]  # For `from_config`.
    adapters: Mapping[str, Any] | None = None
    model_class: Any = None  # If transformers does not know it.

    def build(self, dtype: torch.dtype = torch.float32, **changes: Any) -> Any:
        config = copy.deepcopy(self.config)
        for key, value in changes.items():
            setattr(config.get_text_config(), _MPT_NAMES.get(key, key) if self.model_class else key, value)
        if self.model_class:
            with torch.device("meta"):
                return self.model_class(config).to(dtype)
        model = hub.empty_model(config, dtype, **self.options)
        if self.adapters:
            lora.inject(model, self.adapters)
        return model


def sizes(blueprint: Blueprint) -> Sizes:
    def count() -> Sizes:
        model = blueprint.build()
        config, blocks = model.config.get_text_config(), [_count(block) for block in hub.blocks_of(model)]
        trained = [weight.numel() for weight in model.parameters() if weight.requires_grad]
        table = model.get_input_embeddings().weight
        head = getattr(model.get_output_embeddings(), "weight", table)
        hidden, heads = table.shape[1], getattr(config, "num_attention_heads", 1)
        layers = getattr(config, "num_hidden_layers", len(blocks))
        keys = (getattr(config, "num_key_value_heads", 0) or heads) * (
            getattr(config, "head_dim", 0) or hidden // heads
        )
        return Sizes(
            _count(model), sum(trained), max(trained), max(blocks, default=0), _count(model) - sum(blocks),
            head.numel(), head is table, layers, hidden, 2 * layers * keys,
        )  # fmt: skip

    return Sizes(*_cached(blueprint, [], count))


def activations(
    blueprint: Blueprint, shape: tuple[int, int], weights: torch.dtype, compute: torch.dtype, checkpointing: bool
) -> Activations:
    """Return what a microbatch of `shape` takes, without its logits."""

    def measure() -> Activations:
        model = sizes(blueprint)
        try:
            kept, per_layer, working = _trace(blueprint, shape, weights, compute, checkpointing)
        except Exception as error:  # A model that branches on its data, as a mixture of experts does.
            log.warning("This model cannot be traced (%s), so its activations are a rough guess.", first_line(error))
            stream = shape[0] * shape[1] * model.hidden * weights.itemsize
            per_layer = stream * (1 if checkpointing else 24)
            kept, working = 2 * per_layer, 32 * stream
        return Activations(kept + (model.layers - 2) * per_layer, working)

    return Activations(*_cached(blueprint, [shape, str(weights), str(compute), checkpointing], measure))


def _trace(
    blueprint: Blueprint, shape: tuple[int, int], weights: torch.dtype, compute: torch.dtype, checkpointing: bool
) -> tuple[int, int, int]:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    # With a tiny vocabulary, the embedding's gradient and the logits stay out of the count.
    model = blueprint.build(weights, num_hidden_layers=2, vocab_size=8, pad_token_id=None).train()
    if checkpointing:
        checkpoint_blocks(model)
    tracker, at_blocks = MemTracker(), []

    def used(kind: str = "current") -> int:
        return int(tracker.get_tracker_snapshot(kind)[torch.device("cpu")]["Total"])

    def forget(weight: Tensor) -> None:
        weight.grad = None

    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, weight in module._parameters.items():
                if weight is not None:
                    fake = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad)
                    module._parameters[name] = fake
                    if fake.requires_grad:
                        fake.register_post_accumulate_grad_hook(forget)
            for name, buffer in module._buffers.items():
                module._buffers[name] = None if buffer is None else torch.empty(buffer.shape, dtype=buffer.dtype)
        hub.blocks_of(model)[-1].register_forward_pre_hook(lambda *_: at_blocks.append(used()))
        hub.blocks_of(model)[-1].register_forward_hook(lambda *_: at_blocks.append(used()))
        tracker.track_external(model)
        # Without its hooks on gradients, which frozen weights refuse and which would keep them in the count.
        vars(tracker)["_track_module_params_and_buffers"] = lambda *_, **__: (0, 0)
        with tracker:
            start = used()
            with torch.autocast("cpu", compute, cache_enabled=False) if compute != torch.float32 else nullcontext():
                loss = model(input_ids=torch.zeros(shape, dtype=torch.long), use_cache=False).logits.sum()
            kept = used()
            loss.backward()
    return kept - start, at_blocks[1] - at_blocks[0], used("peak") - kept


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _cached(blueprint: Blueprint, settings: list[Any], compute: Callable[[], tuple[Any, ...]]) -> list[Any]:
    """A trace takes a second, a search takes many, and every start of every rank needs the same ones."""
    config = {**blueprint.config.to_dict(), "_name_or_path": ""}
    key = json.dumps([_VERSION, torch.__version__, config, *blueprint[1:], settings], default=str)
    path = files.cache_folder("traces") / files.fingerprint(key)
    try:
        return list(json.loads(path.read_text()))
    except (OSError, ValueError):  # Not there, or still being written.
        with torch.random.fork_rng(devices=[]):
            result = list(compute())
        path.write_text(json.dumps(result))
        return result

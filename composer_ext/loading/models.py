"""The one way in which a model is loaded: read it, convert it, add adapters, and place it. No weight is held twice."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from composer.utils import reproducibility
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import PreTrainedModel

from composer_ext import stack
from composer_ext.config.components import building
from composer_ext.config.job import Job
from composer_ext.loading import trimming
from composer_ext.memory import four_bits
from composer_ext.memory.compiling import compile_blocks
from composer_ext.memory.weights import OffloadedWeights, move_out, rounded_by_autocast
from composer_ext.models import hub, lora, wrappers
from composer_ext.models.placement import Placement
from composer_ext.parallel import collectives
from composer_ext.tensors import pages


class LoadOptions(NamedTuple):
    # Offloaded weights come to the device a block at a time. The Trainer shards a trainable model, and not we.
    weights: Literal["whole", "offloaded", "sharded", "4 bits"]
    device: torch.device
    dtype: torch.dtype
    trainable: bool = False  # It then gets the adapters of `model.peft_config`.
    offload_folder: Path | None = None  # For trainable weights. Frozen ones stay in their own files.
    token_rows: tuple[int, ...] = ()  # The tokens whose rows are trained beside the adapters.
    unrounded_dtype: torch.dtype | None = None  # For all but linear layers' weights, which autocast would not round.
    compute_dtype: torch.dtype | None = None  # Of a trainable model's products, if its weights can be moved or held so.
    compile_options: Mapping[str, Any] | None = None
    fill: Callable[[Any], None] | None = None  # It gives a frozen model other weights, in files in `offload_folder`.


def load_model(job: Job, name: str | Path, options: LoadOptions, key: str = hub.MODEL_KEY) -> PreTrainedModel:
    """An error names `key`."""
    settings, seed = job.config.model, job.config.seed
    if options.trainable and (settings.config_overrides or not settings.pretrained):  # Some weights may be drawn.
        reproducibility.seed_all(seed)
    model = _random_model(job) if options.trainable and not settings.pretrained else read_model(job, name, key)

    if options.trainable:
        setattr(model.config, stack.DTYPE, options.dtype)
        wrappers.freeze_towers(model, options.dtype)
    else:
        model.requires_grad_(False)
    if options.fill is not None:
        move_out(model, options.dtype, options.offload_folder)
        options.fill(model)
    dtypes = _unrounded(model, options.unrounded_dtype)
    if options.weights == "offloaded" and options.trainable:
        move_out(model, options.dtype, options.offload_folder)
    elif options.weights == "4 bits":  # The adapters come first.
        model.base_fingerprint = lora.fingerprint_of_base(model)
    elif options.weights == "offloaded" or (options.weights == "sharded" and options.trainable):
        pages.note_read_only(model.parameters())  # They are converted as they are used, or as FSDP shards them.
    else:
        _move_to_device(model, options, dtypes)

    if options.trainable and settings.adapters:
        with torch.random.fork_rng(devices=[]), _seeming_to_be(model, options.dtype):
            torch.manual_seed(seed)  # The same on every rank.
            lora.inject(
                model, {**settings.adapters, "revision": job.commit_of(str(model.name_or_path))}, options.token_rows
            )
    if options.compile_options is not None:
        compile_blocks(model, dict(options.compile_options))
    if options.weights == "4 bits":
        states_dtype = options.unrounded_dtype or options.dtype
        four_bits.hold(model, options.device, options.compute_dtype or options.dtype, states_dtype)
        _move_to_device(model, options, dtypes)
    if options.weights == "offloaded":
        if options.compute_dtype and options.device.type == "cuda":
            dtypes = rounded_by_autocast(model, options.compute_dtype)
        model.offloaded_weights = OffloadedWeights(model, Placement(options.device, options.dtype), dtypes)
    return model.train(options.trainable)


def read_model(job: Job, name: str | Path, key: str = hub.MODEL_KEY) -> PreTrainedModel:
    """The first step alone, to look at a model: its weights are mapped from its files, and in their dtype."""
    settings = job.config.model
    overrides = settings.config_overrides if str(name) == job.config.source and not job.built_by_foundry else None
    model = hub.load_model(
        name, key, overrides, job.without_towers, revision=job.commit_of(str(name)), **settings.loading_options
    )
    if job.kept_tokens and len(model.get_input_embeddings().weight) > len(job.kept_tokens):
        trimming.trim_model(model, job.kept_tokens)
    return model


def convert(weights: Iterable[nn.Parameter], device: torch.device, dtype: torch.dtype) -> None:
    """Move freshly loaded weights one at a time, and let go of their files' pages.

    `Module.to` would convert the rotary frequencies too.
    """
    weights = list(weights)
    weights_per_storage = Counter(weight.untyped_storage().data_ptr() for weight in weights)
    for weight in weights:
        stored = weight.data
        weight.data = stored.to(device, dtype)
        was_copied = stored.data_ptr() != weight.data_ptr()
        if was_copied and weights_per_storage[stored.untyped_storage().data_ptr()] == 1:
            pages.drop(stored)


def _random_model(job: Job) -> PreTrainedModel:
    source, settings = job.config.source, job.config.model
    config = hub.load_config(
        source, settings.trust_remote_code, revision=job.commit_of(source), overrides=settings.config_overrides
    )
    options = hub.with_exact_attention(config, settings.loading_options)
    with building("model"):
        return hub.auto_class(config).from_config(config, **{stack.DTYPE: torch.float32}, **options)


def _unrounded(model: PreTrainedModel, dtype: torch.dtype | None) -> dict[Tensor, torch.dtype]:
    if dtype is None:
        return {}
    linear = {weight for module in model.modules() if type(module) is nn.Linear for weight in module.parameters()}
    linear.discard(model.get_input_embeddings().weight)  # A tied head is the embedding too.
    return dict.fromkeys(set(model.parameters()) - linear, dtype)


def _move_to_device(model: PreTrainedModel, options: LoadOptions, dtypes: Mapping[Tensor, torch.dtype]) -> None:
    """A sharded model goes block by block, so that no rank ever holds all of it."""
    device = options.device
    sharded_blocks = hub.blocks_of(model) if options.weights == "sharded" else []
    # The embedding and the head stay whole: the loss reads the head after the forward pass has ended.
    in_blocks = {weight for block in sharded_blocks for weight in block.parameters() if weight not in dtypes}
    whole = [weight for weight in model.parameters() if weight not in in_blocks]
    for dtype in {options.dtype, *dtypes.values()}:
        convert([weight for weight in whole if dtypes.get(weight, options.dtype) == dtype], device, dtype)
    if sharded_blocks:
        mesh = init_device_mesh(device.type, (collectives.world_size(),))
        for block in sharded_blocks:
            convert([weight for weight in block.parameters() if weight in in_blocks], device, options.dtype)
            fully_shard(block, mesh=mesh, ignored_params=set(whole))
        fully_shard(model.base_model, mesh=mesh, ignored_params=set(whole))
    model.to(device)


@contextmanager
def _seeming_to_be(model: PreTrainedModel, dtype: torch.dtype) -> Iterator[None]:
    """An adapter is made in the dtype of its layer, which FSDP may be yet to convert."""
    stored = {weight: weight.data for weight in model.parameters()}
    for weight in stored:
        weight.data = weight.new_empty((), dtype=dtype).expand(weight.shape)
    yield
    for weight, data in stored.items():
        weight.data = data

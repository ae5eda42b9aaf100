"""Patches to dependencies and uses of their private names, each with its reason.

tests/parallel/test_compat.py shows that each patch is still needed. docs/architecture.md lists the few modules
elsewhere whose whole job is to read a dependency's internals.
"""

from composer_ext.parallel.compat.attention import masks_without_waits, repeated_key_value_heads
from composer_ext.parallel.compat.bfloat16 import widened_bfloat16
from composer_ext.parallel.compat.foundry import model_being_optimized
from composer_ext.parallel.compat.fsdp import (
    converting_while_wrapping,
    flat_parameters,
    fsdp_wrapping,
    unwrapped,
    wrap_anywhere,
)
from composer_ext.parallel.compat.saving import torch_save, without_torchscript
from composer_ext.parallel.compat.trainer import (
    checkpoint_loading,
    clip_adaptively,
    describe_integrations,
    elapsed,
    free_ddp_buckets,
    leaving_weights,
    state_without_weights,
    torch_device,
    without_ddp,
    wrap_with_fsdp,
)
from composer_ext.parallel.compat.waits import TrainerWithFewWaits

__all__ = [
    "TrainerWithFewWaits",
    "checkpoint_loading",
    "clip_adaptively",
    "converting_while_wrapping",
    "describe_integrations",
    "elapsed",
    "flat_parameters",
    "free_ddp_buckets",
    "fsdp_wrapping",
    "leaving_weights",
    "masks_without_waits",
    "model_being_optimized",
    "repeated_key_value_heads",
    "state_without_weights",
    "torch_device",
    "torch_save",
    "unwrapped",
    "widened_bfloat16",
    "without_ddp",
    "without_torchscript",
    "wrap_anywhere",
    "wrap_with_fsdp",
]

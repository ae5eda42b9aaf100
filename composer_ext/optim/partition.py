"""Divide each weight into the blocks that share one second moment (Zhang et al., arXiv 2406.16793)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import nn

from composer_ext.models.families import query_and_key_modules
from composer_ext.models.family import Layout, fused_heads
from composer_ext.parallel.layout import Shard

STACKED_EXPERTS = "output of each expert"
_ADAPTER_INPUTS = {"lora_A", "lora_embedding_A"}


@dataclass(frozen=True)
class Partition:
    """A weight, read as a matrix `width` wide, has one second moment for each row, or for each column."""

    rule: str
    width: int
    moments: int
    by_column: bool = False
    decays: bool = True
    # For fused attention: the moments fall into equal runs, one a head; those of a query or key head are averaged.
    pooled: tuple[bool, ...] = ()

    @property
    def blocks(self) -> int:
        if not self.pooled:
            return self.moments
        return sum(1 if pooled else self.moments // len(self.pooled) for pooled in self.pooled)


def partition(shard: Shard, modules: Mapping[str, nn.Module]) -> Partition:
    """Choose a weight's blocks. `modules` maps each prefix, such as `model.norm.`, to its module."""
    shape, path = shard.shape, shard.name.split(".")
    size = math.prod(shape)
    if "bias" in path[-1]:
        return Partition("element", width=1, moments=size, decays=False)
    if len(shape) < 2 or "norm" in type(shard.module).__name__.lower():
        return Partition("tensor", width=size, moments=1, decays=False)

    if len(shape) == 3 and "expert" in type(shard.module).__name__.lower():  # A layer's experts, one after another.
        return Partition(STACKED_EXPERTS, width=shape[2], moments=shape[0] * shape[1])
    transposed = type(shard.module).__name__ == "Conv1D"  # GPT-2 stores its linear layers so.
    outputs = shape[1] if transposed else shape[0]
    width = size // shape[0]
    by_output = Partition("output", width, outputs, by_column=transposed)
    if _ADAPTER_INPUTS.intersection(path):
        return by_output

    layouts = query_and_key_modules()
    for depth, name in enumerate(path):
        layout = layouts.get(name.lower())
        if layout is None:
            continue
        query_heads, head_dim = _heads(path[:depth], modules)
        if not head_dim or outputs % head_dim:
            continue
        if layout is Layout.SEPARATE:
            if not transposed:
                return Partition("head", width * head_dim, outputs // head_dim)
        elif pooled := _query_and_key_heads(layout, outputs // head_dim, query_heads):
            return replace(by_output, rule="head for queries and keys, output for values", pooled=pooled)
    return by_output


def _heads(path: list[str], modules: Mapping[str, nn.Module]) -> tuple[int, int]:
    """Return the number and size of the heads of the attention module at `path`, or 0 where it does not say."""
    prefixes = ["".join(f"{part}." for part in path[:depth]) for depth in range(len(path), -1, -1)]
    attention, *parents = [modules[prefix] for prefix in prefixes]
    sources = [attention, *(module.config for module in (attention, *parents) if hasattr(module, "config"))]

    def find(*names: str) -> int:
        values = (getattr(source, name, None) for source in sources for name in names)
        return next((value for value in values if isinstance(value, int)), 0)

    heads = find("num_heads", "num_attention_heads", "n_heads", "n_head")
    head_dim = find("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
    if heads and not head_dim:
        head_dim = find("hidden_size", "embed_dim", "d_model", "dim") // heads
    return heads, head_dim


def _query_and_key_heads(layout: Layout, all_heads: int, query_heads: int) -> tuple[bool, ...]:
    """Say, for each head of a fused weight, whether it is a query or a key. Return nothing if the counts do not fit."""
    key_value_heads, remainder = divmod(all_heads - query_heads, 2)
    if key_value_heads < 1 or remainder or query_heads % key_value_heads:
        return ()
    return tuple(head.role != "value" for head in fused_heads(layout, query_heads, key_value_heads))

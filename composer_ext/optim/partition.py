"""Divide each weight into the blocks that share one second moment (Zhang et al., arXiv 2406.16793)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from composer_ext.parallel.layout import Shard

_QUERY_OR_KEY = {"q_proj", "k_proj", "wq", "wk", "query", "key", "q", "k", "q_lin", "k_lin"}
_STACKED = {"c_attn", "wqkv", "qkv_proj", "qkv", "in_proj_weight"}  # All queries, then all keys, then all values.
_INTERLEAVED = {"query_key_value"}  # For each key-value group: its queries, its key, its value.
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
        return Partition("element", 1, size, decays=False)
    if len(shape) < 2 or "norm" in type(shard.module).__name__.lower():
        return Partition("tensor", size, 1, decays=False)

    by_column = type(shard.module).__name__ == "Conv1D"  # GPT-2 stores its linear layers transposed.
    outputs, width = shape[by_column], size // shape[0]
    rule = "output"
    pooled: tuple[bool, ...] = ()
    for depth, name in enumerate(part.lower() for part in path):
        if name in _QUERY_OR_KEY | _STACKED | _INTERLEAVED and not _ADAPTER_INPUTS.intersection(path):
            heads, head_dim = _heads(path[:depth], modules)
            if not head_dim or outputs % head_dim:
                continue
            if name in _QUERY_OR_KEY and not by_column:
                return Partition("head", width * head_dim, outputs // head_dim)
            if pooled := _query_and_key_heads(name, outputs // head_dim, heads):
                rule = "head for queries and keys, output for values"
    return Partition(rule, width, outputs, by_column, pooled=pooled)


def _heads(path: list[str], modules: Mapping[str, nn.Module]) -> tuple[int, int]:
    """Return the number and size of the heads of the attention module at `path`, or 0 where it does not say."""
    lineage = [modules["".join(f"{part}." for part in path[:depth])] for depth in range(len(path), -1, -1)]
    sources = [lineage[0], *(module.config for module in lineage if hasattr(module, "config"))]

    def find(*names: str) -> int:
        values = (getattr(source, name, None) for source in sources for name in names)
        return next((value for value in values if isinstance(value, int)), 0)

    heads = find("num_heads", "num_attention_heads", "n_heads", "n_head")
    head_dim = find("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
    return heads, head_dim or (heads and find("hidden_size", "embed_dim", "d_model", "dim") // heads)


def _query_and_key_heads(name: str, total: int, queries: int) -> tuple[bool, ...]:
    groups, odd = divmod(total - queries, 2)
    if name in _QUERY_OR_KEY or groups < 1 or odd or queries % groups:
        return ()
    if name in _STACKED:
        return (True,) * (queries + groups) + (False,) * groups
    return ((True,) * (queries // groups + 1) + (False,)) * groups

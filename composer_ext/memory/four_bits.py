"""Hold a model's frozen weights in bitsandbytes' NF4, for QLoRA (Dettmers et al., arXiv 2305.14314).

While a block runs, its weights are whole again. So any module can use them as it likes, stacked experts too, and the
blocks must be recomputed, or the backward pass would keep them all. No checkpoint holds what is no parameter any more.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from composer_ext import stack
from composer_ext.models import hub
from composer_ext.tensors import heap, pages

BYTES_PER_WEIGHT = 0.5 + 1 / 64 + 4 / 64 / 256  # Its code, its block's scale, and the scale of that.
_KEPT_WHOLE = re.compile(r"(^|\.)(gate|router)\.|conv|bias")


class _Held(NamedTuple):
    module: nn.Module
    name: str
    codes: Tensor
    state: Any


def hold(model: Any, device: torch.device, dtype: torch.dtype, states_dtype: torch.dtype) -> None:
    """Quantise the blocks' mapped weights, one at a time. The tables stay whole, in the `dtype` of the products."""
    stack.import_bitsandbytes()
    pages.note_read_only(model.parameters())
    for block in hub.blocks_of(model):
        held = [_quantized(module, name, device, dtype) for module, name in _frozen_matrices(block)]
        block.forward = partial(_run_block, held, block.forward)
        heap.trim()
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    copies: dict[Tensor, Tensor] = {}
    for table in [*embeddings, model.get_output_embeddings()]:
        if isinstance(stored := table.weight, nn.Parameter):
            if stored not in copies:
                copies[stored] = stored.detach().to(device, dtype)
                pages.release(stored)
            del table.weight
            table.register_buffer("weight", copies[stored], persistent=False)
    for table in embeddings:
        table.register_forward_hook(lambda _, __, rows: rows.to(states_dtype), prepend=True)


def _frozen_matrices(block: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for path, weight in list(block.named_parameters()):
        if weight.ndim > 1 and not weight.requires_grad and not _KEPT_WHOLE.search(path):
            owner, _, name = path.rpartition(".")
            yield block.get_submodule(owner), name


def _quantized(module: nn.Module, name: str, device: torch.device, dtype: torch.dtype) -> _Held:
    from bitsandbytes.functional import quantize_4bit

    stored = getattr(module, name)
    codes, state = quantize_4bit(stored.detach().to(device, dtype), compress_statistics=True, quant_type="nf4")
    pages.release(stored)
    delattr(module, name)
    setattr(module, name, codes.new_empty(0, dtype=dtype))
    return _Held(module, name, codes, state)


def _run_block(held: list[_Held], forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    from bitsandbytes.functional import dequantize_4bit

    for module, name, codes, state in held:
        setattr(module, name, dequantize_4bit(codes, state))
    try:
        return forward(*inputs, **options)
    finally:
        for module, name, *_ in held:
            setattr(module, name, getattr(module, name).new_empty(0))

"""Keep attention on the kernels whose memory is linear in the length, and its masks from waiting for a GPU."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch

from composer_ext import machine, stack


def repeated_key_value_heads(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """transformers 5 leaves grouped queries to torch, which keeps all attention scores unless a flash kernel runs.

    On a GPU, that takes 16 bits and `sm_80`. On a CPU, it takes torch 2.11.
    """
    if device.type == "cuda":
        has_flash = dtype != torch.float32 and machine.has_bfloat16(on_gpu=True)
    else:
        has_flash = stack.release(torch.__version__) >= (2, 11)
    if has_flash or not stack.IS_CURRENT:
        return nullcontext()
    return patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *_: False)


def masks_without_waits() -> AbstractContextManager[Any]:
    """transformers 5 reads the positions in every forward pass, and builds a whole mask if they show packed rows."""
    if not stack.IS_CURRENT:
        return nullcontext()
    return patch("transformers.masking_utils.find_packed_sequence_indices", lambda positions: None)

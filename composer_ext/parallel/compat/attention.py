"""Keep attention's memory linear in the length, with the torch that a plain install brings."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch

from composer_ext import stack


def repeated_key_value_heads() -> AbstractContextManager[Any]:
    """transformers 5 leaves grouped queries to torch. On a CPU, torch 2.7 then keeps all attention scores."""
    if not stack.IS_CURRENT or stack.release(torch.__version__) >= (2, 11):
        return nullcontext()
    return patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *_: False)

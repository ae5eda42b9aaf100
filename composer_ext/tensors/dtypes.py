"""The names that recipes give to dtypes."""

from typing import Any

import torch

DTYPES = {
    "fp32": torch.float32,
    "float32": torch.float32,
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "amp_bf16": torch.bfloat16,
    "amp_fp16": torch.float16,
}


def dtype_named(name: Any) -> Any:
    """Return the dtype of that name. Anything else comes back as it is, for its user to accept or refuse."""
    return DTYPES.get(name, name)

"""What llm-foundry's entry points name. It imports this module only for a run that uses one of them."""

from collections.abc import Iterable
from typing import Any

from composer_ext.optim import adam_mini
from composer_ext.parallel import compat
from composer_ext.tensors.dtypes import dtype_named


class AdamMini(adam_mini.AdamMini):
    """Takes parameters first, as llm-foundry's optimizers do. Checkpoints know an optimizer by its class's name."""

    def __init__(self, params: Iterable[Any], momentum_dtype: Any = None, **arguments: Any) -> None:
        dtype = dtype_named(momentum_dtype)
        super().__init__(compat.model_being_optimized(), params=params, momentum_dtype=dtype, **arguments)

"""All that differs between the two stacks: transformers 4 with llm-foundry, and transformers 5 without it.

Importing this, or `configs`, loads neither torch nor transformers.
"""

import importlib.metadata
import importlib.util
import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

from composer_ext.errors import ConfigError


def release(version: str) -> tuple[int, ...]:
    """Read `5.17.0.dev0` as (5, 17)."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


TRANSFORMERS = release(importlib.metadata.version("transformers"))
IS_CURRENT = TRANSFORMERS >= (5,)
USE_CURRENT = "Use the current stack: `make setup STACK=current`, or see docs/stacks.md."

DTYPE = "dtype" if IS_CURRENT else "torch_dtype"  # The config's attribute, and the argument that loads in a dtype.
HUB_LOGIN = "hf auth login" if IS_CURRENT else "huggingface-cli login"

_PACKAGES = {"streaming": "mosaicml-streaming"}


def has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require(module: str, key: str) -> None:
    """Refuse `key` if the optional library that it needs is not installed."""
    if has(module):
        return
    if module == "llmfoundry":
        raise ConfigError(
            f"{key}: this needs llm-foundry, which is not installed, and which runs only on torch 2.7 and "
            "transformers 4.51.\nUse the pinned stack (`make setup`), or do without this key."
        )
    raise ConfigError(f"{key}: this needs a package that is not installed: {_PACKAGES.get(module, module)}.")


def without_loading_bar() -> AbstractContextManager[Any]:
    """transformers 5 draws a bar whenever it loads a model, on every rank, though mapping files takes no time."""
    return patch("transformers.utils.logging._tqdm_active", False) if IS_CURRENT else nullcontext()


def hidden_states(layer_output: Any) -> Any:
    """A decoder layer or a mixture of experts returns them in a tuple in transformers 4, and alone in 5."""
    return layer_output[0] if isinstance(layer_output, tuple) else layer_output


def as_layer_output(hidden: Any) -> Any:
    """The reverse of `hidden_states`."""
    return hidden if IS_CURRENT else (hidden,)


def as_mixture_output(hidden: Any, router_logits: Any) -> Any:
    """A mixture of experts returns its router's logits too in transformers 4. Version 5 takes them from the router."""
    return hidden if IS_CURRENT else (hidden, router_logits)

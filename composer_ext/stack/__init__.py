"""All that differs between the two stacks: transformers 5, and the transformers 4 that llm-foundry pins.

Importing this, or `configs`, loads neither torch nor transformers.
"""

import importlib.metadata
import importlib.util
import logging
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
USE_CURRENT = "Use the current stack: `make setup`, or see docs/install.md."

DTYPE = "dtype" if IS_CURRENT else "torch_dtype"  # The config's attribute, and the argument that loads in a dtype.
# transformers 5 would fetch kernels from the hub, and undo any replaced `forward` at each `train()` and `eval()`.
NO_HUB_KERNELS = {"use_kernels": False} if IS_CURRENT else {}
# The families whose layers do not hand keyword arguments on to their attention.
DROPS_ATTENTION_OPTIONS = () if IS_CURRENT else ("qwen3_moe",)
HUB_LOGIN = "hf auth login" if IS_CURRENT else "huggingface-cli login"
HUB_CERTIFICATES = "SSL_CERT_FILE" if IS_CURRENT else "REQUESTS_CA_BUNDLE"  # The hub's client is httpx, or requests.

_PACKAGES = {"llmfoundry": "llm-foundry", "streaming": "mosaicml-streaming"}
_EXTRAS = {"llmfoundry": "foundry", "streaming": "foundry", "bitsandbytes": "qlora"}


def has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require(module: str, key: str) -> None:
    """Refuse `key` if the optional library that it needs is not installed."""
    if not has(module):
        cure = f"\n`make setup` brings it, and so does the extra [{_EXTRAS[module]}]." if module in _EXTRAS else ""
        raise ConfigError(f"{key}: this needs a package that is not installed: {_PACKAGES.get(module, module)}.{cure}")


def require_mpt(key: str) -> None:
    """llm-foundry's own models do not build under transformers 5."""
    if IS_CURRENT:
        raise ConfigError(
            f"{key}: MPT needs the pinned stack, with transformers 4.51.\n"
            "Use `make setup STACK=pinned`, or install composer-ext with the extra [foundry]."
        )
    require("llmfoundry", key)


def without_loading_bar() -> AbstractContextManager[Any]:
    """transformers 5 draws a bar whenever it loads a model, on every rank, though mapping files takes no time."""
    return patch("transformers.utils.logging._tqdm_active", False) if IS_CURRENT else nullcontext()


def hidden_states(layer_output: Any) -> Any:
    """A decoder layer or a mixture of experts returns them in a tuple in transformers 4, and alone in 5."""
    return layer_output[0] if isinstance(layer_output, tuple) else layer_output


def without_hub_kernels() -> AbstractContextManager[Any]:
    """Some imports would fetch unpinned code from the hub, and run it: GPT-Neo's does, and Composer imports that."""
    refusal = ImportError("composer-ext fetches no kernels from the hub.")
    return patch("kernels.get_kernel", side_effect=refusal) if has("kernels") else nullcontext()


def import_bitsandbytes() -> None:
    """Call this before `peft` does it. On some CPUs, the import would fetch an unpinned kernel from the hub."""
    if has("bitsandbytes"):
        with without_hub_kernels():
            logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
            importlib.import_module("bitsandbytes")

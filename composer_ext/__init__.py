"""Pruning, checkpoints and an optimizer for Composer that work the same on one device or many."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from composer_ext.checkpoint.saver import SafeCheckpointSaver
    from composer_ext.optim.adam_mini import AdamMini
    from composer_ext.parallel.shim import resolve_fsdp_config
    from composer_ext.pruning.methods.one_shot import prune
    from composer_ext.pruning.methods.shearing import Shearing

__all__ = ["AdamMini", "SafeCheckpointSaver", "Shearing", "prune", "resolve_fsdp_config"]

# Imported on first use: Composer and llm-foundry take seconds to load, and not every export needs them.
_MODULES = {
    "AdamMini": "optim.adam_mini",
    "SafeCheckpointSaver": "checkpoint.saver",
    "Shearing": "pruning.methods.shearing",
    "prune": "pruning.methods.one_shot",
    "resolve_fsdp_config": "parallel.shim",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

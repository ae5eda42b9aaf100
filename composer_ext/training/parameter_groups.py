"""`optimizer.disable_grad` and `optimizer.param_groups`, which mean what they do in llm-foundry."""

import re
from typing import Any

from torch import nn


def parameter_groups(
    model: nn.Module, disable_grad: str | list[str] | None, param_groups: list[dict[str, Any]] | None
) -> list[dict[str, Any]]:
    """Freeze the weights that `disable_grad` matches, and return the optimizer's groups.

    A weight goes to the first group whose `param_str_match` it matches. Those that match none come first.
    """
    remaining = dict(model.named_parameters())
    for pattern in [disable_grad] if isinstance(disable_grad, str) else disable_grad or []:
        for name, weight in remaining.items():
            if re.search(pattern, name):
                weight.requires_grad_(False)
    groups = []
    for group in param_groups or []:
        options = dict(group)
        pattern = options.pop("param_str_match")
        matching = [name for name in remaining if re.search(pattern, name)]
        groups.append({"params": [remaining.pop(name) for name in matching], **options})
    return [{"params": list(remaining.values())}, *groups]

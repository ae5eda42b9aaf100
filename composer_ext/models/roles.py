"""Which weights of a model a quantised format rounds. All others stay floats."""

import re
from typing import Any, Literal

from torch import Tensor, nn

from composer_ext.models import wrappers

Role = Literal["matrix", "embedding", "head"]  # A tied table is a head.
_ROUTING = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")


def matrices(module: nn.Module) -> dict[str, Tensor]:
    """Return the weights of its linear layers and stacked experts, by name. Routers are too touchy."""
    found = {}
    for path, owner in module.named_modules():
        for name, weight in owner.named_parameters(path, recurse=False):
            is_matrix = weight.ndim == 2 if isinstance(owner, nn.Linear) else weight.ndim == 3 and "conv" not in path
            if is_matrix and not _ROUTING.search(path):
                found[name] = weight
    return found


def of(model: Any) -> dict[str, Role]:
    """Return the role of each weight of the language model that has one, by its first name."""
    towers, head = set(wrappers.tower_weights(model).values()), model.get_output_embeddings().weight
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    others = set(matrices(model).values())
    return {
        name: "head" if weight is head else "embedding" if weight in tables else "matrix"
        for name, weight in model.named_parameters()
        if weight not in towers and (weight is head or weight in tables or weight in others)
    }

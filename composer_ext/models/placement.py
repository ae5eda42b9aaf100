"""Where a model computes, which is not where its weights are if they are offloaded."""

from typing import Any, NamedTuple

import torch


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype


def placement_of(model: Any) -> Placement:
    return getattr(model, "placement", None) or Placement(model.device, model.dtype)

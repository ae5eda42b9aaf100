"""The loss on pairs of a real answer and a generated one. Each row of a tensor is a pair: real, then generated."""

import torch.nn.functional as F
from torch import Tensor


def margins(policy: Tensor, reference: Tensor) -> Tensor:
    """From summed log-probabilities, return how much more than the reference the policy prefers each real answer."""
    gains = policy - reference
    return gains[:, 0] - gains[:, 1]


def pair_losses(margin: Tensor, beta: float, kind: str) -> Tensor:
    return F.relu(1 - beta * margin) if kind == "hinge" else -F.logsigmoid(beta * margin)

"""The loss on pairs of a real answer and a generated one. Each row of a tensor is a pair: real, then generated."""

import torch.nn.functional as F
from torch import Tensor


def margins(policy: Tensor, opponent: Tensor) -> Tensor:
    """Return how much more than the opponent the policy prefers each real answer, from summed log-probabilities."""
    gains = policy - opponent
    return gains[:, 0] - gains[:, 1]


def pair_losses(margin: Tensor, beta: float, kind: str) -> Tensor:
    return F.relu(1 - beta * margin) if kind == "hinge" else -F.logsigmoid(beta * margin)

"""A layer's mixture of experts, whichever way transformers holds it.

There is a module for each expert, or there are two weights with all experts stacked in each.
Shapes: N tokens, E experts, K of them for each token, F neurons in each, D hidden channels.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from composer_ext.models.architecture import Architecture

_BLOCKS = ("mlp", "block_sparse_moe")
_ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
# Gate and up rows, [E, 2F, D]; and the down projections, [E, D, F].
_STACKS = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class Expert(NamedTuple):
    """Views of one expert's weights."""

    gate: Tensor  # [F, D]
    up: Tensor  # [F, D]
    down: Tensor  # [D, F]


class Routing(NamedTuple):
    logits: Tensor  # [N, E]
    weights: Tensor  # [N, E]: what each expert's output is multiplied by, or would be if it were chosen.
    chosen: Tensor  # [N, E], boolean

    def tokens_of_each(self) -> list[Tensor]:
        experts, tokens = self.chosen.T.nonzero().unbind(1)
        return list(tokens.split(torch.bincount(experts, minlength=self.chosen.shape[1]).tolist()))


class MoE:
    """It looks each weight up when it is used, since sharding and offload put others in their place."""

    def __init__(self, layer: nn.Module, architecture: Architecture) -> None:
        assert architecture.family.experts is not None
        self.path = next(name for name in _BLOCKS if hasattr(layer, name))
        self.module: Any = layer.get_submodule(self.path)
        self.count, self.per_token = architecture.shape.num_experts, architecture.experts_per_token
        self.renormalised = bool(architecture.value_of(architecture.family.experts.renormalised))
        self.activation = ACT2FN[architecture.config["hidden_act"]]
        self.router = next(name for name in _ROUTERS if self._has(name))
        self.stacks = next((names for names in _STACKS if self._has(names[0])), None)

    def _has(self, name: str) -> bool:
        try:
            self.weight(name)
        except AttributeError:
            return False
        return True

    def weight(self, name: str) -> Tensor:
        module, _, own_name = name.rpartition(".")
        return getattr(self.module.get_submodule(module), own_name)

    def names_of(self, expert: int) -> list[str]:
        """Return the names of the gate, up and down weights of an expert that is a module."""
        projections = next(names for names in _PROJECTIONS if self._has(f"experts.0.{names[0]}.weight"))
        return [f"experts.{expert}.{name}.weight" for name in projections]

    def experts(self) -> Iterator[Expert]:
        if self.stacks is None:
            return (Expert(*map(self.weight, self.names_of(number))) for number in range(self.count))
        inputs, outputs = (self.weight(name).unbind() for name in self.stacks)
        return (Expert._make((*rows.chunk(2), down)) for rows, down in zip(inputs, outputs, strict=True))

    def route(self, hidden: Tensor, is_open: Tensor | None = None) -> Routing:
        """`hidden` is [N, D]. The router does as if it had only the experts that are open."""
        logits = F.linear(hidden, self.weight(self.router))
        scores = logits.float() if is_open is None else logits.float().masked_fill(~is_open, -1e4)
        probabilities = scores.softmax(-1)
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(self.per_token).indices, True)
        total = (probabilities * chosen).sum(1, keepdim=True) if self.renormalised else 1
        return Routing(logits, probabilities / total, chosen)

    def neurons(self, expert: Expert, hidden: Tensor) -> Tensor:
        return self.activation(F.linear(hidden, expert.gate)) * F.linear(hidden, expert.up)

    def output(self, hidden: Tensor, routing: Routing, tokens: list[Tensor], gates: Tensor | None = None) -> Tensor:
        """Return the sum of each expert's outputs for its `tokens`, with its neurons multiplied by `gates`, [E, F]."""
        total = torch.zeros_like(hidden)
        for number, (expert, own) in enumerate(zip(self.experts(), tokens, strict=True)):
            neurons = self.neurons(expert, hidden[own])
            if gates is not None:
                neurons = neurons * gates[number].to(neurons.dtype)
            weighted = F.linear(neurons, expert.down) * routing.weights[own, number, None].to(hidden.dtype)
            total.index_add_(0, own, weighted.to(total.dtype))
        return total

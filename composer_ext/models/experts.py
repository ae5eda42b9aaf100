"""A layer's mixture of experts, whichever way transformers holds it.

There is a module for each expert, or a few weights with all experts stacked in each.
Shapes: N tokens, E experts, K of them for each token, F neurons in each, D hidden channels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from composer_ext import stack

if TYPE_CHECKING:
    from composer_ext.models.architecture import Architecture

View = Callable[[Tensor], Tensor]

_BLOCKS = ("mlp", "block_sparse_moe", "feed_forward", "mixer")
_ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
_CHOICE_BIASES = ("gate.e_score_correction_bias", "expert_bias")  # They sway the choice, and not the weights.
_SHARED = ("shared_expert", "shared_experts")
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_CLOSED = -1e4


def _gate_then_up(inputs: str, outputs: str) -> dict[str, tuple[str, View]]:
    return {
        "gate": (inputs, lambda rows: rows.chunk(2)[0]),
        "up": (inputs, lambda rows: rows.chunk(2)[1]),
        "down": (outputs, lambda weight: weight),
    }


# For each field of an `Expert`: the stacked weight that holds it, and how to take it from one expert's part of that.
_STACKS: tuple[dict[str, tuple[str, View]], ...] = (
    {  # gpt-oss transposes them, and alternates the gate's rows with the others.
        "gate": ("experts.gate_up_proj", lambda weight: weight.T[::2]),
        "up": ("experts.gate_up_proj", lambda weight: weight.T[1::2]),
        "down": ("experts.down_proj", lambda weight: weight.T),
        "gate_bias": ("experts.gate_up_proj_bias", lambda bias: bias[::2]),
        "up_bias": ("experts.gate_up_proj_bias", lambda bias: bias[1::2]),
        "down_bias": ("experts.down_proj_bias", lambda bias: bias),
    },
    _gate_then_up("experts.gate_up_proj", "experts.down_proj"),
    _gate_then_up("input_linear.weight", "output_linear.weight"),
    {"up": ("experts.up_proj", lambda weight: weight), "down": ("experts.down_proj", lambda weight: weight)},
)


class Expert(NamedTuple):
    """Views of one expert's weights."""

    up: Tensor  # [F, D]
    down: Tensor  # [D, F]
    gate: Tensor | None = None  # [F, D]
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def output(self, neurons: Tensor) -> Tensor:
        return F.linear(neurons, self.down, self.down_bias)


class Routing(NamedTuple):
    logits: Tensor  # [N, E]
    weights: Tensor  # [N, E]: what each expert's output is multiplied by, or would be if it were chosen.
    chosen: Tensor  # [N, E], boolean

    def tokens_of_each(self) -> list[Tensor]:
        experts, tokens = self.chosen.T.nonzero().unbind(1)
        return list(tokens.split(torch.bincount(experts, minlength=self.chosen.shape[1]).tolist()))


def _weight(module: nn.Module, name: str) -> Any:
    """Return None if it has none of that name."""
    for part in name.split("."):
        module = getattr(module, part, None)  # type: ignore[assignment]
    return module


def path_in(layer: nn.Module) -> str | None:
    return next(
        (path for path in _BLOCKS if any(_weight(layer, f"{path}.{name}") is not None for name in _ROUTERS)), None
    )


class MoE:
    """It looks each weight up when it is used, since sharding and offload put others in their place."""

    def __init__(self, layer: nn.Module, architecture: Architecture) -> None:
        entry, self.config = architecture.family.experts, architecture.config
        assert entry is not None
        self.path = str(path_in(layer))
        self.module: Any = layer.get_submodule(self.path)
        self.count, self.per_token = architecture.shape.num_experts, architecture.experts_per_token
        self.renormalised, self.sigmoid = bool(architecture.value_of(entry.renormalised)), entry.sigmoid
        self.groups = architecture.shape.layers.expert_groups
        self.activation = ACT2FN[self.config.get("mlp_hidden_act") or self.config.get("hidden_act", "silu")]
        self.router, self.choice_bias, self.shared_path = map(self._first, (_ROUTERS, _CHOICE_BIASES, _SHARED))
        self.router_bias = self._first([self.router.replace("weight", "bias")])
        self.stacks = next((each for each in _STACKS if all(self._first([name]) for name, _ in each.values())), None)

    def _first(self, names: Any) -> str:
        return next((name for name in names if self.weight(name) is not None), "")

    def weight(self, name: str) -> Any:
        return _weight(self.module, name) if name else None

    def names_of(self, expert: int) -> dict[str, str]:
        """Return the names of the weights of an expert that is a module, by the fields of `Expert`."""
        projections = next(names for names in _PROJECTIONS if self._first([f"experts.0.{names[0]}.weight"]))
        return {
            part: f"experts.{expert}.{name}.weight"
            for part, name in zip(("gate", "up", "down"), projections, strict=True)
        }

    def experts(self) -> Iterator[Expert]:
        if self.stacks is None:
            by_name = (self.names_of(number).items() for number in range(self.count))
            return (Expert(**{part: self.weight(name) for part, name in names}) for names in by_name)
        stacks = {name: self.weight(name).unbind() for name, _ in self.stacks.values()}
        return (
            Expert(**{part: view(stacks[name][number]) for part, (name, view) in self.stacks.items()})
            for number in range(self.count)
        )

    @property
    def shared(self) -> Expert | None:
        """The one that every token goes to."""
        if not self.shared_path:
            return None
        return Expert(
            **{part: self.weight(f"{self.shared_path}.{part}_proj.weight") for part in ("up", "down", "gate")}
        )

    def shared_weight(self, hidden: Tensor) -> Tensor:
        """Return what the shared expert's output is multiplied by, as [N, 1]."""
        gate = self.weight("shared_expert_gate.weight")
        return torch.ones_like(hidden[:, :1]) if gate is None else F.linear(hidden, gate).sigmoid()

    def route(self, hidden: Tensor, is_open: Tensor | None = None) -> Routing:
        """`hidden` is [N, D]. The router does as if it had only the experts that are open."""
        router = self.weight(self.router)
        inputs = (hidden.float(), router.float()) if self.choice_bias == _CHOICE_BIASES[0] else (hidden, router)
        return self.routing(F.linear(*inputs, self.weight(self.router_bias)), is_open)

    def routing(self, logits: Tensor, is_open: Tensor | None = None) -> Routing:
        open_logits = logits.float() if is_open is None else logits.float().masked_fill(~is_open, _CLOSED)
        scores, ranks = (open_logits.sigmoid(),) * 2 if self.sigmoid else (open_logits.softmax(-1), open_logits)
        if self.choice_bias:
            ranks = ranks + self.weight(self.choice_bias).to(ranks.device)
            ranks = ranks if is_open is None else ranks.masked_fill(~is_open, _CLOSED)
        if self.groups > 1:  # Each is judged by its best two.
            by_group = ranks.unflatten(-1, (self.groups, -1))
            best = by_group.topk(2).values.sum(-1).topk(self.config["topk_group"]).indices
            is_best = torch.zeros_like(by_group[..., 0], dtype=torch.bool).scatter_(-1, best, True)
            ranks = by_group.masked_fill(~is_best[..., None], 4 * _CLOSED).flatten(-2)
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, ranks.topk(self.per_token).indices, True)
        total = (scores * chosen).sum(-1, keepdim=True).clamp_min(1e-20) if self.renormalised else 1
        return Routing(logits, scores / total * self.config.get("routed_scaling_factor", 1), chosen)

    def as_returned(self, hidden: Tensor, logits: Tensor) -> Any:
        """Return an output in the stock module's form. Most return their router's logits too in transformers 4."""
        return (hidden, logits) if self.router_bias or not stack.IS_CURRENT else hidden

    def neurons(self, expert: Expert, hidden: Tensor) -> Tensor:
        up = F.linear(hidden, expert.up, expert.up_bias)
        if expert.gate is None:
            return self.activation(up)
        gate = F.linear(hidden, expert.gate, expert.gate_bias)
        if limit := self.config.get("swiglu_limit"):
            gate = gate.clamp(max=limit)
            return gate * torch.sigmoid(self.config["swiglu_alpha"] * gate) * (up.clamp(-limit, limit) + 1)
        return self.activation(gate) * up

    def output(
        self,
        hidden: Tensor,
        routing: Routing,
        tokens: list[Tensor],
        expert_gates: Tensor | None = None,
        neuron_gates: Tensor | None = None,
    ) -> Tensor:
        """Return the sum of each expert's outputs for its `tokens`. The `neuron_gates` are laid out as in `Units`."""
        total, start = torch.zeros_like(hidden), 0
        weights = routing.weights if expert_gates is None else routing.weights * expert_gates
        shares = [
            (expert, own, weights[own, number, None])
            for number, (expert, own) in enumerate(zip(self.experts(), tokens, strict=False))
        ]
        if shared := self.shared:
            shares.append((shared, torch.arange(len(hidden), device=hidden.device), self.shared_weight(hidden)))
        for expert, own, weight in shares:
            neurons = self.neurons(expert, hidden[own])
            if neuron_gates is not None and start < len(neuron_gates):
                neurons = neurons * neuron_gates[start : start + len(expert.up)].to(neurons.dtype)
            total.index_add_(0, own, (expert.output(neurons) * weight.to(hidden.dtype)).to(total.dtype))
            start += len(expert.up)
        return total

"""Hard-concrete gates, learned under Lagrangian constraints on the shape (Xia et al., arXiv 2310.06694)."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from composer_ext.models.architecture import Shape
from composer_ext.pruning.selection import Selection, Units, select, top_layers

_TEMPERATURE = 2 / 3
_LIMIT = math.log(100)
_SETTLED = 12.0  # No noise moves a gate with such a logit.
# How much faster the quadratic multiplier grows than the linear one. At equal rates, as published, the linear one
# swings the sparsity around its target for longer than a short run lasts.
_STIFFNESS = 10


def sample(logits: Tensor, uniform: Tensor) -> Tensor:
    return (1.2 * torch.sigmoid((uniform.logit(1e-6) + logits) / _TEMPERATURE) - 0.1).clamp(0, 1)


def open_probability(logits: Tensor) -> Tensor:
    return torch.sigmoid(logits + _TEMPERATURE * math.log(11))


def deterministic(logits: Tensor) -> Tensor:
    """Return the value that a gate keeps once it is no longer sampled."""
    return torch.sigmoid(0.8 * logits / _TEMPERATURE)


class Gates:
    """The gates of the axes that shrink. An axis is read as rows, each of which must keep a given number of units:
    all layers, all hidden channels, one layer's groups or experts, one expert's neurons, or one group's heads."""

    def __init__(self, source: Shape, target: Shape, lr: float) -> None:
        self.source, self.target, self.lr = source, target, lr
        row_sizes = {  # In the source, and in the target.
            "layers": (source.num_hidden_layers, target.num_hidden_layers),
            "groups": (source.num_key_value_heads, target.num_key_value_heads),
            "heads": (source.group_size, target.group_size),
            "neurons": (source.intermediate_size, target.intermediate_size),
            "hidden": (source.hidden_size, target.hidden_size),
            "experts": (
                source.num_experts // source.layers.expert_groups,
                target.num_experts // source.layers.expert_groups,
            ),
        }
        self.keep = {axis: kept for axis, (size, kept) in row_sizes.items() if kept < size}
        self._ones = Units.full(source, 1.0)
        self.logits = {
            axis: (_LIMIT * getattr(self._ones, axis)).view(-1, size).requires_grad_()
            for axis, (size, _) in row_sizes.items()
            if axis in self.keep
        }
        self.multipliers = {axis: torch.zeros(2, len(self.logits[axis]), requires_grad=True) for axis in self.keep}
        groups: list[dict[str, Any]] = [
            {"params": list(self.logits.values())},
            {"params": list(self.multipliers.values()), "maximize": True},
        ]
        self.optimizer = torch.optim.Adam(groups, lr, betas=(0.9, 0.95))

    @torch.no_grad()
    def start_from(self, scores: Units) -> None:
        """Half close the gates that `scores` would cut, the lowest the most."""
        for axis, logits in self.logits.items():
            rank = self._ranks(axis, getattr(scores, axis).reshape(logits.shape))
            surplus = logits.shape[1] - self.keep[axis]
            logits.copy_(torch.where(rank < surplus, 2 * rank / surplus, _LIMIT))

    def sample(self, seed: int) -> Units:
        generator = torch.Generator().manual_seed(seed)
        return self._values(
            {axis: sample(a, torch.rand(a.shape, generator=generator)) for axis, a in self.logits.items()}
        )

    @torch.no_grad()
    def expected(self) -> Units:
        """Return fixed gates that close, in each row, as many units as are expected to be closed."""
        values = {}
        for axis, logits in self.logits.items():
            closed = (1 - open_probability(logits)).sum(1, keepdim=True).round()
            is_open = self._ranks(axis, logits) >= closed
            values[axis] = deterministic(logits) * is_open
        return self._values(values)

    @torch.no_grad()
    def choose(self) -> tuple[Selection, Units]:
        """Return exactly the target's number of units, those with the widest gates, and the values to fold in."""
        values = self._units({axis: deterministic(logits) for axis, logits in self.logits.items()})
        return select(self._units(self.logits), self.source, self.target), values

    def sparsity(self) -> dict[str, Tensor]:
        """Return the expected share of closed gates in each row."""
        return {axis: 1 - open_probability(logits).mean(1) for axis, logits in self.logits.items()}

    def goal(self, axis: str) -> float:
        return 1 - self.keep[axis] / self.logits[axis].shape[1]

    def report(self, axis: str) -> dict[str, float]:
        probability = open_probability(self.logits[axis].detach())
        sparsity = 1 - probability.mean(1)
        return {
            "sparsity": float(sparsity.mean()),
            "target": self.goal(axis),
            "worst_gap": float((sparsity - self.goal(axis)).abs().max()),
            "undecided": float(((probability - 0.5).abs() < 0.4).float().mean()),
        }

    def step(self, drawn: Units, gradients: dict[str, Tensor], ramp: float, rate: float) -> None:
        """Descend the gates on the loss, whose `gradients` are with respect to `drawn`, and ascend the multipliers."""
        objective = torch.zeros(())
        for axis, sparsity in self.sparsity().items():
            gap = sparsity - ramp * self.goal(axis)
            linear, quadratic = self.multipliers[axis]
            objective = objective + (linear * gap + _STIFFNESS * quadratic * gap**2).sum()
            objective = objective + (getattr(drawn, axis) * gradients[axis]).sum()
        self.optimizer.zero_grad()
        objective.backward()
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr * rate
        before = {axis: logits.detach().clone() for axis, logits in self.logits.items()}
        self.optimizer.step()
        with torch.no_grad():
            for axis, logits in self.logits.items():
                logits.copy_(before[axis].where(before[axis].abs() == _SETTLED, logits.clamp(-_LIMIT, _LIMIT)))

    @torch.no_grad()
    def settle(self, share: float) -> None:
        """Fix for good that share of the gates that must close, and of those that must stay: the most decided first."""
        for axis, logits in self.logits.items():
            rank, size, keep = self._ranks(axis, logits), logits.shape[1], self.keep[axis]
            logits[rank < int(share * (size - keep))] = -_SETTLED
            logits[rank >= size - int(share * keep)] = _SETTLED

    def _ranks(self, axis: str, scores: Tensor) -> Tensor:
        """Number each row's units from the lowest score up. The layers that can stay together come last."""
        ranks = scores.argsort(stable=True).argsort()
        period, kinds = self.source.window_period, self.source.layers.kinds
        if axis == "layers" and (period > 1 or kinds):
            ranks[0, top_layers(scores[0], self.keep[axis], period, kinds)] += ranks.shape[1]
            return ranks.argsort().argsort()
        return ranks

    def _values(self, rows: dict[str, Tensor]) -> Units:
        """A closed group's heads are closed too, which matters to a norm across all heads."""
        units = self._units(rows)
        return replace(units, heads=units.heads * (units.groups > 0).repeat_interleave(self.source.group_size, dim=1))

    def _units(self, rows: dict[str, Tensor]) -> Units:
        return Units(
            *(rows[axis].view_as(ones) if axis in rows else ones for axis, ones in self._ones.by_axis().items())
        )

    def _tensors(self) -> dict[str, Tensor]:
        named = {f"{axis}/logits": logits for axis, logits in self.logits.items()}
        return named | {f"{axis}/multipliers": multipliers for axis, multipliers in self.multipliers.items()}

    def state_dict(self) -> dict[str, Any]:
        tensors = self._tensors().items()
        return {name: {"value": tensor.detach(), **self.optimizer.state.get(tensor, {})} for name, tensor in tensors}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in self._tensors().items():
            tensor.copy_(state[name]["value"])
            self.optimizer.state[tensor] = {key: value.clone() for key, value in state[name].items() if key != "value"}

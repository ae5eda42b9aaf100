"""From a score for every unit to the units that stay.

Shapes: L layers, H heads, G key-value groups, E experts, F neurons in each, D hidden channels; lower case after the
cut. A dense MLP is one expert. A layer's neurons may go on beyond E * F: into a shared expert that narrows with the
others, or into an FFN that is a few times as wide. Where a layer has fewer than the widest, the rest stand for nothing.
"""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from composer_ext.models.architecture import Shape
from composer_ext.models.layers import Kind, kept_kinds


@dataclass
class Units:
    """One number for each unit of a model: a score, or the value of a gate."""

    layers: Tensor  # [L]
    groups: Tensor  # [L, G]
    heads: Tensor  # [L, H]
    neurons: Tensor  # [L, E * F]
    hidden: Tensor  # [D]
    experts: Tensor  # [L, E]

    @classmethod
    def full(cls, shape: Shape, value: float, device: torch.device | None = None) -> "Units":
        depth = shape.num_hidden_layers
        sizes = (
            (depth,),
            (depth, shape.num_key_value_heads),
            (depth, shape.num_attention_heads),
            (depth, shape.neurons),
            (shape.hidden_size,),
            (depth, shape.num_experts),
        )
        return cls(*(torch.full(size, value, device=device) for size in sizes))

    def to(self, place: torch.device | torch.dtype | str) -> "Units":
        to_gpu = isinstance(place, torch.device) and place.type == "cuda"
        return Units(*(tensor.to(place, non_blocking=to_gpu) for tensor in self.by_axis().values()))

    def by_axis(self) -> dict[str, Tensor]:
        return {axis.name: getattr(self, axis.name) for axis in fields(self)}


@dataclass(frozen=True)
class Selection:
    """The source's indices of the units that stay, in the order that the cut model holds them."""

    layers: Tensor  # [l]
    groups: Tensor  # [l, g]
    heads: Tensor  # [l, h], group by group
    neurons: Tensor  # [l, e * f], expert by expert
    hidden: Tensor  # [d]
    experts: Tensor  # [l, e]

    @classmethod
    def whole(cls, shape: Shape) -> "Selection":
        return select(Units.full(shape, 0.0), shape, shape)

    def shape(self, source: Shape) -> Shape:
        layers = source.layers
        return replace(
            source,
            hidden_size=len(self.hidden),
            num_hidden_layers=len(self.layers),
            num_attention_heads=self.heads.shape[1],
            num_key_value_heads=self.groups.shape[1],
            intermediate_size=self.neurons.shape[1]
            // (self.experts.shape[1] * layers.ffn_widths + layers.shared_experts),
            num_experts=self.experts.shape[1],
        )

    def neurons_within(self, position: int, width: int) -> Tensor:
        return self.neurons[position][self.neurons[position] < width]

    def shared_neurons(self, position: int, source: Shape) -> Tensor | None:
        """Return those of the shared expert, if it narrows, by their indices in it."""
        neurons = self.neurons[position] - source.num_experts * source.intermediate_size
        return neurons[neurons >= 0] if source.layers.shared_experts else None

    def neurons_by_expert(self, position: int, source: Shape) -> list[tuple[int, Tensor]]:
        """Return the kept experts of the `position`th kept layer, each with its own indices of its kept neurons."""
        routed = self.neurons_within(position, source.num_experts * source.intermediate_size)
        neurons = routed.view(self.experts.shape[1], -1) % source.intermediate_size
        return list(zip(self.experts[position].tolist(), neurons, strict=True))

    def gates(self, source: Shape, values: Units | None = None) -> Units:
        """Return the gates under which the source computes what the cut model does: `values` or 1 if kept, else 0."""
        values = values or Units.full(source, 1.0)
        gates = Units.full(source, 0.0)
        for axis, gate in gates.by_axis().items():
            kept = getattr(self, axis)
            where = (self.layers[:, None], kept) if kept.ndim == 2 else (kept,)
            gate[where] = getattr(values, axis).cpu()[where].float()
        return gates


def top(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` highest scores along the last axis, in ascending order."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count].sort().values


def top_layers(scores: Tensor, count: int, window_period: int, kinds: tuple[Kind, ...] = ()) -> Tensor:
    """The same for layers. Each must land in a place of its own kind, or else each kind must keep its share."""
    if window_period == 1 and kinds:
        shares = kept_kinds(kinds, count, window_period).items()
        members = [(torch.tensor([kind == other for other in kinds]).nonzero()[:, 0], share) for kind, share in shares]
        return torch.cat([own[top(scores[own], share)] for own, share in members]).sort().values
    if window_period == 1:
        return top(scores, count)
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}  # The highest total for so many layers, and those.
    for layer, score in enumerate(scores.tolist()):
        for place, (total, kept) in sorted(best.items(), reverse=True):
            suits = ((layer + 1) % window_period == 0) == ((place + 1) % window_period == 0)
            if suits and (place + 1 not in best or total + score > best[place + 1][0]):
                best[place + 1] = total + score, [*kept, layer]
    return torch.tensor(best[count][1])


def select(scores: Units, source: Shape, target: Shape) -> Selection:
    scores = scores.to("cpu")
    layers = top_layers(scores.layers, target.num_hidden_layers, source.window_period, source.layers.kinds)
    groups = top(scores.groups[layers], target.num_key_value_heads)
    heads = [_heads(scores.heads[layer], kept, source, target) for layer, kept in zip(layers, groups, strict=True)]
    groups_of_experts = source.layers.expert_groups
    experts = top(scores.experts[layers].unflatten(1, (groups_of_experts, -1)), target.num_experts // groups_of_experts)
    experts = (experts + torch.arange(0, source.num_experts, source.num_experts // groups_of_experts)[:, None]).flatten(
        1
    )
    neurons = [
        _neurons(scores.neurons[layer], layer, kept, source, target)
        for layer, kept in zip(layers.tolist(), experts, strict=True)
    ]
    hidden = top(scores.hidden, target.hidden_size)
    return Selection(layers, groups, torch.stack(heads), torch.stack(neurons), hidden, experts)


def _neurons(scores: Tensor, layer: int, experts: Tensor, source: Shape, target: Shape) -> Tensor:
    width, kept, layers = source.intermediate_size, target.intermediate_size, source.layers
    own = max(1, layers.kinds[layer].ffn_widths) if layers.kinds else 1
    routed = scores[: source.num_experts * own * width].view(source.num_experts, -1)
    of_experts = top(routed[experts], own * kept) + experts[:, None] * own * width
    beyond = top(scores[routed.numel() :], (layers.shared_experts + layers.ffn_widths - own) * kept) + routed.numel()
    return torch.cat([of_experts.flatten(), beyond])


def select_by_heads(scores: Units, source: Shape, target: Shape) -> Selection:
    """Select from scores that say nothing of the key-value groups."""
    return select(with_group_scores(scores, source, target), source, target)


def with_group_scores(scores: Units, source: Shape, target: Shape) -> Units:
    """Score each key-value group by the heads that it would keep."""
    by_group = scores.heads.unflatten(-1, (-1, source.group_size))
    return replace(scores, groups=by_group.topk(min(source.group_size, target.group_size)).values.sum(-1))


def _heads(scores: Tensor, groups: Tensor, source: Shape, target: Shape) -> Tensor:
    members = torch.arange(source.num_attention_heads).view(-1, source.group_size)
    own = members[groups].gather(1, top(scores[members[groups]], target.group_size))
    vacancies = target.num_attention_heads - own.numel()
    if not vacancies:
        return own.flatten()
    # Groups are to grow, so they adopt the best heads of the groups that go. Those heads' own group has a gate of 0,
    # so they start silent, and a refit or training teaches them their new keys and values.
    orphans = members.flatten()[~torch.isin(members.flatten(), own)]
    adopted = orphans[top(scores[orphans], vacancies)]
    return torch.cat([own, adopted.view(len(groups), -1)], dim=1).flatten()

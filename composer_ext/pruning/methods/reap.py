"""Score a layer's experts by router-weighted output (after REAP: Lasby et al., arXiv 2510.13999)."""

import torch
from torch import Tensor

from composer_ext.calibration.text import Calibration
from composer_ext.models.experts import MoE

# An expert is also tried on the few tokens of each batch that it came nearest to getting. Together they count as so
# many of its own. So one that is rarely routed to is judged neither by one lucky token nor as doing nothing.
_NEAR_MISSES = 4
PRIOR_TOKENS = 8


class ExpertScores:
    def __init__(self, moe: MoE, width: int, device: torch.device) -> None:
        self.moe = moe
        # For each expert, over its own tokens and then over its near misses.
        self.outputs, self.tokens = torch.zeros(2, 2, moe.count, dtype=torch.float64, device=device)
        self.neurons = torch.zeros(moe.count, width, dtype=torch.float64, device=device)
        self.shared = torch.zeros(len(moe.shared.up) if moe.shared else 0, dtype=torch.float64, device=device)

    def add(self, hidden: Tensor, scale: Tensor) -> None:
        """`hidden` is the mixture's input, [tokens, channels]. Each token's outputs are multiplied by its `scale`."""
        routing = self.moe.route(hidden)
        nearest = routing.weights.masked_fill(routing.chosen, -1).topk(min(_NEAR_MISSES, len(hidden)), dim=0).indices
        tried = routing._replace(chosen=routing.chosen.scatter(0, nearest, True)).tokens_of_each()
        for number, (expert, tokens) in enumerate(zip(self.moe.experts(), tried, strict=True)):
            neurons = self.moe.neurons(expert, hidden[tokens])
            weights = routing.weights[tokens, number] * scale[tokens]
            sizes = weights * expert.output(neurons).float().norm(dim=1)
            is_own = routing.chosen[tokens, number]
            kinds = torch.stack([is_own, ~is_own]).float()
            self.outputs[:, number] += kinds @ sizes
            self.tokens[:, number] += kinds.sum(1)
            self.neurons[number] += (neurons * weights[:, None]).square().sum(0) * expert.down.float().square().sum(0)
        if shared := self.moe.shared:
            neurons = self.moe.neurons(shared, hidden) * scale[:, None]
            self.shared += neurons.square().sum(0) * shared.down.float().square().sum(0)

    def of_neurons(self) -> Tensor:
        """Return this rank's part of their energy, expert by expert, and then in any shared expert."""
        return torch.cat([self.neurons.flatten(), self.shared])

    def of_experts(self, calibration: Calibration) -> Tensor:
        """Return the root of the energy that each adds to the hidden states. All ranks must call this, once.

        REAP takes the mean output alone. That drops experts which do a little for most tokens, and measures worse.
        """
        (own, missed), (own_tokens, missed_tokens) = calibration.total(self.outputs), calibration.total(self.tokens)
        tokens = own_tokens + PRIOR_TOKENS
        mean_output = (own + PRIOR_TOKENS * missed / missed_tokens.clamp_min(1)) / tokens
        return mean_output * tokens.sqrt()

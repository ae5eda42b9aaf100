"""Rank a layer's experts by the error that is left once their tokens go to the next best.

An expert's own output, by which REAP goes (Lasby et al., arXiv 2510.13999), does not show whether another can stand in.
Shapes: N tokens, E experts, K of them for each token, M candidates for each token, D hidden channels.
"""

import torch
from torch import Tensor

from composer_ext.calibration.text import Calibration
from composer_ext.models.experts import MoE

_CANDIDATES = 3  # Times K. Only so many experts are tried on a token.
_PRIOR_TOKENS = 1  # The tokens that an expert nearly gets count as so many, which tells idle experts apart.
_PROMPT_WEIGHT = 0.1  # A chat's prompts are half of its tokens, and every one repeats the same system prompt.
_MOST_ROUNDS = 32
_TOKENS_AT_ONCE = 1024


class ExpertScores:
    def __init__(self, moe: MoE, width: int, device: torch.device) -> None:
        self.moe = moe
        self.neurons = torch.zeros(moe.count, width, dtype=torch.float64, device=device)
        self.shared = torch.zeros(len(moe.shared.up) if moe.shared else 0, dtype=torch.float64, device=device)
        self._batches: list[tuple[Tensor, Tensor, Tensor]] = []  # Logits, candidates, and products of their outputs.

    def add(self, hidden: Tensor, scale: Tensor, is_labelled: Tensor) -> None:
        """`hidden` is the mixture's input, [N, D]. Each token's outputs are multiplied by its `scale`."""
        scale = scale * torch.where(is_labelled, 1.0, _PROMPT_WEIGHT**0.5)
        for part in zip(hidden.split(_TOKENS_AT_ONCE), scale.split(_TOKENS_AT_ONCE), strict=True):
            self._add(*part)

    def _add(self, hidden: Tensor, scale: Tensor) -> None:
        moe, routing = self.moe, self.moe.route(hidden)
        nearness = routing.weights.masked_fill(routing.chosen, torch.inf)
        candidates = nearness.topk(min(moe.count, _CANDIDATES * moe.per_token)).indices  # [N, M]
        outputs = hidden.new_zeros(*candidates.shape, hidden.shape[1])
        for number, expert in enumerate(moe.experts()):
            tokens, places = (candidates == number).nonzero().unbind(1)
            neurons = moe.neurons(expert, hidden[tokens])
            outputs[tokens, places] = expert.output(neurons)
            counts = torch.where(routing.chosen[tokens, number], 1.0, _PRIOR_TOKENS / max(1, len(tokens)))
            energy = counts * (routing.weights[tokens, number] * scale[tokens]).square()
            self.neurons[number] += energy @ neurons.float().square() * expert.down.float().square().sum(0)
        scaled = outputs.float() * scale[:, None, None]
        self._batches.append((routing.logits, candidates, scaled @ scaled.mT))
        if shared := moe.shared:
            neurons = moe.neurons(shared, hidden) * scale[:, None]
            self.shared += neurons.square().sum(0) * shared.down.float().square().sum(0)

    def of_neurons(self) -> Tensor:
        """Return this rank's part of their energy, expert by expert, and then in any shared expert."""
        return torch.cat([self.neurons.flatten(), self.shared])

    def of_experts(self, calibration: Calibration) -> Tensor:
        """Return each one's place in the order in which they should go. All ranks must call this."""
        count, device = self.moe.count, self.neurons.device
        is_open, places = torch.ones(count, dtype=torch.bool, device=device), self.neurons.new_zeros(count)
        gone, at_once = 0, -(-count // _MOST_ROUNDS)
        while gone < count:
            costs = sum((self._costs(*batch, is_open) for batch in self._batches), places.new_zeros(count))
            order = calibration.total(costs).masked_fill(~is_open, torch.inf).argsort(stable=True)
            is_last = count - gone - at_once <= self.moe.per_token
            going = order[: count - gone if is_last else at_once]
            places[going] = torch.arange(gone, gone + len(going)).to(places)
            is_open[going] = False
            gone += len(going)
        return places

    def _costs(self, logits: Tensor, candidates: Tensor, products: Tensor, is_open: Tensor) -> Tensor:
        """Return how much the squared error of the layer's output grows if each open expert goes too."""
        whole, now = self.moe.routing(logits), self.moe.routing(logits, is_open)
        wanted = (whole.weights * whole.chosen).gather(1, candidates)
        weights, chosen = now.weights.gather(1, candidates), now.chosen.gather(1, candidates)
        spare = weights * (is_open[candidates] & ~chosen)
        stand_in = torch.zeros_like(spare).scatter_(1, spare.argmax(1, keepdim=True), spare.amax(1, keepdim=True))
        current = weights * chosen
        without = (current + stand_in)[:, None] - torch.diag_embed(current)  # [N, M, M]: without each candidate.
        if self.moe.renormalised:
            without *= current.sum(1)[:, None, None] / without.sum(2, keepdim=True).clamp_min(1e-20)

        def errors(mixes: Tensor) -> Tensor:
            wrong = mixes - wanted[:, None]
            return (wrong @ products * wrong).sum(2)

        growth = (errors(without) - errors(current[:, None])) * chosen
        prior = _PRIOR_TOKENS * spare.square() * products.diagonal(dim1=1, dim2=2) / _TOKENS_AT_ONCE
        costs = torch.zeros(self.moe.count, dtype=torch.float64, device=logits.device)
        return costs.index_add_(0, candidates.flatten(), (growth + prior).flatten().double())

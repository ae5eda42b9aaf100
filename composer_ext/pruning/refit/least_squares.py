"""Refit single weights by ridge least squares, on activations that come a batch at a time."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_ext.calibration.activations import ActivationCache
from composer_ext.calibration.text import Calibration
from composer_ext.calibration.trace import relative_scale
from composer_ext.models import survey
from composer_ext.models.experts import MoE
from composer_ext.progress import reporting_part
from composer_ext.tensors import pages

# Pulls each weight towards its old value, relative to its feature's own energy.
_RIDGE = 0.2
_INPUT_RIDGE = 0.03
_TOKENS_PER_NEURON = 4  # An expert that has fewer is pulled harder.
_ROWS = 4096  # Of a large weight, at a time.

Pairs = Iterable[tuple[Tensor, Tensor]]  # Inputs and targets, as [tokens, width].


class InputProjection(NamedTuple):
    """One of the cut model's that reads the hidden states, and the rows of the source's weight that it came from."""

    weight: Tensor
    bias: Tensor | None
    original: Tensor
    rows: Tensor


class Fitter:
    """`channels` are the source's hidden channels that the cut model has."""

    def __init__(self, calibration: Calibration, channels: Tensor) -> None:
        self.calibration, self.channels = calibration, channels
        self.tokens = calibration.places(channels.device)

    def _rows(self, *columns: ActivationCache) -> Iterable[list[Tensor]]:
        return ([column.rows(number, tokens) for column in columns] for number, tokens in enumerate(self.tokens))

    def _moments(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        """Return X'X and X'Y over all batches of all ranks."""
        for number, (x, y) in enumerate(reporting_part("fitting a projection", pairs, len(self.tokens))):
            if x.dtype == torch.float16:  # The products would overflow.
                x, y = x.float(), y.float()
            if number == 0:
                gram = x.new_zeros(x.shape[1], x.shape[1], dtype=torch.float64)
                cross = x.new_zeros(x.shape[1], y.shape[1], dtype=torch.float64)
            for start in range(0, len(gram), _ROWS):
                part = slice(start, start + _ROWS)
                gram[part] += x[:, part].T @ x
                cross[part] += x[:, part].T @ y
        return self.calibration.total(gram), self.calibration.total(cross)

    def _solve(self, gram: Tensor, cross: Tensor, strength: float) -> Tensor:
        if self.calibration.leads:
            energy = gram.diagonal()
            energy += strength * (energy + 0.01 * energy.median()) + 1e-12
            factors, pivots = gram.T, gram.new_empty(len(gram), dtype=torch.int32)
            # In place, which its transposed layout allows. With a ridge it is never singular, so nothing checks.
            torch.linalg.lu_factor_ex(factors, out=(factors, pivots, pivots.new_empty(())))
            cross.copy_(torch.linalg.lu_solve(factors, pivots, cross))
        return self.calibration.from_leader(cross)

    def fit_output(
        self,
        linear: nn.Linear,
        features: ActivationCache,
        states: ActivationCache | None,
        wanted: ActivationCache,
        gain: float = 1,
    ) -> None:
        """Fit an output projection so that `states + gain * linear(features)` nears `wanted`."""

        def pair(x: Tensor, target: Tensor, hidden: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
            scale = relative_scale(target)
            error = ((target.float() - hidden) / gain - linear(x)) * scale
            return _with_constant(x, linear.bias is not None) * scale.to(x.dtype), error.to(x.dtype)

        rows = self._rows(features, wanted) if states is None else self._rows(features, wanted, states)
        change = self._solve(*self._moments(pair(*batch) for batch in rows), _RIDGE).T
        weight = survey.matrix(linear)
        weight.add_(change[:, : weight.shape[1]])
        if linear.bias is not None:
            linear.bias.add_(change[:, -1])

    def fit_experts(
        self, moe: MoE, inputs: ActivationCache, states: ActivationCache, wanted: ActivationCache, gain: float
    ) -> None:
        """The same for the output projections of a mixture. Each in turn takes up what the others leave wrong."""
        errors, shares = self.calibration.hold(), []
        for hidden, state, target, tokens in zip(inputs, states, wanted, self.tokens, strict=True):
            flat, scale, tokens = hidden.flatten(0, 1), relative_scale(target), tokens.to(hidden.device)
            routing = moe.route(flat)
            output = moe.output(flat, routing, routing.tokens_of_each()).view_as(hidden)
            errors.append(((target.float() - state) / gain - output) * scale)
            counts = torch.zeros_like(routing.chosen).index_fill_(0, tokens, True)
            routed = routing._replace(chosen=routing.chosen & counts).tokens_of_each()
            weights = routing.weights * scale.view(-1, 1)
            shares.append([(own, weights[own, number, None]) for number, own in enumerate(routed)])
            if moe.shared:
                shares[-1].append((tokens, (moe.shared_weight(flat) * scale.view(-1, 1))[tokens]))

        experts = filter(None, [*moe.experts(), moe.shared])
        for number, expert in enumerate(reporting_part("fitting the experts", experts, len(shares[0]))):
            own, weights_of_own = zip(*(batch[number] for batch in shares), strict=True)
            features = [
                moe.neurons(expert, inputs.rows(batch, tokens)).float() * weights_of_own[batch]
                for batch, tokens in enumerate(own)
            ]
            count = int(self.calibration.total(torch.tensor(sum(map(len, own)))))
            ridge = _RIDGE * max(1, _TOKENS_PER_NEURON * len(expert.up) / max(1, count))
            pairs = ((x, errors.rows(batch, own[batch])) for batch, x in enumerate(features))
            change = self._solve(*self._moments(pairs), ridge).float()
            expert.down.add_(change.T)
            for batch, x in enumerate(features):
                errors.add_to_rows(batch, own[batch], -x @ change)

    def fit_inputs(self, projections: list[InputProjection], inputs: ActivationCache, wanted: ActivationCache) -> None:
        """Predict the source's normalised states from the narrower ones, and put that before the source's weights."""
        has_bias = projections[0].bias is not None
        pairs = (
            (_with_constant(x, has_bias), target.index_add(-1, self.channels, x, alpha=-1))
            for x, target in self._rows(inputs, wanted)
        )
        change = self._solve(*self._moments(pairs), _INPUT_RIDGE).float()
        for weight, bias, original, rows in projections:
            for start in range(0, len(rows), _ROWS):
                part = slice(start, start + _ROWS)
                update = original[rows[part]].to(change) @ change.T
                pages.release(original)
                weight[part] += update[:, : weight.shape[1]]
                if bias is not None:
                    bias[part] += update[:, -1]

    def fit_post_norm(
        self,
        norm: Any,
        offset: float,
        outputs: ActivationCache,
        states: ActivationCache,
        wanted: ActivationCache,
        gain: float,
    ) -> None:
        """Scale each channel of a norm after a block, so that `states + gain * norm(outputs)` nears `wanted`."""
        sums = torch.zeros(2, len(self.channels), dtype=torch.float64, device=self.channels.device)
        for output, hidden, target in self._rows(outputs, states, wanted):
            scale = relative_scale(target)
            x = gain * norm(output) * scale
            sums += torch.stack([x.square().sum(0), (x * ((target.float() - hidden) * scale - x)).sum(0)])
        energy, cross = self.calibration.total(sums)
        scale_norm(norm, offset, 1 + cross / (energy + _INPUT_RIDGE * (energy + energy.median()) + 1e-12))

    def fit_final_norm(
        self, norm: Any, offset: float, head: Tensor, inputs: ActivationCache, wanted: ActivationCache
    ) -> None:
        """A tied head must stay the embedding, so fit one scale for each channel of the norm before it."""
        gram, cross = self._moments((x.float(), target.float()) for x, target in self._rows(inputs, wanted))
        metric = self._covariance(head)
        gram = metric[:, self.channels] * gram
        error = (metric * cross).sum(1) - gram.sum(1)
        scale_norm(norm, offset, 1 + self._solve(gram, error[:, None], _INPUT_RIDGE)[:, 0])

    def _covariance(self, head: Tensor) -> Tensor:
        """Of the head's kept columns with all of them. They are centred, as one number added to all logits is idle."""

        def over_parts(function: Callable[[Tensor], Tensor]) -> Any:
            total: Any = 0
            for part in pages.in_parts(head, _ROWS):
                total += function(part.to(self.channels.device, torch.float32)).double()
            return total

        mean = (over_parts(lambda part: part.sum(0)) / len(head)).float()
        return over_parts(lambda part: (part - mean)[:, self.channels].T @ (part - mean))


def scale_norm(norm: Any, offset: float, scale: Tensor) -> None:
    """Multiply the output of a norm, which itself multiplies by `offset + weight`."""
    for weight in norm.parameters():
        weight.mul_(scale)
    if offset:
        norm.weight.add_(offset * (scale - 1))


def _with_constant(features: Tensor, wanted: bool) -> Tensor:
    return F.pad(features, (0, 1), value=1.0) if wanted else features

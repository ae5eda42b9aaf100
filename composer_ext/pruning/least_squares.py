"""Refit single projections by ridge least squares, on activations that come as a list of batches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.pruning.calibration import Calibration

# Pulls each weight towards its old value, relative to its feature's own energy.
_RIDGE = 0.2
_INPUT_RIDGE = 0.03


def relative_scale(stream: Tensor) -> Tensor:
    """What reads the stream normalises it first, so each token's error counts relative to its size."""
    return stream.float().square().mean(-1, keepdim=True).clamp_min(1e-12).rsqrt()


class Fitter:
    """`channels` are the source's hidden channels that the cut model has."""

    def __init__(self, calibration: Calibration, channels: Tensor) -> None:
        self.calibration, self.channels = calibration, channels
        self.present = [batch.present for batch in calibration.on_this_rank(channels.device)]

    def moments(self, pair: Callable[[int], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Return X'X and X'Y over all batches of all ranks."""
        for number, present in enumerate(self.present):
            x, y = (tensor[present > 0] for tensor in pair(number))
            if x.dtype == torch.float16:  # The products would overflow.
                x, y = x.float(), y.float()
            if number == 0:
                gram = x.new_zeros(x.shape[1], x.shape[1], dtype=torch.float64)
                cross = x.new_zeros(x.shape[1], y.shape[1], dtype=torch.float64)
            gram.add_(x.T @ x)
            cross.add_(x.T @ y)
        return self.calibration.total(gram), self.calibration.total(cross)

    def fit_output(
        self, linear: nn.Linear, features: list[Tensor], streams: list[Tensor], wanted: list[Tensor]
    ) -> None:
        """Fit an output projection so that `streams + linear(features)` nears `wanted`."""

        def pair(number: int) -> tuple[Tensor, Tensor]:
            x, target = features[number], wanted[number].float()
            scale = relative_scale(target)
            error = (target - streams[number] - linear(x)) * scale
            return _with_constant(x, linear.bias is not None) * scale.to(x.dtype), error.to(x.dtype)

        change = _ridge(*self.moments(pair), _RIDGE).T
        linear.weight.add_(change[:, : linear.in_features])
        if linear.bias is not None:
            linear.bias.add_(change[:, -1])

    def fit_inputs(
        self,
        linears: list[nn.Linear],
        originals: list[nn.Linear],
        rows: list[Any],
        inputs: list[Tensor],
        wanted: list[Tensor],
    ) -> None:
        """Predict the source's normalised stream from the narrower one, and put that before the source's weights."""
        has_bias = linears[0].bias is not None

        def pair(number: int) -> tuple[Tensor, Tensor]:
            error = wanted[number].index_add(-1, self.channels, inputs[number], alpha=-1)
            return _with_constant(inputs[number], has_bias), error

        change = _ridge(*self.moments(pair), _INPUT_RIDGE).float()
        for linear, original, kept_rows in zip(linears, originals, rows, strict=True):
            update = (original.weight[kept_rows].to(change) @ change.T).to(linear.weight.device)
            linear.weight.add_(update[:, : linear.in_features])
            if has_bias:
                linear.bias.add_(update[:, -1])

    def rescale(self, norm: Any, offset: float, head: Tensor, inputs: list[Tensor], wanted: list[Tensor]) -> None:
        """A tied head must stay the embedding, so fit one scale for each channel of the norm before it."""
        gram, cross = self.moments(lambda number: (inputs[number].float(), wanted[number].float()))
        centred = head.float() - head.float().mean(0)  # Adding one number to all logits changes nothing.
        metric = (centred[:, self.channels].T @ centred).double()
        gram = metric[:, self.channels] * gram
        error = (metric * cross).sum(1) - gram.sum(1)
        scale = 1 + _ridge(gram, error[:, None], _INPUT_RIDGE)[:, 0]
        for weight in norm.parameters():
            weight.mul_(scale.to(weight.device))
        if offset:
            norm.weight.add_(offset * (scale.to(norm.weight.device) - 1))


def _with_constant(features: Tensor, wanted: bool) -> Tensor:
    return nn.functional.pad(features, (0, 1), value=1.0) if wanted else features


def _ridge(gram: Tensor, cross: Tensor, strength: float) -> Tensor:
    energy = gram.diagonal()
    energy += strength * (energy + 0.01 * energy.median()) + 1e-12
    return torch.linalg.solve(gram, cross)

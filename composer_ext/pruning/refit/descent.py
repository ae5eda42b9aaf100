"""Refit a whole MLP by gradient steps, so that the neurons that stay can take over the work of those that went."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from composer_ext.calibration.activations import ActivationCache
from composer_ext.calibration.text import Calibration
from composer_ext.calibration.trace import relative_scale
from composer_ext.models import survey
from composer_ext.progress import reporting_part

_STEP_TOKENS = 512
_FEWEST_STEPS, _MOST_STEPS = 8, 128  # In an epoch.
_EPOCHS = 1.5
# Relative to the size of each weight's entries. Least squares has just fitted the output projection.
_INPUT_RATE, _OTHER_RATE = 0.07, 0.028
_BETAS = (0.5, 0.99)
_WHITENING = 0.25  # The inputs are divided by this power of their covariance, which halves the steps that it takes.
_WHITENING_STEPS = 8  # Those whose tokens estimate it.
_WARMUP = 4
_EXACT = 1e-6  # Below this relative error, the gradient is rounding noise.


def fit_mlp(
    mlp: nn.Module,
    readers: Sequence[nn.Module],
    inputs: ActivationCache,
    states: ActivationCache | None,
    wanted: ActivationCache,
    gain: float,
    calibration: Calibration,
) -> None:
    """Move `states + gain * mlp(inputs)` towards `wanted`. `readers` are its projections that read the inputs.

    A step takes every so many tokens of every batch, so it is the same on any number of ranks.
    """
    tokens = calibration.tokens
    steps = min(max(tokens // _STEP_TOKENS, _FEWEST_STEPS), _MOST_STEPS)
    places = calibration.places(inputs.device)

    def part(held: ActivationCache, step: int) -> Tensor:
        return torch.cat([held.rows(number, own[step % steps :: steps]) for number, own in enumerate(places)]).float()

    def error(step: int) -> Tensor:
        target = part(wanted, step)
        with torch.autocast(target.device.type, torch.bfloat16, enabled=inputs.dtype == torch.bfloat16):
            output = trained(part(inputs, step) @ whitening)
        missing = (target - (0 if states is None else part(states, step)) - gain * output) * relative_scale(target)
        return missing.square().mean(-1).sum() * steps / tokens

    trained, own_readers = copy.deepcopy((mlp, readers))
    weights = list(trained.float().eval().parameters())
    is_read = {reader.weight for reader in own_readers}
    rates = [(_INPUT_RATE if weight in is_read else _OTHER_RATE) * weight.square().mean().sqrt() for weight in weights]
    sample = torch.cat([part(inputs, step) for step in range(_WHITENING_STEPS)])
    whitening, inverse = _whitening(calibration.total((sample.T @ sample).double()))
    _multiply(own_readers, inverse)
    before = float(calibration.total(error(0)))
    if before > _EXACT:
        _descend(weights, torch.stack(rates).tolist(), error, round(_EPOCHS * steps), calibration)
        if calibration.total(error(0)) < before:
            _multiply(own_readers, whitening)
            mlp.load_state_dict(trained.state_dict())


def _whitening(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return a symmetric matrix that evens out the inputs' directions, and its inverse."""
    energies, directions = torch.linalg.eigh(gram)
    scales = (
        energies.clamp_min(0) / energies[len(energies) // 2].clamp_min(1e-4 * energies.mean()) + 0.01
    ) ** _WHITENING
    return (directions / scales @ directions.T).float(), (directions * scales @ directions.T).float()


def _multiply(readers: Sequence[nn.Module], matrix: Tensor) -> None:
    for weight in map(survey.matrix, readers):
        weight.copy_(weight @ matrix)


@torch.enable_grad()
def _descend(
    weights: list[nn.Parameter],
    rates: list[float],
    error: Callable[[int], Tensor],
    steps: int,
    calibration: Calibration,
) -> None:
    groups = [{"params": [weight.requires_grad_()], "lr": rate} for weight, rate in zip(weights, rates, strict=True)]
    optimizer = torch.optim.Adam(groups, betas=_BETAS, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / _WARMUP, 1 - step / steps))
    for step in reporting_part("fitting the MLP", range(steps), steps):
        for weight, gradient in zip(weights, torch.autograd.grad(error(step), weights), strict=True):
            weight.grad = calibration.total(gradient.contiguous())
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

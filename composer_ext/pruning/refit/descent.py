"""Refit a whole MLP by gradient steps, so that the neurons that stay can take over the work of those that went."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from composer_ext.calibration.activations import ActivationCache
from composer_ext.calibration.text import Calibration
from composer_ext.progress import reporting_part
from composer_ext.pruning.refit.least_squares import relative_scale

_STEP_TOKENS = 512
_FEWEST_STEPS, _MOST_STEPS = 8, 128  # In an epoch.
_EPOCHS = 3
_RATE = 0.04  # Relative to the size of each weight's entries.
_WARMUP = 4
_EXACT = 1e-6  # Below this relative error, the gradient is rounding noise.


def fit_mlp(
    mlp: nn.Module,
    inputs: ActivationCache,
    states: ActivationCache | None,
    wanted: ActivationCache,
    gain: float,
    calibration: Calibration,
) -> None:
    """Move `states + gain * mlp(inputs)` towards `wanted`.

    A step takes every so many tokens of every batch, so it is the same on any number of ranks.
    """
    tokens = calibration.tokens
    steps = min(max(tokens // _STEP_TOKENS, _FEWEST_STEPS), _MOST_STEPS)
    places = [batch.present.flatten().nonzero()[:, 0] for batch in calibration.on_this_rank(inputs.device)]

    def part(held: ActivationCache, step: int) -> Tensor:
        return torch.cat([held.rows(number, own[step % steps :: steps]) for number, own in enumerate(places)]).float()

    def error(module: nn.Module, step: int) -> Tensor:
        target = part(wanted, step)
        with torch.autocast(target.device.type, torch.bfloat16, enabled=inputs.dtype == torch.bfloat16):
            output = module(part(inputs, step))
        missing = (target - (0 if states is None else part(states, step)) - gain * output) * relative_scale(target)
        return missing.square().mean(-1).sum() * steps / tokens

    trained = copy.deepcopy(mlp).float().eval()
    before = float(calibration.total(error(trained, 0)))
    if before > _EXACT:
        _descend(trained, lambda step: error(trained, step), _EPOCHS * steps, calibration)
        if calibration.total(error(trained, 0)) < before:
            mlp.load_state_dict(trained.state_dict())


@torch.enable_grad()
def _descend(module: nn.Module, error: Callable[[int], Tensor], steps: int, calibration: Calibration) -> None:
    weights = list(module.requires_grad_().parameters())
    groups = [{"params": [weight], "lr": _RATE * float(weight.detach().square().mean().sqrt())} for weight in weights]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / _WARMUP, 1 - step / steps))
    for step in reporting_part("fitting the MLP", range(steps), steps):
        for weight, gradient in zip(weights, torch.autograd.grad(error(step), weights), strict=True):
            weight.grad = calibration.total(gradient.contiguous())
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

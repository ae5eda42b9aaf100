"""The mean square of each projection's inputs, by which `llama-quantize` weighs its errors."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.calibration.layerwise import LayerArguments, first_states
from composer_ext.calibration.text import Calibration
from composer_ext.models import roles
from composer_ext.models.decoder import DecoderModules
from composer_ext.models.experts import MoE
from composer_ext.progress import reporting


@torch.no_grad()
def mean_squares(source: DecoderModules, calibration: Calibration) -> dict[str, Tensor]:
    """Return them for the layers' matrices, by name. Each has its weight's shape, with one row."""
    found = {}
    states, arguments = first_states(source, calibration), LayerArguments(source, calibration)
    batches = calibration.on_this_rank(source.device)
    for index in reporting("measuring the inputs", range(len(source.layers))):
        layer, outputs = source.layers[index], calibration.hold()
        sums = _Sums()
        with ExitStack() as hooks:
            moe = next((sublayer.moe for sublayer in layer.sublayers if sublayer.moe and sublayer.moe.stacks), None)
            for path, module in layer.module.named_modules():
                if isinstance(module, nn.Linear):
                    hooks.enter_context(module.register_forward_pre_hook(partial(sums.add_linear, f"{path}.weight")))
            if moe:
                hooks.enter_context(moe.module.register_forward_pre_hook(partial(sums.add_experts, moe)))
            for hidden, batch, own_arguments in zip(states, batches, arguments[index], strict=True):
                sums.present = batch.present.flatten() > 0
                outputs.append(layer.run(hidden, own_arguments))
        states = outputs
        for name, weight in roles.matrices(layer.module).items():
            empty = torch.zeros(weight.shape[-1] + 1, device=source.device)
            totals = torch.stack([empty + sums.totals[name, number] for number in range(weight[..., 0, 0].numel())])
            totals = calibration.total(totals).cpu()
            # An expert that no token came to has equal inputs, as if it had had one.
            means = (totals[:, :-1] + 1e-6) / totals[:, -1:].clamp_min(1)
            found[f"{source.family.layers}.{index}.{name}"] = means.view(*weight.shape[:-2], 1, -1)
    return found


class _Sums:
    """By a weight's name and its expert: the sum of each input's squares, and then the number of tokens."""

    present: Tensor

    def __init__(self) -> None:
        self.totals: dict[tuple[str, int], Any] = defaultdict(int)

    def _add(self, name: str, number: int, rows: Tensor) -> None:
        self.totals[name, number] += nn.functional.pad(rows.float().square().sum(0), (0, 1), value=len(rows))

    def add_linear(self, name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        rows = inputs[0].flatten(0, -2)
        self._add(name, 0, rows[self.present] if len(rows) == len(self.present) else rows)

    def add_experts(self, moe: MoE, _: nn.Module, inputs: tuple[Tensor]) -> None:
        assert moe.stacks is not None
        rows = inputs[0].flatten(0, -2)[self.present]
        for number, (expert, tokens) in enumerate(zip(moe.experts(), moe.route(rows).tokens_of_each(), strict=True)):
            self._add(f"{moe.path}.{moe.stacks['up'][0]}", number, rows[tokens])
            self._add(f"{moe.path}.{moe.stacks['down'][0]}", number, moe.neurons(expert, rows[tokens]))

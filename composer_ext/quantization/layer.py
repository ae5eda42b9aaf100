"""Round one layer, so that its hidden states land on the source's after each sublayer.

Each projection sees what the rounded model before it gives, and is first refitted to undo those errors. Then it is
rounded by GPTQ.
"""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from composer_ext import stack
from composer_ext.calibration.activations import ActivationCache
from composer_ext.calibration.layerwise import input_of
from composer_ext.calibration.text import Calibration
from composer_ext.calibration.trace import SublayerTrace, Trace, relative_scale
from composer_ext.models import roles
from composer_ext.models.decoder import Arguments, Layer, Sublayer
from composer_ext.models.experts import MoE
from composer_ext.quantization.gptq import Inputs
from composer_ext.tensors.grids import Grid, Rounded

_CORRECTION = 0.5  # The share of a refit that is taken. All of it would learn the text by heart.
_TOKENS_PER_NEURON = 4  # An expert that has fewer is damped more.
_ROWS = 4096  # Of a Gram matrix, at a time.


def moments(pairs: Iterable[tuple[Tensor, Tensor]], calibration: Calibration) -> tuple[Tensor, Tensor]:
    """Return X'X and X'Y over all batches of all ranks. Y may have no columns."""
    for number, pair in enumerate(pairs):
        x, y = (each.flatten(0, -2) for each in pair)
        x = x.float() if x.dtype == torch.float16 else x  # The products would overflow.
        if number == 0:
            gram, cross = (x.new_zeros(x.shape[1], each.shape[1], dtype=torch.float32) for each in (x, y))
        for start in range(0, len(gram), _ROWS):
            rows = slice(start, start + _ROWS)
            gram[rows] += x[:, rows].T @ x
            cross[rows] += x[:, rows].T @ y.to(x.dtype)
    return calibration.total(gram), calibration.total(cross)


class LayerRounding:
    """`layer` is a copy, whose weights become the rounded ones. `grids` and `rounded` are by the names within it."""

    def __init__(
        self, layer: Layer, grids: Mapping[str, Grid], arguments: list[Arguments], calibration: Calibration
    ) -> None:
        self.layer, self.arguments, self.calibration, self.hold = layer, arguments, calibration, calibration.hold
        self.weights = {name: weight for name, weight in roles.matrices(layer.module).items() if name in grids}
        self.grids = grids
        self.rounded: dict[str, Rounded] = {}

    def take(self, name: str, rounded: Rounded) -> None:
        self.weights[name].copy_(Rounded(*(part.to(self.weights[name].device) for part in rounded)).values())
        self.rounded[name] = Rounded(*(part.cpu() for part in rounded))

    def run(self, entering: ActivationCache, trace: Trace) -> ActivationCache:
        """Round whatever is not rounded yet, and return the layer's outputs."""
        self.present = [batch.present[..., None] for batch in self.calibration.on_this_rank(entering.device)]
        read = states = entering
        for sublayer, wanted in zip(self.layer.sublayers, trace.sublayers, strict=True):
            read = read if sublayer.parallel else states
            inputs = read if sublayer.norm is None else self.hold(map(sublayer.norm, read))
            self._round_readers(sublayer, inputs, wanted)
            if sublayer.moe:
                self._round_experts(sublayer.moe, inputs)
                outputs = (stack.hidden_states(sublayer.module(hidden)) for hidden in inputs)
            else:
                features = self._features(sublayer, inputs, entering)
                self._round_output(sublayer, features, states, wanted)
                outputs = (sublayer.output(batch) for batch in features)
            added = map(sublayer.post_norm, outputs) if sublayer.post_norm else outputs
            states = self.hold(self.layer.joined(*pair) for pair in zip(states, added, strict=True))
        for name in self.weights.keys() - self.rounded.keys():
            self.take(name, self.grids[name].round(self.weights[name]))
        if self.layer.does_more:
            return self.hold(self.layer.run(*batch) for batch in zip(entering, self.arguments, strict=True))
        return states

    def _waiting(self, weights: Iterable[Tensor]) -> list[str]:
        wanted = {weight.untyped_storage().data_ptr() for weight in weights}
        own = (name for name, weight in self.weights.items() if weight.untyped_storage().data_ptr() in wanted)
        return [name for name in own if name not in self.rounded]

    def _round_readers(self, sublayer: Sublayer, inputs: ActivationCache, wanted: SublayerTrace) -> None:
        """Those of the projections that read the hidden states are rounded as one matrix."""
        if sublayer.moe:
            experts = filter(None, [*sublayer.moe.experts(), sublayer.moe.shared])
            readers = [weight for expert in experts for weight in (expert.gate, expert.up) if weight is not None]
        else:
            others = (each for each in roles.matrices(sublayer.module).values() if each is not sublayer.output.weight)
            readers = [weight for weight in others if weight.shape[-1] == inputs[0].shape[-1]]
        names = self._waiting(readers)
        if not names:
            return
        originals = wanted.inputs if sublayer.inputs else inputs  # With no entry for them, nothing is refitted.
        batches = zip(inputs, originals, self.present, strict=True)
        gram, cross = moments(
            ((x * present.to(x.dtype), source - x) for x, source, present in batches), self.calibration
        )
        known = Inputs(gram)
        change = _CORRECTION * known.correction(cross)
        matrices = [self.weights[name].flatten(0, -2) for name in names]
        for matrix in matrices:
            for rows in matrix.split(_ROWS) if sublayer.inputs else ():
                rows += rows.float() @ change
        together = known.round(torch.cat(matrices), self.grids[names[0]])
        parts = zip(*(part.split([len(matrix) for matrix in matrices]) for part in together), strict=True)
        for name, own in zip(names, parts, strict=True):
            self.take(name, Rounded(*(part.view(*self.weights[name].shape[:-1], -1) for part in own)))

    def _features(self, sublayer: Sublayer, inputs: ActivationCache, entering: ActivationCache) -> ActivationCache:
        """Return the inputs of the sublayer's output projection."""
        if sublayer.is_feed_forward:
            runs = (partial(sublayer.module, hidden) for hidden in inputs)
        else:
            runs = (partial(self.layer.run, *batch) for batch in zip(entering, self.arguments, strict=True))
        pairs = zip(runs, self.present, strict=True)
        return self.hold(input_of(sublayer.output, run).view(*present.shape[:2], -1) for run, present in pairs)

    def _round_output(
        self, sublayer: Sublayer, features: ActivationCache, states: ActivationCache, wanted: SublayerTrace
    ) -> None:
        """What comes after a norm is not linear in the projection. Then that aims at the source's own output."""

        def pair(x: Tensor, hidden: Tensor, target: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
            output = target if sublayer.post_norm else (target.float() - hidden) / self.layer.residual_scale
            scale = relative_scale(target) * present
            return x * scale.to(x.dtype), (output - sublayer.output(x)) * scale

        for name in self._waiting([sublayer.output.weight]):
            targets = wanted.outputs if sublayer.post_norm else wanted.states
            gram, cross = moments(map(pair, features, states, targets, self.present), self.calibration)
            known = Inputs(gram)
            del gram
            self.take(name, known.round(self.weights[name] + _CORRECTION * known.correction(cross), self.grids[name]))

    def _round_experts(self, moe: MoE, inputs: ActivationCache) -> None:
        """Each output projection goes by the tokens that come to it. A refit would do harm."""
        experts = list(filter(None, [*moe.experts(), moe.shared]))
        if not self._waiting(expert.down for expert in experts):
            return
        shares = []
        for hidden, present in zip(inputs, self.present, strict=True):
            routing = moe.route(hidden.flatten(0, 1))
            weights = torch.cat([routing.weights * routing.chosen, moe.shared_weight(hidden.flatten(0, 1))], dim=1)
            shares.append(weights * present.flatten(0, 1))
        parts: dict[str, list[Rounded]] = {}
        for number, expert in enumerate(experts):
            for name in self._waiting([expert.down]):
                tokens = [share[:, number].nonzero()[:, 0] for share in shares]
                features = (
                    moe.neurons(expert, inputs.rows(batch, own)) * shares[batch][own, number, None].to(inputs.dtype)
                    for batch, own in enumerate(tokens)
                )
                gram, _ = moments(((x, x[:, :0]) for x in features), self.calibration)
                count = int(self.calibration.total(torch.tensor(sum(map(len, tokens)))))
                known = Inputs(gram, damping=0.1 * max(1, _TOKENS_PER_NEURON * len(gram) / max(1, count)))
                parts.setdefault(name, []).append(known.round(expert.down, self.grids[name]))
        for name, each in parts.items():
            shape = self.weights[name].shape[:-1]
            self.take(name, Rounded(*(torch.cat(column).view(*shape, -1) for column in zip(*each, strict=True))))

"""Repair cut models without training: refit their projections and MLPs, layer after layer.

The source and the cut models are stepped through side by side. Each output projection is fitted so that the cut
model's residual stream lands on the source's, which also makes up for dropped layers and for all earlier errors.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from composer_ext.progress import reporting
from composer_ext.pruning import cut, descent
from composer_ext.pruning.calibration import Calibration, layer_arguments, recording
from composer_ext.pruning.least_squares import Fitter
from composer_ext.pruning.parts import Layer, Parts
from composer_ext.pruning.selection import Selection


@dataclass
class _Wanted:
    """What one layer of the source computed, batch by batch."""

    index: int
    arguments: dict[int, dict[str, Any]]
    after_attention: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    # The outputs of its norms. Only a narrower model needs them.
    attention_inputs: list[Tensor] = field(default_factory=list)
    mlp_inputs: list[Tensor] = field(default_factory=list)


class _Reached(Exception):
    """Ends a forward pass at the module of interest."""


class Student:
    """A cut model in the making. It holds one layer at a time, and hands each to `result` if there is one."""

    def __init__(self, running: Parts, stored: Parts, selection: Selection, result: Parts | None = None) -> None:
        self.running, self.stored, self.selection, self.result = running, stored, selection, result
        self.device, self.dtype = running.embedding.weight.device, running.embedding.weight.dtype
        self.empty = Parts(cut.empty(stored, selection, self.dtype).eval())
        self.channels = selection.hidden.to(self.device)
        self.is_narrower = len(self.channels) < running.shape.hidden_size
        self.streams: list[Tensor] = []

    def kept(self, batches: Sequence[Tensor]) -> list[Tensor]:
        return [hidden[..., self.channels] if self.is_narrower else hidden for hidden in batches]

    def layer(self, position: int) -> Layer:
        module = copy.deepcopy((self.result or self.empty).layers[position].module)
        if self.result is None:
            cut.fill_layer(module, self.stored, self.selection, position, self.dtype)
        return Layer.of(module.eval().to(self.device, self.dtype), self.stored.family)

    def fit_layer(self, wanted: _Wanted, fitter: Fitter) -> None:
        kept_layers = self.selection.layers.tolist()
        if wanted.index not in kept_layers:
            return
        position = kept_layers.index(wanted.index)
        layer, original, streams = self.layer(position), self.stored.layers[wanted.index], self.streams
        run = partial(layer.run, arguments=wanted.arguments)
        if self.is_narrower:
            rows = cut.attention_rows(self.stored, self.selection, position)
            inputs = [layer.attention_norm(hidden) for hidden in streams]
            fitter.fit_inputs(layer.attention_in, original.attention_in, rows, inputs, wanted.attention_inputs)
        features = [_input_of(layer.attention_out, partial(run, hidden)) for hidden in streams]
        fitter.fit_output(layer.attention_out, features, streams, self.kept(wanted.after_attention))
        added = [layer.attention_out(batch) for batch in features]
        outputs = iter(added)  # So that the attention is not computed again.
        with patch.object(layer.attention, "forward", lambda *_, **__: (next(outputs), None)):
            inputs = [_input_of(layer.mlp, partial(run, hidden)) for hidden in streams]
        streams = [hidden + output for hidden, output in zip(streams, added, strict=True)]

        if self.is_narrower:
            rows = cut.mlp_rows(self.stored, self.selection, position)
            fitter.fit_inputs(layer.mlp_in, original.mlp_in, rows, inputs, wanted.mlp_inputs)
        features = [_input_of(layer.mlp_out, partial(layer.mlp, batch)) for batch in inputs]
        goal = self.kept(wanted.outputs)
        fitter.fit_output(layer.mlp_out, features, streams, goal)
        if self.result is None:  # To rank candidates, least squares is enough.
            added = [layer.mlp_out(batch) for batch in features]
        else:
            del features
            added = descent.fit_mlp(layer.mlp, inputs, streams, goal, fitter.calibration)
        self.streams = [hidden + output for hidden, output in zip(streams, added, strict=True)]

        if self.result is not None:
            for fitted, final in zip(self._fitted(layer), self._fitted(self.result.layers[position]), strict=True):
                final.load_state_dict(fitted.state_dict())

    def _fitted(self, layer: Layer) -> list[nn.Module]:
        return [layer.attention_out, layer.mlp, *(layer.attention_in if self.is_narrower else ())]

    def fit_ends(self, ends: Parts, source_streams: list[Tensor], fitter: Fitter) -> None:
        """Refit the final norm or the head of `ends`."""
        if not self.is_narrower:
            return
        final_norm = copy.deepcopy(ends.final_norm).to(self.device, self.dtype)
        inputs = [final_norm(hidden) for hidden in self.streams]
        wanted = [self.running.final_norm(hidden) for hidden in source_streams]
        if self.stored.head.weight is self.stored.embedding.weight:
            fitter.rescale(ends.final_norm, ends.family.norm.offset, self.running.head.weight, inputs, wanted)
        else:
            fitter.fit_inputs([ends.head], [self.stored.head], [slice(None)], inputs, wanted)

    def loss(self, ends: Parts, calibration: Calibration) -> float:
        """Return the mean over the labelled tokens, once all layers are fitted."""
        final_norm, head = (copy.deepcopy(part).to(self.device, self.dtype) for part in (ends.final_norm, ends.head))
        return calibration.mean_loss(head, map(final_norm, self.streams))


def _input_of(module: nn.Module, run: Callable[[], Tensor]) -> Tensor:
    found: list[Tensor] = []

    def stop(_: nn.Module, inputs: tuple[Tensor]) -> None:
        found.append(inputs[0])
        raise _Reached

    with module.register_forward_pre_hook(stop), suppress(_Reached):
        run()
    return found[0]


@torch.no_grad()
def fit_layers(students: Sequence[Student], calibration: Calibration, doing: str) -> list[Tensor]:
    """Run the source once for all the students. Return its last residual stream."""
    running, device = students[0].running, students[0].device
    batches = calibration.on_this_rank(device)
    arguments = layer_arguments(running, calibration)
    streams = [running.embedding(batch.ids) for batch in batches]
    for student in students:
        student.streams = student.kept(streams)
    any_is_narrower = any(student.is_narrower for student in students)

    for index in reporting(doing, range(len(running.layers))):
        source, wanted = running.layers[index], _Wanted(index, arguments[index])
        with recording(source.attention_out, source.attention_norm, source.mlp_norm) as seen:
            for hidden in streams:
                wanted.outputs.append(source.run(hidden, wanted.arguments))
                wanted.after_attention.append(hidden + seen[source.attention_out])
                if any_is_narrower:
                    wanted.attention_inputs.append(seen[source.attention_norm])
                    wanted.mlp_inputs.append(seen[source.mlp_norm])
        streams = wanted.outputs
        for student in students:
            student.fit_layer(wanted, Fitter(calibration, student.channels))
    return streams


@torch.no_grad()
def refit(result: Parts, running: Parts, stored: Parts, selection: Selection, calibration: Calibration) -> Student:
    """Update `result` in place. The source is run as `running`, which may be sharded, and read as `stored`."""
    student = Student(running, stored, selection, result)
    streams = fit_layers([student], calibration, "refitting")
    student.fit_ends(result, streams, Fitter(calibration, student.channels))
    return student

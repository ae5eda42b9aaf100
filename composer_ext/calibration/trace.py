"""What one layer of a source computes on calibration text, for another model to be fitted to."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from composer_ext.calibration.activations import ActivationCache
from composer_ext.calibration.layerwise import recording
from composer_ext.calibration.text import Calibration
from composer_ext.models.decoder import Arguments, DecoderModules, Sublayer
from composer_ext.progress import reporting_part


def relative_scale(hidden: Tensor) -> Tensor:
    """What reads the hidden states normalises them first, so each token's error counts relative to its size."""
    return hidden.float().square().mean(-1, keepdim=True).clamp_min(1e-12).rsqrt()


@dataclass(frozen=True)
class SublayerTrace:
    """What a sublayer of the source computed."""

    sublayer: Sublayer
    inputs: ActivationCache  # Empty unless they were asked for.
    outputs: ActivationCache  # Empty unless a norm follows it.
    states: ActivationCache  # With its output added.
    head_energy: list[Any]  # For each norm across heads, the mean square of each channel that it normalises.


@dataclass(frozen=True)
class Trace:
    index: int
    sublayers: list[SublayerTrace]
    output: ActivationCache

    @classmethod
    def of(
        cls,
        source: DecoderModules,
        index: int,
        states: ActivationCache,
        arguments: list[Arguments],
        calibration: Calibration,
        with_inputs: bool,
    ) -> "Trace":
        layer, hold = source.layers[index], calibration.hold
        traces = [
            SublayerTrace(each, hold(), hold(), hold(), [0] * len(each.norms_across_heads)) for each in layer.sublayers
        ]
        # The modules whose input and whose output are those of each sublayer.
        edges = [
            (each.module,) * 2 if each.is_feed_forward else ([*each.inputs, each.output][0], each.output)
            for each in layer.sublayers
        ]
        norms = [norm for each in layer.sublayers for norm in (each.post_norm, *each.norms_across_heads) if norm]
        batches = calibration.on_this_rank(source.device)
        output = hold() if layer.does_more or not traces else traces[-1].states
        running = reporting_part("running the source", batches, len(batches))
        for hidden, batch, own_arguments in zip(states, running, arguments, strict=True):
            with recording(*(module for pair in edges for module in pair), *norms) as calls:
                last = layer.run(hidden, own_arguments)
            if layer.does_more:
                output.append(last)
            for trace, (first, final) in zip(traces, edges, strict=True):
                post_norm = trace.sublayer.post_norm
                added = calls[post_norm or final].output.view_as(hidden)
                if source.family.is_opaque:  # What else the layer adds is not known, so its MLP aims at its own output.
                    hidden = added
                else:
                    hidden = last if trace.states is output else layer.joined(hidden, added)
                trace.states.append(hidden)
                if with_inputs:
                    trace.inputs.append(calls[first].input)
                if post_norm:
                    trace.outputs.append(calls[final].output)
                for number, norm in enumerate(trace.sublayer.norms_across_heads):
                    x = calls[norm].input
                    trace.head_energy[number] += (
                        (x * relative_scale(x) * batch.present[..., None]).square().sum((0, 1)).double()
                    )
        for trace in traces:
            trace.head_energy[:] = [total / total.mean() for total in map(calibration.total, trace.head_energy)]
        return cls(index, traces, output)

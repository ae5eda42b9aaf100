"""Round a whole model, one layer at a time. Each is kept once it is done, so a kill loses only the one in hand."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor

from composer_ext.calibration.activations import ActivationCache
from composer_ext.calibration.layerwise import LayerArguments, first_states
from composer_ext.calibration.text import Calibration
from composer_ext.calibration.trace import Trace
from composer_ext.models.decoder import DecoderModules, Layer
from composer_ext.parallel import collectives
from composer_ext.progress import reporting
from composer_ext.quantization.gptq import Inputs
from composer_ext.quantization.layer import LayerRounding, moments
from composer_ext.resumable.tensor_store import TensorStore
from composer_ext.tensors import heap, pages
from composer_ext.tensors.grids import Grid, Rounded

_HEAD = "head"
_TIED_DAMPING = 0.3  # What one column makes up for another is noise to the embedding.


class RoundedWeights:
    """A model's weights on their `grids`, by name. Those that `calibrate` has not seen go to their nearest values."""

    def __init__(self, model: Any, grids: Mapping[str, Grid], store: TensorStore) -> None:
        self.model, self.grids, self._store = model, grids, store
        self._entry_of: dict[str, str] = {}

    def __getitem__(self, name: str) -> Rounded:
        if name in self._entry_of:
            return Rounded(*(self._store.tensor(self._entry_of[name], f"{name}/{part}") for part in Rounded._fields))
        weight = self.model.get_parameter(name).detach()
        rounded = self.grids[name].round(weight)
        pages.release(weight)
        return rounded

    @torch.no_grad()
    def calibrate(self, calibration: Calibration) -> None:
        """All ranks must call this. Only rank 0 can read the results."""
        source = DecoderModules(self.model)
        states, arguments = first_states(source, calibration), LayerArguments(source, calibration)
        own_arguments = arguments.branch()
        self._round_head(source, states, arguments.branch(), calibration)
        own_states = self._first_states(source, calibration)
        with init_empty_weights():
            empty = DecoderModules(type(self.model)(copy.deepcopy(self.model.config)).eval())
        for index in reporting("quantising", range(len(source.layers))):
            trace = Trace.of(source, index, states, arguments[index], calibration, with_inputs=True)
            prefix = f"{source.family.layers}.{index}."
            grids = {name.removeprefix(prefix): grid for name, grid in self.grids.items() if name.startswith(prefix)}
            layer = _copy_of(source.layers[index], empty.layers[index], source)
            rounding = LayerRounding(layer, grids, own_arguments[index], calibration)
            is_done = self._has(f"layer-{index}")
            for name in grids if is_done else ():
                self._entry_of[prefix + name] = f"layer-{index}"
                rounding.take(name, self._shared(prefix + name))
            states, own_states = trace.output, rounding.run(own_states, trace)
            if not is_done:
                self._keep(f"layer-{index}", {prefix + name: each for name, each in rounding.rounded.items()})
            del trace, layer, rounding
            heap.trim_unless_spare()

    def _round_head(
        self, source: DecoderModules, states: ActivationCache, arguments: LayerArguments, calibration: Calibration
    ) -> None:
        """It comes first, since it may be the embedding too, whose errors the layers then make up for."""
        name = _name_of(self.model, source.head.weight)
        if name not in self.grids or not self.grids[name].is_coarse:
            return
        if not self._has(_HEAD):
            for index in reporting("running the source", range(len(source.layers))):
                states = calibration.hold(map(source.layers[index].run, states, arguments[index]))
            batches = zip(states, calibration.on_this_rank(source.device), strict=True)
            inputs = (source.final_norm(hidden) * batch.present[..., None] for hidden, batch in batches)
            gram, _ = moments(((x, x[..., :0]) for x in inputs), calibration)
            known = Inputs(gram, _TIED_DAMPING) if source.is_tied else Inputs(gram)
            self._keep(_HEAD, {name: known.round(source.head.weight.to(source.device), self.grids[name])})
        self._entry_of[name] = _HEAD

    def _first_states(self, source: DecoderModules, calibration: Calibration) -> ActivationCache:
        """Return those of the rounded embedding."""
        table, name = source.embedding.weight, _name_of(self.model, source.embedding.weight)
        if name not in self.grids or not self.grids[name].is_coarse:
            return first_states(source, calibration)
        stored, (codes, scales) = table.data, self._shared(name)
        ids = torch.cat([batch.ids.flatten() for batch in calibration.batches]).unique()
        table.data = torch.empty_like(stored)  # Only the rows that are written take memory.
        table.data[ids] = Rounded(codes[ids], scales[ids]).values().to(stored)
        try:
            return first_states(source, calibration)
        finally:
            table.data = stored

    def _has(self, entry: str) -> bool:
        return collectives.on_first_rank(lambda: entry in self._store)

    def _shared(self, name: str) -> Rounded:
        return collectives.on_first_rank(lambda: self[name])

    def _keep(self, entry: str, rounded: Mapping[str, Rounded]) -> None:
        tensors = {f"{name}/{part}": each for name, own in rounded.items() for part, each in own._asdict().items()}
        collectives.on_first_rank(lambda: self._store.__setitem__(entry, tensors))
        self._entry_of.update(dict.fromkeys(rounded, entry))


def _name_of(model: Any, weight: Tensor) -> str:
    return next(name for name, other in model.named_parameters() if other is weight)


def _copy_of(layer: Layer, empty: Layer, source: DecoderModules) -> Layer:
    module, parameters = copy.deepcopy(empty.module).requires_grad_(False), dict(layer.module.named_parameters())
    weights = {
        name: weight.to(source.device, source.dtype if name in parameters else weight.dtype, copy=True)
        for name, weight in layer.module.state_dict().items()
    }
    module.load_state_dict(weights, assign=True)
    pages.release(*parameters.values())
    return Layer(module.to(source.device), source.architecture)

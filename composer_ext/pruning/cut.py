"""The smaller model: a stock transformers class holding slices of the source's weights."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedModel

from composer_ext import stack
from composer_ext.models import hub, wrappers
from composer_ext.models.decoder import DecoderModules, Layer, OutputHead
from composer_ext.pruning import slices
from composer_ext.pruning.selection import Selection, Units
from composer_ext.pruning.slices import Producer
from composer_ext.tensors.streaming import LazyTensor


def cut(model: PreTrainedModel, selection: Selection, values: Units | None = None) -> PreTrainedModel:
    """Return a new model with the selected units, and gate `values` folded into its weights."""
    return Cut(DecoderModules(model), selection, values).build()


class Cut:
    """It makes each weight when that is asked for, so it need never be whole in memory."""

    def __init__(self, source: DecoderModules, selection: Selection, values: Units | None = None) -> None:
        self.source, self.selection = source, selection
        self.shape = selection.shape(source.shape)
        self.refitted: dict[str, Producer] = {}  # By name. They take the place of the slices.
        self._gates = selection.gates(source.shape, values)
        self.empty = DecoderModules(self._empty_model())

    def _empty_model(self) -> PreTrainedModel:
        config = hub.with_layers(self.source.model.config, self.selection.layers.tolist())
        setattr(config, stack.DTYPE, self.source.dtype)
        for key, size in self.source.architecture.resized(self.shape).config_values().items():
            setattr(config.get_text_config(), key, size)
        with init_empty_weights():
            model = type(self.source.model)(config)
        model.tie_weights()
        model.generation_config = copy.deepcopy(self.source.model.generation_config)
        return model.eval()

    def weights(self, dtype: torch.dtype) -> dict[str, LazyTensor]:
        """A tied weight has its first name only. One outside the decoder is the source's, and is never rounded."""
        source, model = self.source.model, self.empty.model
        stored = {**dict(source.named_parameters()), **dict(source.named_buffers())}
        producers = {name: slices.whole(weight) for name, weight in stored.items()}
        producers.update(slices.end_producers(self.source, self.selection, self._gates))
        for position in range(len(self.selection.layers)):
            own = self._layer_producers(position)
            producers.update({f"{self.source.family.layers}.{position}.{name}": each for name, each in own.items()})
        producers.update(self.refitted)
        dtypes = {name: dtype for name, _ in model.named_parameters()}
        dtypes.update({name: torch.promote_types(stored[name].dtype, dtype) for name in wrappers.tower_weights(model)})
        saved = model.state_dict()
        dtypes.update({name: buffer.dtype for name, buffer in model.named_buffers() if name in saved})
        return {
            name: LazyTensor(tuple(saved[name].shape), own, partial(producers[name], own))
            for name, own in dtypes.items()
        }

    def _layer_producers(self, position: int) -> dict[str, Producer]:
        return slices.layer_producers(self.source, self.selection, self._gates, position, self.empty.layers[position])

    def build(self) -> PreTrainedModel:
        """Return the whole model, where the source computes."""
        model = self._empty_model()
        weights = {name: weight.produce() for name, weight in self.weights(self.source.dtype).items()}
        model.load_state_dict(weights, strict=False, assign=True)
        model.tie_weights()
        return model.to(self.source.device).train(self.source.model.training)

    def layer(self, position: int) -> Layer:
        """Return one layer as it is sliced, where the source computes."""
        producers = self._layer_producers(position)
        return Layer(self._filled(self.empty.layers[position].module, producers, ""), self.empty.architecture)

    def output_head(self) -> OutputHead:
        """The same for the final norm and the head."""
        producers, empty = slices.end_producers(self.source, self.selection, self._gates), self.empty
        norm, head = (self._filled(end, producers, f"{empty.path_of(end)}.") for end in (empty.final_norm, empty.head))
        return OutputHead(norm, head, empty.output_head.transform)

    def _filled(self, empty: nn.Module, producers: Mapping[str, Producer], prefix: str) -> Any:
        module, source = copy.deepcopy(empty).requires_grad_(False), self.source
        dtypes = {
            name: source.dtype if isinstance(each, nn.Parameter) else each.dtype
            for name, each in module.state_dict(keep_vars=True).items()
        }
        weights: dict[str, Tensor] = {
            name: producers[prefix + name](own).to(source.device) for name, own in dtypes.items()
        }
        module.load_state_dict(weights, strict=True, assign=True)
        return module.to(source.device)

"""A model's modules, found by their role."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from composer_ext import stack
from composer_ext.models.architecture import Architecture
from composer_ext.models.families import Family


@dataclass(frozen=True)
class Layer:
    module: nn.Module
    attention_norm: nn.Module
    attention: nn.Module
    attention_in: list[nn.Linear]
    attention_out: nn.Linear
    mlp_norm: nn.Module
    mlp: nn.Module
    mlp_in: list[nn.Linear]
    mlp_out: nn.Linear

    @classmethod
    def of(cls, module: nn.Module, family: Family) -> "Layer":
        def linear(path: str) -> nn.Linear:
            found = module.get_submodule(path)
            assert isinstance(found, nn.Linear), path
            return found

        return cls(
            module,
            module.get_submodule(family.attention_norm),
            module.get_submodule(family.attention_out.rpartition(".")[0]),
            [linear(path) for path in family.attention_in],
            linear(family.attention_out),
            module.get_submodule(family.mlp_norm),
            module.get_submodule(family.mlp_out.rpartition(".")[0]),
            [linear(path) for path in family.mlp_in],
            linear(family.mlp_out),
        )

    def run(self, hidden: Tensor, arguments: Mapping[int, Mapping[str, Any]]) -> Tensor:
        """`arguments` are this layer's from `layer_arguments`."""
        return stack.hidden_states(self.module(hidden, **arguments[hidden.shape[1]]))


class Parts:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.architecture = Architecture.of(model.config.to_dict())
        self.family, self.shape = self.architecture.family, self.architecture.shape
        self.embedding: nn.Embedding = model.get_submodule(self.family.embedding)
        self.layers = [Layer.of(layer, self.family) for layer in model.get_submodule(self.family.layers)]
        self.final_norm: nn.Module = model.get_submodule(self.family.final_norm)
        self.head: nn.Linear = model.get_output_embeddings()

    @property
    def norms(self) -> list[nn.Module]:
        """The norms that read the residual stream."""
        return [norm for layer in self.layers for norm in (layer.attention_norm, layer.mlp_norm)] + [self.final_norm]

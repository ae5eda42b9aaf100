"""A model's modules, found by their role."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from composer_ext import stack
from composer_ext.models.architecture import Architecture
from composer_ext.models.experts import MoE
from composer_ext.models.logits import Transform
from composer_ext.models.placement import placement_of


class Layer:
    """A norm that the family lacks is None. A `mixture` of experts has no `mlp_in` and no `mlp_out`."""

    def __init__(self, module: nn.Module, architecture: Architecture) -> None:
        family = architecture.family

        def find(path: str | None) -> Any:
            return None if path is None else module.get_submodule(path)

        self.module = module
        self.attention_norm: nn.Module | None = find(family.attention_norm)
        self.attention: Any = find(family.attention_out.rpartition(".")[0])
        self.attention_in: list[nn.Linear] = [find(path) for path in family.attention_in]
        self.attention_out: nn.Linear = find(family.attention_out)
        self.attention_post_norm: nn.Module | None = find(family.attention_post_norm)
        self.norms_across_heads: list[Any] = []
        if family.head_norms == "across":
            self.norms_across_heads = [self.attention.q_norm, self.attention.k_norm]

        self.mixture = MoE(module, architecture) if family.experts else None
        self.mlp_norm: nn.Module | None = find(family.mlp_norm)
        self.mlp: nn.Module = find(self.mixture.path if self.mixture else family.mlp_out.rpartition(".")[0])
        self.mlp_in: list[nn.Linear] = [] if self.mixture else [find(path) for path in family.mlp_in]
        self.mlp_out: Any = None if self.mixture else find(family.mlp_out)
        self.mlp_post_norm: nn.Module | None = find(family.mlp_post_norm)

        self.norms: list[nn.Module] = [find(path) for path in sorted(family.norms)]
        self.post_norms = [norm for norm in (self.attention_post_norm, self.mlp_post_norm) if norm is not None]
        self.parallel = bool(architecture.value_of(family.parallel))
        self.residual_scale = float(architecture.value_of(family.residual_scale))

    @property
    def attention_end(self) -> nn.Module:
        """The module whose output joins the residual stream."""
        return self.attention_post_norm or self.attention_out

    @property
    def mlp_end(self) -> nn.Module:
        return self.mlp_post_norm or self.mlp_out or self.mlp

    def joined(self, stream: Tensor, output: Tensor) -> Tensor:
        """Add the output of one of those two to the stream."""
        return stream + output if self.residual_scale == 1 else stream + output * self.residual_scale

    def run(self, hidden: Tensor, arguments: Mapping[int, Mapping[str, Any]]) -> Tensor:
        """`arguments` are this layer's from `layer_arguments`."""
        return stack.hidden_states(self.module(hidden, **arguments[hidden.shape[1]]))


class OutputHead(NamedTuple):
    """What turns the last residual stream into logits."""

    final_norm: Any
    head: nn.Linear
    transform: Transform


class DecoderModules:
    """Its modules compute on `device`, in `dtype`. Between their calls, their weights may be elsewhere."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.architecture = Architecture.of(model.config.to_dict())
        self.family, self.shape = self.architecture.family, self.architecture.shape
        self.embedding: nn.Embedding = model.get_submodule(self.family.embedding)
        self.layers = [Layer(layer, self.architecture) for layer in model.get_submodule(self.family.layers)]
        self.final_norm: nn.Module = model.get_submodule(self.family.final_norm)
        self.head: nn.Linear = model.get_output_embeddings()

    def path_of(self, module: nn.Module) -> str:
        return next(path for path, other in self.model.named_modules() if other is module)

    @property
    def device(self) -> torch.device:
        return placement_of(self.model).device

    @property
    def dtype(self) -> torch.dtype:
        return placement_of(self.model).dtype

    @property
    def is_tied(self) -> bool:
        return self.head.weight is self.embedding.weight

    @property
    def ends(self) -> OutputHead:
        return OutputHead(self.final_norm, self.head, Transform.of(self.model.config))

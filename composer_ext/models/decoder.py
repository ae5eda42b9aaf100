"""The modules of a model's decoder, found by their role."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from composer_ext import stack
from composer_ext.models import family as families
from composer_ext.models import survey
from composer_ext.models.architecture import Architecture
from composer_ext.models.experts import MoE
from composer_ext.models.logits import Transform
from composer_ext.models.placement import placement_of


class Arguments(NamedTuple):
    """What a model passes to a layer besides the hidden states."""

    positional: tuple[Any, ...]
    named: Mapping[str, Any]


class Sublayer:
    """The modules of one of a family's `sublayers`. A norm that it lacks is None. Experts have no `output`."""

    def __init__(self, layer: nn.Module, entry: families.Sublayer, architecture: Architecture) -> None:
        self.entry = entry
        self.moe = MoE(layer, architecture) if isinstance(entry, families.Experts) else None
        self.module: Any = self.moe.module if self.moe else layer.get_submodule(entry.path)
        self.inputs: list[Any] = [] if self.moe else [self.module.get_submodule(name) for name in entry.inputs]
        self.output: Any = None if self.moe else self.module.get_submodule(entry.output)
        self.width = survey.matrix(self.output).shape[1] if type(entry) is families.MLP else None
        self.norm = layer.get_submodule(entry.norm) if entry.norm else None
        self.post_norm = layer.get_submodule(entry.post_norm) if entry.post_norm else None
        self.parallel = bool(architecture.value_of(entry.parallel))
        # The axis that the columns of its `output` belong to.
        self.axis = {families.Attention: "heads", families.MLP: "neurons"}.get(type(entry))
        is_across = isinstance(entry, families.Attention) and entry.head_norms == "across"
        self.norms_across_heads: list[Any] = [self.module.q_norm, self.module.k_norm] if is_across else []

    @property
    def is_feed_forward(self) -> bool:
        """Its module then takes the hidden states alone, and can run outside its layer."""
        return isinstance(self.entry, families.MLP) and bool(self.entry.norm or self.entry.post_norm)

    @property
    def end(self) -> nn.Module:
        """The module whose output is added to the hidden states."""
        return self.post_norm or self.output or self.module


class Layer:
    def __init__(self, module: nn.Module, architecture: Architecture) -> None:
        family, children = architecture.family, dict(module.named_modules())
        entries = survey.sublayers_of(module, family)
        self.module = module
        self.sublayers = [Sublayer(module, entry, architecture) for entry in entries]
        paths = {path for entry in entries for path in (entry.norm, entry.post_norm) if path}
        self.norms: list[nn.Module] = [children[path] for path in sorted(paths)]  # Of the hidden states.
        self.residual_scale = float(architecture.value_of(family.residual_scale))
        self.last_norm = children.get("post_per_layer_input_norm")  # Its output is added too, in Gemma 4.
        self.scale_name = family.layer_scale
        self.does_more = family.is_opaque or family.layer_scale is not None  # Than add its sublayers' outputs.

    @property
    def scale(self) -> Tensor | float:
        """What its output is multiplied by, even if its sublayers add nothing."""
        return self.module.get_buffer(self.scale_name) if self.scale_name else 1.0

    def joined(self, hidden: Tensor, output: Tensor) -> Tensor:
        """Add the output of a sublayer's `end` to the hidden states."""
        return hidden + output if self.residual_scale == 1 else hidden + output * self.residual_scale

    def run(self, hidden: Tensor, arguments: Arguments) -> Tensor:
        """`arguments` are those of this layer and this batch, from `LayerArguments`."""
        return stack.hidden_states(self.module(hidden, *arguments.positional, **arguments.named))


class OutputHead(NamedTuple):
    """What turns the last hidden states into logits."""

    final_norm: Any
    head: nn.Linear
    transform: Transform


class DecoderModules:
    """Its modules compute on `device`, in `dtype`. Between their calls, their weights may be elsewhere."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.architecture = Architecture.of(model.config.to_dict(), model)
        self.family, self.shape = self.architecture.family, self.architecture.shape
        self.embedding: nn.Embedding = model.get_submodule(self.family.embedding)
        self.layers = [Layer(layer, self.architecture) for layer in model.get_submodule(self.family.layers)]
        self.final_norm: nn.Module = (
            model.get_submodule(self.family.final_norm) if self.family.final_norm else nn.Identity()
        )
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
    def output_head(self) -> OutputHead:
        return OutputHead(self.final_norm, self.head, Transform.of(self.model.config))

"""A stock causal model as Composer trains it, with or without a teacher."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from composer.models import HuggingFaceModel
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torchmetrics import Metric
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from composer_ext.errors import ConfigError
from composer_ext.memory.head import at_head, logits_of
from composer_ext.memory.loss import IGNORE, Logits, token_loss
from composer_ext.recipes.runtime import Runtime, blocks_of

Batch = Mapping[str, Any]


class LanguageCrossEntropy(Metric):
    """llm-foundry's metric of this name, fed with sums in place of logits."""

    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros(()), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros((), dtype=torch.long), dist_reduce_fx="sum")

    def update(self, total: Tensor, count: Tensor) -> None:
        self.total += total
        self.count += count

    def compute(self) -> Tensor:
        return self.total / self.count


@dataclass(frozen=True)
class Teacher:
    """Not a module, so that the model in it is neither saved, nor optimized, nor put in training mode."""

    model: PreTrainedModel
    weight: float
    hidden_weight: float = 0.0
    channels: Tensor | None = None  # Those of its hidden channels that the student kept, if not all.


def summed_losses(model: Any, batch: Batch, teacher: Teacher | None = None) -> Tensor:
    """Return the training loss and the cross-entropy, each summed over the batch, and the number of tokens."""
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask") if key in batch}
    labels = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE).flatten()
    labelled = labels != IGNORE
    with torch.no_grad():
        taught = logits_of(teacher.model, inputs) if teacher else None

    def losses(logits: Logits) -> Tensor:
        total, cross_entropy = token_loss(logits, labels, taught, teacher.weight if teacher else 0.0)
        if teacher and taught and teacher.hidden_weight:
            if logits.weight is None or taught.weight is None:
                raise ConfigError(
                    "distill.hidden_weight: a model that alters its logits cannot be matched. Set it to 0."
                )
            wanted = (taught.hidden if teacher.channels is None else taught.hidden[:, teacher.channels]).float()
            distance = (logits.hidden - wanted).square().sum(1) / wanted.square().sum(1).clamp_min(1e-12)
            total = total + teacher.hidden_weight * (distance * labelled).sum()
        return torch.stack([total, cross_entropy, labelled.sum()])

    return at_head(model, inputs, losses)


class CausalLM(HuggingFaceModel):
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        runtime: Runtime,
        teacher: Teacher | None = None,
        other_metrics: tuple[Metric, ...] = (),
    ) -> None:
        super().__init__(model, tokenizer, shift_labels=True, eval_metrics=[LanguageCrossEntropy(), *other_metrics])
        self.runtime, self.teacher = runtime, teacher
        blocks = set(blocks_of(model))
        model.fsdp_wrap_fn = model.activation_checkpointing_fn = blocks.__contains__

    def checkpoint_activations(self) -> None:
        for block in blocks_of(self.model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def forward(self, batch: Batch) -> Any:
        with self.runtime.autocast():
            if "mode" in batch:  # An in-context learning task, which scores the logits itself.
                return super().forward(batch)
            return summed_losses(self.model, batch, self.teacher if self.training else None)

    def loss(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        total, cross_entropy = outputs[:2] / outputs[2].detach().clamp_min(1)
        return {"total": total.clone(), "cross_entropy": cross_entropy.detach()}

    def eval_forward(self, batch: Batch, outputs: Any = None) -> Any:
        return super().eval_forward(batch, outputs) if "mode" in batch else self.forward(batch)

    def update_metric(self, batch: Batch, outputs: Any, metric: Metric) -> dict[str, Any]:
        if "mode" in batch:
            return super().update_metric(batch, outputs, metric)
        metric.update(outputs[1], outputs[2].long())
        return {}

    def get_metadata(self) -> dict[str, Any]:
        """Describe the model for `export`, with the tokenizer's files unparsed. Composer parses them, and its sharded
        format then stores each vocabulary entry as an object of its own."""
        model: Any = getattr(self.model, "_fsdp_wrapped_module", self.model)
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            model.generation_config.to_json_file(Path(folder) / "generation_config.json")
            files = [(path.name, path.read_bytes()) for path in sorted(Path(folder).iterdir())]
        name = f"{type(model).__module__}.{type(model).__name__}"
        config = {"file_extension": ".json", "content": json.loads(model.config.to_json_string()), "class": name}
        return {"model": {"config": config}, "tokenizer": {}, "files": files}

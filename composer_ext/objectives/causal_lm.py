"""A stock causal model as Composer trains it, with or without a teacher."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from composer.models import HuggingFaceModel
from torch import Tensor, nn
from torchmetrics import Metric
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from composer_ext.errors import ConfigError
from composer_ext.export.model import companion_files
from composer_ext.memory.compiling import is_compiled
from composer_ext.memory.head import at_head, logits_of
from composer_ext.memory.loss import Logits, log_probabilities, token_loss
from composer_ext.models import balancing, hub, lora
from composer_ext.models.labels import IGNORE, next_tokens
from composer_ext.models.packed_attention import packed_inputs
from composer_ext.parallel import compat
from composer_ext.parallel.runtime import Runtime
from composer_ext.stack import configs

Batch = Mapping[str, Any]
_REPEAT_WEIGHT = 8.0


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

    model: PreTrainedModel | Callable[[Batch], Logits]  # Or what gives the logits in its place.
    weight: float
    hidden_weight: float = 0.0
    temperature: float = 1.0
    untaught: Tensor | None = None  # Tokens that it does not know. Where one comes next, the label counts alone.
    split_pairs: Tensor | None = None  # The `pair_keys` of tokens that it has only met as one. So too around these.
    channels: Tensor | None = None  # Those of its hidden channels that the student kept, if not all.
    hidden_scale: float = 1.0  # What the cut multiplied those by.

    @torch.no_grad()
    def logits(self, batch: Batch) -> Logits:
        model = self.model
        return logits_of(model, inputs_of(model, batch)) if isinstance(model, nn.Module) else model(batch)

    def divided(self, batch: Batch) -> Batch:
        """Add the flattened positions that have each kind of loss, if there can be several.

        The `taught` have the usual one, the `untaught` the label alone, and the student's `own` the teacher alone.
        Those `avoiding` a token add its `unlikelihood`, which takes the teacher's place if the student wrote it. On a
        GPU, the host would wait for these. So a training batch gets them before it is moved there.
        """
        if "taught" in batch or (self.untaught is None and self.split_pairs is None and "is_own" not in batch):
            return batch
        labels, kinds = next_tokens(batch["labels"]), {}
        labelled, alone = labels != IGNORE, torch.zeros_like(labels, dtype=torch.bool)
        if "is_own" in batch:
            own, avoiding = batch["is_own"].flatten().roll(-1), next_tokens(batch["avoided"]) != IGNORE
            kinds, labelled = {"own": own & ~avoiding, "avoiding": avoiding}, labelled & ~own
        if self.untaught is not None:
            alone |= torch.isin(labels, self.untaught.to(labels.device))
        if self.split_pairs is not None:
            pairs = pair_keys(batch["input_ids"].flatten(), labels)
            splits = torch.isin(pairs, self.split_pairs.to(labels.device)) & labelled
            alone |= splits | splits.roll(-1) | splits.roll(1)
        kinds |= {"taught": labelled & ~alone, "untaught": labelled & alone}
        return {**batch, **{kind: mask.nonzero()[:, 0] for kind, mask in kinds.items()}}


def pair_keys(first: Tensor, second: Tensor) -> Tensor:
    return (first << 32) + second


def inputs_of(model: Any, batch: Batch) -> dict[str, Any]:
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask") if key in batch}
    inputs.update(balancing.without_stock_term(model.config.get_text_config()))
    return {**inputs, **packed_inputs(model, batch)} if "by_example" in batch else inputs


def summed_losses(model: Any, batch: Batch, teacher: Teacher | None = None, balancing_weight: float = 0.0) -> Tensor:
    """Return the training loss and the cross-entropy, each summed over the batch, and the number of tokens.

    They are one tensor, since `at_head` passes it through the model in place of the logits.
    """
    batch = batch if teacher is None else teacher.divided(batch)
    inputs, labels = inputs_of(model, batch), next_tokens(batch["labels"])
    labelled = labels != IGNORE
    teacher_logits = None if teacher is None else teacher.logits(batch)

    def losses(logits: Logits) -> Tensor:
        weight, temperature = (teacher.weight, teacher.temperature) if teacher else (0.0, 1.0)
        compiled, total = is_compiled(model) and model.training, logits.hidden.new_zeros((), dtype=torch.float32)
        cross_entropy = total
        kinds = [(batch.get("taught", batch.get("predicting")), teacher_logits, weight)]
        kinds += [(batch["untaught"], None, 0.0)] if len(batch.get("untaught", ())) else []
        kinds += [(batch["own"], teacher_logits, 1.0)] if "own" in batch else []
        for rows, taught, share in kinds:
            loss, plain = token_loss(logits, labels, taught, share, rows, temperature, compiled)
            total, cross_entropy = total + loss, cross_entropy + plain
        if len(batch.get("avoiding", ())):
            log_p = log_probabilities(logits, next_tokens(batch["avoided"]), batch["avoiding"])[batch["avoiding"]]
            total = total + _REPEAT_WEIGHT * unlikelihood(log_p)
        if teacher is not None and teacher_logits is not None and teacher.hidden_weight:
            distances = _hidden_distances(logits, teacher_logits, teacher.channels, teacher.hidden_scale)
            total = total + teacher.hidden_weight * (distances * labelled).sum()
        return torch.stack([total, cross_entropy, labelled.sum()])

    if not balancing_weight:
        return at_head(model, inputs, losses)
    with balancing.recording_routers(model) as router_logits:
        sums = at_head(model, inputs, losses)
    members = _members(batch)
    imbalance = balancing.imbalance(router_logits, balancing.experts_per_token(model.config.get_text_config()), members)
    term = balancing_weight * (imbalance * (members & labelled).sum(1)).sum()
    return sums + F.pad(term[None], (0, 2))


def unlikelihood(log_p: Tensor) -> Tensor:
    """The loss that makes tokens less likely (Welleck et al., arXiv 1908.04319). It is finite for a certain one too."""
    return -torch.log1p(-(1 - 1e-5) * log_p.exp()).sum()


def _members(batch: Batch) -> Tensor:
    """Mark the tokens of each sequence, without its padding, as [sequences, all tokens]."""
    rows, width = batch["input_ids"].shape
    device = batch["input_ids"].device
    lengths = batch["lengths"] if "lengths" in batch else torch.full((rows, 1), width, device=device)
    ends = (lengths.cumsum(1) + width * torch.arange(rows, device=device)[:, None]).view(-1, 1)
    positions = torch.arange(rows * width, device=device)
    members = (positions < ends) & (positions >= ends - lengths.view(-1, 1))
    return members & batch["attention_mask"].flatten().bool() if "attention_mask" in batch else members


def _hidden_distances(student: Logits, teacher: Logits, channels: Tensor | None, scale: float) -> Tensor:
    """Return each token's squared error in the last hidden state, relative to the size of the teacher's."""
    has_only_whole_logits = student.weight is None or teacher.weight is None
    if has_only_whole_logits:
        raise ConfigError("distill.hidden_weight: this model's last hidden states cannot be read. Set it to 0.")
    wanted = (teacher.hidden if channels is None else teacher.hidden[:, channels]).float() * scale
    return (student.hidden - wanted).square().sum(1) / wanted.square().sum(1).clamp_min(1e-12)


def _is_task(batch: Batch) -> bool:
    """Whether the batch is from an in-context learning task, which scores the logits itself."""
    return "mode" in batch


class CausalLM(HuggingFaceModel):
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        runtime: Runtime,
        teacher: Teacher | None = None,
        with_tasks: bool = False,
    ) -> None:
        other_metrics = _task_metrics() if with_tasks else []
        # Given the tokenizer, Composer would look for `vocab_size` in a wrapper's own config.
        super().__init__(model, None, shift_labels=True, eval_metrics=[LanguageCrossEntropy(), *other_metrics])
        self.tokenizer = tokenizer
        self.runtime, self.teacher = runtime, teacher
        self.balancing_weight = balancing.coefficient(model.config.get_text_config())
        blocks = set(hub.blocks_of(model))
        model.fsdp_wrap_fn = model.activation_checkpointing_fn = blocks.__contains__

    def forward(self, batch: Batch) -> Any:
        with self.runtime.autocast():
            if _is_task(batch):
                return super().forward(batch)
            if not self.training and "with_teacher" not in batch:
                return summed_losses(self.model, batch)
            return summed_losses(self.model, batch, self.teacher, self.balancing_weight)

    def loss(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        total, cross_entropy, tokens = outputs
        tokens = tokens.detach().clamp_min(1)
        return {"total": total / tokens, "cross_entropy": cross_entropy.detach() / tokens}

    def eval_forward(self, batch: Batch, outputs: Any = None) -> Any:
        return super().eval_forward(batch, outputs) if _is_task(batch) else self.forward(batch)

    def update_metric(self, batch: Batch, outputs: Any, metric: Metric) -> dict[str, Any]:
        if _is_task(batch):
            return super().update_metric(batch, outputs, metric)
        _, cross_entropy, tokens = outputs
        metric.update(cross_entropy, tokens.long())
        return {}

    def get_metadata(self) -> dict[str, Any]:
        return metadata_of(self.model, self.tokenizer)


def metadata_of(model: Any, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """Describe a model for `export`, with the tokenizer's files unparsed. Composer parses them, and its sharded format
    then stores each vocabulary entry as an object of its own."""
    model = compat.unwrapped(model)
    files = list(companion_files(model, tokenizer).items())
    name = f"{type(model).__module__}.{type(model).__name__}"
    config = {"file_extension": ".json", "content": configs.as_dict(model.config), "class": name}
    adapters = lora.describe(model)
    lora_settings = None if adapters is None else json.dumps(adapters)
    described = {"model": {"config": config}, "tokenizer": {}, "files": files, "lora": lora_settings}
    return {**described, "base": model.base_fingerprint} if hasattr(model, "base_fingerprint") else described


def _task_metrics() -> list[Metric]:
    from llmfoundry.metrics import DEFAULT_CAUSAL_LM_EVAL_METRICS
    from llmfoundry.utils.builders import build_metric

    metrics = (build_metric(name, {}) for name in DEFAULT_CAUSAL_LM_EVAL_METRICS)
    return [metric for metric in metrics if type(metric).__name__.startswith("InContextLearning")]

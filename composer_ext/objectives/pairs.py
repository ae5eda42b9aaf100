"""Pairs of a real answer and a generated one, and the model that trains on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from composer_ext.config.schema import Spin
from composer_ext.data.batching import microbatches
from composer_ext.data.tokenizing.examples import Example
from composer_ext.data.tokenizing.samples import Samples
from composer_ext.memory.head import at_head
from composer_ext.memory.loss import log_probabilities
from composer_ext.models.labels import IGNORE, next_tokens
from composer_ext.objectives.causal_lm import Batch, CausalLM, inputs_of
from composer_ext.objectives.preference import margins, pair_losses
from composer_ext.parallel.runtime import Runtime
from composer_ext.resumable.row_store import Row


class Pair(NamedTuple):
    real: Example
    generated: Example
    reference: Sequence[float] = (0, 0)  # The reference model's log-probabilities of both, once it has scored them.


@dataclass(frozen=True)
class Pairs:
    """A row names its example by `domain` and `index`. It gains `generated` tokens, then the reference model's scores.

    Those are under `opponent`. Until the rows have `generated` tokens, only `example` works.
    """

    rows: Sequence[Row]
    domains: Mapping[str, Samples]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> Pair:
        row = self.rows[number]
        prompt, real = self.example(number).last_turn()
        generated = np.array(row["generated"])
        return Pair(Example.of(prompt, real), Example.of(prompt, generated), row.get("opponent", (0, 0)))

    def example(self, number: int) -> Example:
        row = self.rows[number]
        return self.domains[row["domain"]][row["index"]]

    def scores(self) -> Tensor:
        """Return the reference model's scores, as [pairs, 2]."""
        return torch.tensor([row["opponent"] for row in self.rows])

    def answer_lengths(self) -> Tensor:
        """Return the tokens in each real and generated answer, as [pairs, 2]."""
        pairs = (self[number] for number in range(len(self)))
        return torch.tensor([[pair.real.is_answer.sum(), pair.generated.is_answer.sum()] for pair in pairs])


def pair_length(pair: Pair) -> int:
    return max(len(pair.real.ids), len(pair.generated.ids))


def collate_pairs(rows: Sequence[list[Pair]]) -> dict[str, Any]:
    """Each pair is two examples: real, then generated. With no pairs, return one that weighs nothing."""
    pairs = [pair for row in rows for pair in row]
    if not pairs:
        return {**microbatches.collate([[], []]), "reference": torch.zeros(1, 2)}
    examples = [example for pair in pairs for example in (pair.real, pair.generated)]
    batch = microbatches.collate([examples] if len(rows) < len(pairs) else [[example] for example in examples])
    return {**batch, "reference": torch.tensor([pair.reference for pair in pairs], dtype=torch.float32)}


def answer_scores(model: Any, batch: Batch) -> Tensor:
    """Return the summed log-probabilities of each pair's real and generated answer."""
    labels = next_tokens(batch["labels"])
    by_token = at_head(
        model, inputs_of(model, batch), lambda logits: log_probabilities(logits, labels, batch.get("predicting"))
    )
    return _by_pair(by_token.double(), batch).float()


def _by_pair(values: Tensor, batch: Batch) -> Tensor:
    """Add up a value for each prediction, to [pairs, 2]. A last token, which pads its example, predicts nothing."""
    by_example = values[batch["by_example"]] if "by_example" in batch else values.view_as(batch["input_ids"])
    return by_example.sum(1).view(-1, 2)


class Policy(CausalLM):
    """The model in training. It learns to prefer each real answer by more than the reference did."""

    def __init__(self, model: PreTrainedModel, tokenizer: Any, runtime: Runtime, settings: Spin) -> None:
        super().__init__(model, tokenizer, runtime)
        self.settings = settings

    def train(self, mode: bool = True) -> "Policy":
        """The reference model was scored without dropout, so the policy runs without it too."""
        super().train(mode)
        self.model.eval()
        return self

    def forward(self, batch: Batch) -> Tensor:
        with self.runtime.autocast():
            return answer_scores(self.model, batch)

    def loss(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        settings = self.settings
        real, generated = outputs.unbind(1)
        margin = margins(outputs, batch["reference"])
        real_tokens = _by_pair(next_tokens(batch["labels"]) != IGNORE, batch)[:, 0].clamp_min(1)
        cross_entropy = -real / real_tokens
        total = pair_losses(margin, settings.beta, settings.loss) + settings.supervised_weight * cross_entropy
        logged = {"margin": margin, "real": real, "generated": generated, "cross_entropy": cross_entropy}
        return {"total": total.mean(), **{name: value.detach().mean() for name, value in logged.items()}}

"""Pairs of a real answer and a generated one: making them, scoring them, and the model that trains on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from composer_ext.config.schema import Spin
from composer_ext.data import batching
from composer_ext.data.examples import Example
from composer_ext.data.loaders import IGNORE
from composer_ext.data.tokens import Samples
from composer_ext.memory.head import at_head
from composer_ext.memory.loss import log_probabilities
from composer_ext.recipes.model import Batch, CausalLM, next_tokens
from composer_ext.recipes.runtime import Runtime
from composer_ext.recipes.stage import Stage
from composer_ext.spin import generation
from composer_ext.spin.journal import Journal, Row
from composer_ext.spin.loss import margins, pair_losses


@dataclass(frozen=True)
class Pairs:
    """A row names its example by `domain` and `index`, and has the `generated` tokens and the `opponent`'s scores."""

    rows: Sequence[Row]
    domains: dict[str, Samples]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> tuple[Example, Example, list[float]]:
        row = self.rows[number]
        prompt, real = self.example(row).last_turn()
        return Example.of(prompt, real), Example.of(prompt, np.array(row["generated"])), row.get("opponent", [0, 0])

    def example(self, row: Row) -> Example:
        return self.domains[row["domain"]][row["index"]]


def pair_length(pair: tuple[Example, Example, Any]) -> int:
    return max(len(pair[0].ids), len(pair[1].ids))


def collate_pairs(rows: Sequence[list[Any]]) -> dict[str, Tensor]:
    """Lay each pair out as two rows. With no pairs, return one that weighs nothing."""
    pairs = [pair for (pair,) in rows]
    batch = batching.collate([[example] for pair in pairs for example in pair[:2]] or [[], []])
    return {**batch, "opponent": torch.tensor([pair[2] for pair in pairs] or [[0, 0]], dtype=torch.float32)}


def answer_scores(model: Any, batch: Batch) -> Tensor:
    """Return the summed log-probabilities of each pair's real and generated answer."""
    ids, labels = batch["input_ids"], next_tokens(batch)
    by_token = at_head(model, {"input_ids": ids}, lambda logits: log_probabilities(logits, labels))
    return by_token.view(-1, 2, ids.shape[1]).double().sum(2).float()


class Policy(CausalLM):
    def __init__(self, model: PreTrainedModel, tokenizer: Any, runtime: Runtime, settings: Spin) -> None:
        super().__init__(model, tokenizer, runtime)
        self.settings = settings

    def train(self, mode: bool = True) -> "Policy":
        """The opponent was scored without dropout, so the policy runs without it too."""
        super().train(mode)
        self.model.eval()
        return self

    def forward(self, batch: Batch) -> Tensor:
        with self.runtime.autocast():
            return answer_scores(self.model, batch)

    def loss(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        settings, margin = self.settings, margins(outputs, batch["opponent"])
        real_tokens = (batch["labels"][::2] != IGNORE).sum(1).clamp_min(1)
        cross_entropy = -outputs[:, 0] / real_tokens
        total = pair_losses(margin, settings.beta, settings.loss) + settings.supervised_weight * cross_entropy
        logged = {"margin": margin, "real": outputs[:, 0], "generated": outputs[:, 1], "cross_entropy": cross_entropy}
        return {"total": total.mean(), **{name: value.detach().mean() for name, value in logged.items()}}


class Opponent:
    """A model that only runs forward, whole on each rank, with the numbers that it would give while training."""

    def __init__(self, stage: Stage, settings: Spin, name: Any) -> None:
        self.stage, self.settings, self.name = stage, settings, name

    @property
    def model(self) -> PreTrainedModel:
        return self.stage.frozen(self.name, like_training=True)

    def answer(self, journal: Journal, asked: Pairs, seed: int, use_ready: bool) -> list[Row]:
        """Return each row of `asked` with its `generated` tokens. Those that its file has are taken if `use_ready`."""
        config, settings, tokenizer = self.stage.config, self.settings, self.stage.data.tokenizer
        examples = {number: asked.example(asked.rows[number]) for number in journal.missing(len(asked))}
        prompts = {number: example.last_turn()[0] for number, example in examples.items()}
        limits = {
            number: min(settings.max_new_tokens, config.max_seq_len - len(ids)) for number, ids in prompts.items()
        }
        stops = self.stage.data.closing_tokens

        def rows(numbers: list[int], answers: Sequence[list[int]]) -> list[Row]:
            return [
                {**asked.rows[number], "generated": ids, "cut_off": ids[-1] not in stops, "text": tokenizer.decode(ids)}
                for number, ids in zip(numbers, answers, strict=True)
            ]

        def generate(numbers: list[int]) -> list[Row]:
            with self.stage.runtime.autocast():
                answers = generation.generate(
                    self.model,
                    [prompts[number] for number in numbers],
                    [(config.seed, seed, number) for number in numbers],
                    [limits[number] for number in numbers],
                    stops,
                    settings.temperature,
                    settings.top_p,
                )
            return rows(numbers, answers)

        if ready := [number for number, example in examples.items() if use_ready and len(example.rejected)]:
            journal.fill(
                [ready],
                lambda numbers: rows(numbers, [examples[n].rejected.tolist() for n in numbers]),
                "Reading pairs",
            )
        batches: list[list[int]] = []
        for number in sorted(journal.missing(len(asked)), key=lambda number: -len(prompts[number])):
            # All rows of a batch run for as long as any may, which must not take the longest past max_seq_len.
            width = len(prompts[batches[-1][0]]) + limits[number] if batches else 0
            if (
                not 0 < width <= config.max_seq_len
                or (len(batches[-1]) + 1) * width > settings.generation_batch_size * config.max_seq_len
            ):
                batches.append([])
            batches[-1].append(number)
        journal.fill(batches, generate, "Generating answers")
        return [journal.rows[number] for number in range(len(asked))]

    @torch.no_grad()
    def score(self, journal: Journal, pairs: Pairs) -> Pairs:
        """Return the pairs with this model's log-probabilities as their `opponent`."""
        runtime = self.stage.runtime
        lengths = {number: pair_length(pairs[number]) for number in journal.missing(len(pairs))}
        numbers = sorted(lengths, key=lambda number: -lengths[number])
        layout = self.stage.data.layout(self.stage.plan.rows).divide([lengths[number] for number in numbers])

        def work(numbers: list[int]) -> list[Row]:
            batch = runtime.composer_device.batch_to_device(collate_pairs([[pairs[number]] for number in numbers]))
            with runtime.autocast():
                scores = answer_scores(self.model, batch).tolist()
            return [{**pairs.rows[number], "opponent": pair} for number, pair in zip(numbers, scores, strict=True)]

        journal.fill([[numbers[position] for (position,) in rows] for rows in layout], work, "Scoring pairs")
        return Pairs([journal.rows[number] for number in range(len(pairs))], pairs.domains)

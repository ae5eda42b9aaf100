"""The model that self-play trains against: it answers prompts, and scores pairs of answers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from composer_ext.config.schema import Spin
from composer_ext.generation import batching, sampler
from composer_ext.loading.data import Data
from composer_ext.loading.frozen import FrozenModels
from composer_ext.objectives.pairs import Pairs, answer_scores, collate_pairs, pair_length
from composer_ext.parallel.lockstep import in_lockstep
from composer_ext.planning.plan import Plan
from composer_ext.resumable.row_store import Row, RowStore


class ReferenceModel:
    """A model that only runs forward, with the numbers that it would give while training.

    Both methods keep their results in a store, by each row's number, and work only on the rows that it lacks.
    """

    def __init__(self, plan: Plan, data: Data, frozen: FrozenModels, settings: Spin, name: str | Path) -> None:
        self.plan, self.data, self.frozen, self.runtime = plan, data, frozen, frozen.runtime
        self.settings, self.name = settings, name
        self._lockstep = self._in_lockstep if plan.shards_reference else None

    @property
    def model(self) -> PreTrainedModel:
        """Loaded on first use, so not at all if the store is complete."""
        return self.frozen.load(self.name, self.frozen.like_training(self.plan.shards_reference))

    def _in_lockstep(self) -> AbstractContextManager[Any]:
        base_model, token = self.model.base_model, torch.zeros(1, 1, dtype=torch.long, device=self.runtime.device)

        def run_idly() -> None:
            with self.runtime.autocast():
                base_model(token, use_cache=False)

        return in_lockstep(base_model, run_idly)

    def answer(self, store: RowStore, asked: Pairs, round_number: int, use_rejected: bool) -> list[Row]:
        """Return each row of `asked` with its `generated` tokens.

        With `use_rejected`, an example's own `rejected` answer is taken where the data has one.
        """
        config, settings, data = self.plan.job.config, self.settings, self.data
        examples = {number: asked.example(number) for number in store.missing(len(asked))}
        prompts = {number: example.last_turn()[0] for number, example in examples.items()}
        limits = {
            number: min(settings.max_new_tokens, config.max_seq_len - len(ids)) for number, ids in prompts.items()
        }

        def rows_with(numbers: list[int], answers: Sequence[list[int]]) -> list[Row]:
            return [
                {
                    **asked.rows[number],
                    "generated": ids,
                    "cut_off": ids[-1] not in data.closing_tokens,
                    "text": data.tokenizer.decode(ids),
                }
                for number, ids in zip(numbers, answers, strict=True)
            ]

        def read_ready(numbers: list[int]) -> list[Row]:
            return rows_with(numbers, [examples[number].rejected.tolist() for number in numbers])

        def generate(numbers: list[int]) -> list[Row]:
            with self.runtime.autocast():
                answers = sampler.generate(
                    self.model,
                    prompts=[prompts[number] for number in numbers],
                    seeds=[(config.seed, round_number, number) for number in numbers],
                    limits=[limits[number] for number in numbers],
                    stops=data.closing_tokens,
                    temperature=settings.temperature,
                    top_p=settings.top_p,
                )
            return rows_with(numbers, answers)

        ready = [number for number, example in examples.items() if len(example.rejected)]
        if use_rejected and ready:
            store.fill([ready], read_ready, "Reading pairs")
        prompt_lengths = {number: len(prompts[number]) for number in store.missing(len(asked))}
        batches = batching.by_length(prompt_lengths, limits, config.max_seq_len, settings.generation_batch_size)
        store.fill(batches, generate, "Generating answers", self._lockstep)
        return [store.rows[number] for number in range(len(asked))]

    @torch.no_grad()
    def score(self, store: RowStore, pairs: Pairs) -> Pairs:
        """Return the pairs with this model's log-probabilities as their `opponent`."""
        lengths = {number: pair_length(pairs[number]) for number in store.missing(len(pairs))}
        longest_first = sorted(lengths, key=lambda number: -lengths[number])
        layout = self.data.layout(self.plan.microbatch_size)
        microbatches = layout.divide([lengths[number] for number in longest_first])
        batches = [[longest_first[position] for row in rows for position in row] for rows in microbatches]

        def score_batch(numbers: list[int]) -> list[Row]:
            own = [pairs[number] for number in numbers]
            batch = collate_pairs([own] if layout.packing else [[pair] for pair in own])
            with self.runtime.autocast():
                scores = answer_scores(self.model, self.runtime.composer_device.batch_to_device(batch)).tolist()
            return [{**pairs.rows[number], "opponent": both} for number, both in zip(numbers, scores, strict=True)]

        store.fill(batches, score_batch, "Scoring pairs", self._lockstep)
        return Pairs([store.rows[number] for number in range(len(pairs))], pairs.domains)

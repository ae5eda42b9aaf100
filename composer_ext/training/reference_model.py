"""The model that self-play trains against: it answers prompts, and scores pairs of answers."""

from pathlib import Path

import torch
from transformers import PreTrainedModel

from composer_ext.config.schema import Spin
from composer_ext.generation.answering import Answerer, Request
from composer_ext.loading.data import Data
from composer_ext.loading.frozen import FrozenModels
from composer_ext.objectives.pairs import Pairs, answer_scores, collate_pairs, pair_length
from composer_ext.parallel.lockstep import lockstep_of
from composer_ext.planning.plan import Plan
from composer_ext.resumable.row_store import Row, RowStore


class ReferenceModel:
    """A model that only runs forward, with the numbers that it would give while training.

    Both methods keep their results in a store, by each row's number, and work only on the rows that it lacks.
    """

    def __init__(self, plan: Plan, data: Data, frozen: FrozenModels, settings: Spin, name: str | Path) -> None:
        self.plan, self.data, self.frozen, self.runtime = plan, data, frozen, frozen.runtime
        self.settings, self.name = settings, name

    @property
    def model(self) -> PreTrainedModel:
        """Loaded on first use, so not at all if the store is complete."""
        return self.frozen.load(self.name, self.frozen.like_training(self.plan.shards_reference))

    def answer(self, store: RowStore, asked: Pairs, round_number: int, use_rejected: bool) -> list[Row]:
        """Return each row of `asked` with its `generated` tokens.

        With `use_rejected`, an example's own `rejected` answer is taken where the data has one.
        """
        config, settings, data = self.plan.job.config, self.settings, self.data
        examples = {number: asked.example(number) for number in store.missing(len(asked))}

        def row_of(number: int, ids: list[int]) -> Row:
            cut_off = ids[-1] not in data.closing_tokens
            return {**asked.rows[number], "generated": ids, "cut_off": cut_off, "text": data.tokenizer.decode(ids)}

        def read_ready(numbers: list[int]) -> list[Row]:
            return [row_of(number, examples[number].rejected.tolist()) for number in numbers]

        def request(number: int) -> Request:
            prompt, _ = examples[number].last_turn()
            limit = min(settings.max_new_tokens, config.max_seq_len - len(prompt))
            return Request(prompt, limit, seed=(config.seed, round_number, number))

        ready = [number for number, example in examples.items() if len(example.rejected)]
        if use_rejected and ready:
            store.fill([ready], read_ready, "Reading pairs")
        if requests := {number: request(number) for number in store.missing(len(asked))}:
            room = settings.generation_batch_size * config.max_seq_len
            answerer = Answerer(self.runtime, data.closing_tokens, room, settings.temperature, settings.top_p)
            answerer.fill(store, self.model, requests, row_of)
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

        if batches:
            store.fill(batches, score_batch, "Scoring pairs", lockstep_of(self.model, self.runtime))
        return Pairs([store.rows[number] for number in range(len(pairs))], pairs.domains)

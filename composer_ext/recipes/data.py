"""A run's tokenizer and data: ours from `data_local`, or llm-foundry's loaders."""

import copy
import functools
import itertools
import logging
from collections.abc import Iterable
from typing import Any

import torch
from composer import DataSpec, Evaluator
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from composer_ext import files
from composer_ext.config.checks import Job
from composer_ext.data import batching, examples, loaders, tokens
from composer_ext.data.order import SampleOrder
from composer_ext.errors import ConfigError, first_line
from composer_ext.parallel import collectives
from composer_ext.recipes.builders import building
from composer_ext.recipes.model import LanguageCrossEntropy

log = logging.getLogger(__name__)


def load_tokenizer(name: str, **options: Any) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    except Exception as error:  # Missing files surface as anything from OSError to TypeError.
        raise ConfigError(f"tokenizer.name: no tokenizer loads from {name}: {first_line(error)}") from error
    if tokenizer.eos_token_id is None:
        raise ConfigError(f"tokenizer.kwargs.eos_token: {name} has no token to end a document with. Name one.")
    return tokenizer


class Data:
    def __init__(self, job: Job) -> None:
        self.config = config = job.config
        options = {"trust_remote_code": config.model.trust_remote_code, **config.tokenizer.kwargs}
        self.tokenizer = load_tokenizer(config.tokenizer.name or config.source, **options)
        if job.vocabulary and len(self.tokenizer) > job.vocabulary:
            raise ConfigError(
                f"tokenizer.name: it has {len(self.tokenizer)} tokens, but the model embeds {job.vocabulary}.\n"
                "Use the model's own tokenizer, or first save the model after resize_token_embeddings."
            )
        if config.has_examples:
            examples.ensure_template(self.tokenizer)
        prepare = examples.prepare if config.has_examples else tokens.prepare
        self.domains = {
            domain.name: prepare(domain, self.tokenizer, config.max_seq_len, config.seed) for domain in job.domains
        }
        self.order = self.new_order(config.seed) if self.domains else None

    def example_counts(self) -> dict[str, int]:
        """Return how many examples were read, and of those, truncated and dropped."""
        files = {rows.file for domain in self.domains.values() for rows in (domain.train, domain.held_out)}
        return {kind: sum(file.counts.get(kind, 0) for file in files) for kind in ("read", "truncated", "dropped")}

    @functools.cached_property
    def closing_tokens(self) -> set[int]:
        return examples.closing_tokens(self.tokenizer)

    def layout(self, rows: int) -> batching.Layout:
        config = self.config
        packing = bool(config.finetune and config.finetune.packing)
        return batching.Layout(config.max_seq_len, rows, config.device_train_microbatch_size == "auto", packing)

    def new_order(self, seed: int | str) -> SampleOrder:
        rows = {name: domain.train for name, domain in self.domains.items()}
        given = self.config.mixture.proportions
        if isinstance(given, dict):
            return SampleOrder(rows, given, seed)
        return SampleOrder(rows, {name: len(rows[name]) if given == "size" else 1 for name in rows}, seed)

    def identity(self) -> Any:
        """Return something that changes when the data does, but not when it moves."""
        if not self.domains:
            return self.config.train_loader
        return {name: [domain.train.file.digest, domain.held_out.file.digest] for name, domain in self.domains.items()}

    def training(self, microbatch: int = 1) -> DataSpec:
        size, ranks = self.config.global_train_batch_size, collectives.world_size()
        if self.order is not None and self.config.has_examples:
            return batching.data_spec(batching.TrainingExamples(self.order, size, self.layout(microbatch)))
        if self.order is not None:
            if size % ranks:
                log.warning("global_train_batch_size: %d ranks cannot share %d evenly, so some idle.", ranks, size)
            return loaders.data_spec(loaders.TrainingRows(self.order, size))
        if size % ranks:
            raise ConfigError(f"global_train_batch_size: a train_loader needs a multiple of the {ranks} ranks.")
        from llmfoundry.data.dataloader import build_dataloader

        with building("train_loader"):
            return build_dataloader(copy.deepcopy(self.config.train_loader), self.tokenizer, size // ranks)

    def calibration(self, sequences: int) -> Iterable[Any]:
        """Return the same training samples on every rank, without moving the training order."""
        if self.domains:
            return [torch.from_numpy(self.new_order(f"calibration/{self.config.seed}").take(sequences))]
        batches = -(-sequences // self.config.global_train_batch_size)
        mine = [dict(batch) for batch in itertools.islice(self.training().dataloader, batches)]
        return [batch for step in zip(*collectives.gather(mine), strict=False) for batch in step]

    def held_out(self) -> dict[str, Evaluator]:
        """Return the evaluators of held-out loss, by domain."""
        size, metrics = self.config.device_eval_batch_size, [LanguageCrossEntropy.__name__]
        if self.config.eval_loader:
            from llmfoundry.utils.builders import build_eval_loaders

            with building("eval_loader"):
                evaluators = build_eval_loaders(copy.deepcopy(self.config.eval_loader), self.tokenizer, size)
            for evaluator in evaluators:
                evaluator.metric_names = metrics
            return {evaluator.label.removeprefix("eval/"): evaluator for evaluator in evaluators}

        def batches(rows: tokens.Samples) -> DataSpec:
            if self.config.has_examples:
                return batching.data_spec(batching.HeldOutExamples(rows, self.config.eval_sequences, size))
            return loaders.data_spec(loaders.HeldOutRows(rows, self.config.eval_sequences, size))

        return {
            name: Evaluator(
                label=f"eval/{name}",
                dataloader=batches(domain.held_out),
                metric_names=metrics,
                device_eval_microbatch_size=size,
            )
            for name, domain in self.domains.items()
        }

    def tasks(self) -> list[Evaluator]:
        """Return the evaluators of llm-foundry's in-context learning tasks."""
        config = self.config
        if not config.icl_tasks:
            return []
        from llmfoundry.utils.builders import build_icl_evaluators

        with building("icl_tasks"):
            return build_icl_evaluators(
                copy.deepcopy(config.icl_tasks),
                self.tokenizer,
                config.icl_seq_len or config.max_seq_len,
                config.device_eval_batch_size,
                destination_dir=str(files.cache_folder("tasks")),
                icl_subset_num_batches=config.icl_subset_num_batches,
            )[0]

"""A run's tokenizer and data: ours from `data_local`, or llm-foundry's loaders."""

import copy
import functools
import itertools
import json
import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from composer import Callback, DataSpec, Evaluator, Time
from transformers import PreTrainedTokenizerBase

from composer_ext import files, machine
from composer_ext.calibration.text import Calibration
from composer_ext.config import checks
from composer_ext.config.components import building
from composer_ext.config.job import Job
from composer_ext.config.schema import Config
from composer_ext.data.batching import loaders, microbatches
from composer_ext.data.batching.order import SampleOrder
from composer_ext.data.tokenizing import domains, statistics, templating
from composer_ext.data.tokenizing.closers import Closers
from composer_ext.data.tokenizing.examples import Example, Examples
from composer_ext.data.tokenizing.formatter import CLOSERS
from composer_ext.data.tokenizing.samples import Samples
from composer_ext.errors import ConfigError, DataError, first_line
from composer_ext.loading import trimming
from composer_ext.models import hub
from composer_ext.objectives import packing
from composer_ext.objectives.causal_lm import LanguageCrossEntropy
from composer_ext.parallel import collectives
from composer_ext.planning.model_spec import ModelSpec
from composer_ext.pruning import vocabulary
from composer_ext.stack import tokenizers

log = logging.getLogger(__name__)

_MOST_SAMPLES_TO_COUNT = 50_000  # Of each domain, to choose a vocabulary by.


def load_tokenizer(job: Job) -> PreTrainedTokenizerBase:
    config = job.config
    name = config.tokenizer.name or config.source
    options = {
        "trust_remote_code": config.model.trust_remote_code,
        "revision": job.commit_of(name),
        **config.tokenizer.kwargs,
    }
    try:
        tokenizer = tokenizers.load(name, **options)
    except Exception as error:  # Missing files surface as anything from OSError to TypeError.
        raise ConfigError(f"tokenizer.name: no tokenizer loads from {name}: {first_line(error)}") from error
    if tokenizer.eos_token_id is None:
        raise ConfigError(f"tokenizer.kwargs.eos_token: {name} has no token to end a document with. Name one.")
    if job.vocabulary and len(tokenizer) > job.vocabulary:
        raise ConfigError(
            f"tokenizer.name: it has {len(tokenizer)} tokens, but the model embeds {job.vocabulary}.\n"
            "Use the model's own tokenizer, or first save the model after resize_token_embeddings."
        )
    tokenizer.other_files = {
        **tokenizers.other_files(name, job.commit_of(name), tokenizer),
        **(tokenizers.processor_files(config.source, job.commit_of(config.source)) if config.source else {}),
    }
    return trimming.trim_tokenizer(tokenizer, job.kept_tokens) if job.kept_tokens else tokenizer


def with_vocabulary(job: Job) -> Job:
    """Choose the tokens that a job keeps, by its training data. Its shapes follow from them."""
    if not job.trims or job.kept_tokens:
        return job
    data, config = Data(job), job.config
    counts, samples_with = np.zeros((2, job.vocabulary or len(data.tokenizer)), np.int64)
    for domain in data.domains.values():
        for index in loaders.evenly_spaced(len(domain.train), _MOST_SAMPLES_TO_COUNT):
            tokens, times = np.unique(Example.from_sample(domain.train[index]).ids, return_counts=True)
            counts[tokens] += times
            samples_with[tokens] += 1
    tokenizer = json.loads(data.tokenizer.backend_tokenizer.to_str())
    needed = vocabulary.needed(tokenizer, hub.read_config(config.source, revision=job.commit_of(config.source)))
    size = config.lookup(vocabulary.KEY)
    kept = vocabulary.choose(tokenizer, needed | data.closing_tokens, samples_with.tolist(), size)
    share = counts[kept].sum() / counts.sum()
    log.info("Keeping %d of %d tokens, which make up %.1f%% of the data.", len(kept), len(data.tokenizer), 100 * share)
    return checks.again(job, config, kept)


def with_real_lengths(job: Job) -> tuple[Job, "Data | None"]:
    """Chats are often far shorter than `max_seq_len`, so they are prepared before the plan. Text can wait for it."""
    if not any(group.holds_chats for group in domains.groups_of(job.answered_domains, job.recipe.reads)):
        return job, None
    data = Data(job)
    return replace(job, longest_sample=data.longest), data


def tokens_in(config: Config, samples_in_epoch: float, sample_tokens: float) -> float:
    """Return those in `max_duration`."""
    duration = Time.from_timestring(config.max_duration)
    samples = {"sp": 1, "ba": config.global_train_batch_size, "ep": samples_in_epoch}.get(duration.unit.value)
    return duration.value * (1 if samples is None else samples * sample_tokens)


class Data:
    """All ranks must build this. With a `train_loader` there are no `domains` and no `order`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.config = config = job.config
        self.tokenizer = load_tokenizer(job)
        self.foundry_tasks = job.foundry_tasks
        self.reads_pairs = job.recipe.reads == "pairs"

        def tokenize() -> tuple[bool, dict[str, domains.TokenizedDomain]]:
            groups = domains.groups_of(job.answered_domains, job.recipe.reads)
            has_chats = any(group.holds_chats for group in groups)
            if has_chats:
                templating.ensure_template(self.tokenizer)
            settings = config.max_seq_len, config.seed, self.reads_pairs
            return has_chats, domains.prepare(groups, self.tokenizer, *settings)

        self.sources = [source.name for domain in job.domains for source in (*domain.train, *domain.held_out)]
        self.has_chats, self.domains = collectives.once_per_machine(tokenize, inputs=(self.sources, files.cache_root()))
        if self.has_chats:  # For the ranks that did not tokenize.
            templating.ensure_template(self.tokenizer)
        self.order = self.new_order(config.seed) if any(domain.train for domain in self.domains.values()) else None
        self.held_out_chats = {name: domain.held_out.chats for name, domain in self.domains.items()}
        if any(other != self.identity() for other in collectives.gather(self.identity())):
            raise ConfigError(
                "data_local: the machines read different data. Give each the same files, or share a folder."
            )

    def in_whole_vocabulary(self) -> "Data":
        """Return the same text as the source reads it, to measure or calibrate that on."""
        other = copy.copy(self)
        for name in ("held_out", "closing_tokens"):
            vars(other).pop(name, None)
        other.tokenizer = load_tokenizer(replace(self._job, kept_tokens=None))
        if self.has_chats:
            templating.ensure_template(other.tokenizer)
        other.closing_tokens = {(self._job.kept_tokens or [])[token] for token in self.closing_tokens}
        other.has_chats = True  # Its samples differ in length.

        def retokenized(samples: Samples) -> Any:
            return trimming.Retokenized(samples, self.tokenizer, other.tokenizer)

        other.domains = {
            name: replace(domain, train=retokenized(domain.train), held_out=retokenized(domain.held_out))
            for name, domain in self.domains.items()
        }
        return other

    def with_answers(self, answers: Mapping[str, Mapping[int, list[int]]], are_own: bool, circles: bool) -> "Data":
        """Return the data with other last answers in some training examples, which are given by domain and index.

        If the student goes in `circles`, every example discourages that.
        """
        other = copy.copy(self)
        other.domains = {
            name: replace(domain, train=domains.Answered(domain.train.parts, answers.get(name, {}), are_own, circles))
            for name, domain in self.domains.items()
        }
        other.order = other.new_order(self.config.seed)
        return other

    def counts(self) -> Counter[str]:
        """Return what was counted while the data was read, in all domains."""
        totals: Counter[str] = Counter()
        for domain in self.domains.values():
            for file in domain.files:
                totals.update(file.counts)
        return totals

    @property
    def closers(self) -> set[int]:
        """The tokens that close the answers in the data."""
        return {int(key.removeprefix(CLOSERS)) for key in self.counts() if key.startswith(CLOSERS)}

    @functools.cached_property
    def closing_tokens(self) -> set[int]:
        """The tokens at which a generated answer ends: each that closes a real answer, and the end of text."""
        closers = self.closers
        if not closers and self.tokenizer.chat_template:
            with suppress(Exception):  # A template can raise anything, and this data does not need it.
                closers = {Closers(templating.Template(self.tokenizer)).of_plain_answer}
        return {self.tokenizer.eos_token_id, *closers}

    def require_held_out(self, needing: str) -> None:
        for name, domain in self.domains.items():
            if not domain.held_out:
                raise DataError(
                    f"data_local: {needing} needs held-out data, but all that domain {name} holds out is trained on "
                    "too, or is too long.\nAdd other records, in a file named val*, or raise max_seq_len."
                )

    def layout(self, microbatch_size: int) -> microbatches.Layout:
        config = self.config
        flexible = config.device_train_microbatch_size == "auto"
        free_padding = microbatches.FREE_PADDING_ON_GPU if torch.cuda.is_available() else 0
        if not all(packing.is_known_to_pack(model, self.longest) for model in self._models_to_pack):
            if config.packing is True:  # Its mask grows with the square of a row.
                return microbatches.Layout(config.max_seq_len, rows=1, packing=True)
            return microbatches.Layout(self.longest, microbatch_size, flexible, free_padding=free_padding)
        return microbatches.Layout(self.longest, microbatch_size, flexible, bool(self._models_to_pack), free_padding)

    @functools.cached_property
    def _models_to_pack(self) -> list[Any]:
        """The student and any teacher, without weights."""
        config = self.config
        if config.packing is False or config.model.foundry_arguments:
            return []
        return [ModelSpec.of(self._job, name).build() for name in {config.source, config.teacher} if name]

    @functools.cached_property
    def longest(self) -> int:
        """The most tokens in any sample."""
        parts = [part for domain in self.domains.values() for part in (*domain.train.parts, *domain.held_out.parts)]
        if self._job.generation_batch_size or not parts or not all(isinstance(part, Examples) for part in parts):
            return self.config.max_seq_len
        return min(self.config.max_seq_len, max(int(statistics.lengths(part).max(initial=2)) for part in parts))

    def tokens_to_train(self) -> float:
        """About how many the run trains on, or each of its rounds. With a `train_loader`, an epoch counts as 0."""
        return tokens_in(self.config, self.training_samples, self.mean_length)

    @property
    def training_samples(self) -> int:
        return sum(len(domain.train) for domain in self.domains.values())

    @functools.cached_property
    def mean_length(self) -> float:
        """The tokens in a training sample."""
        tokens = sum(statistics.sizes(domain.train)["tokens"] for domain in self.domains.values())
        return min(self.config.max_seq_len, tokens / self.training_samples) if tokens else self.config.max_seq_len

    def under(self, config: Config) -> "Data":
        """Return the same data and position, under a config that reads it alike."""
        other = copy.copy(self)
        other.config = config
        return other

    def new_order(self, seed: int | str) -> SampleOrder:
        samples = {name: domain.train for name, domain in self.domains.items()}
        proportions = self.config.mixture.proportions
        if not isinstance(proportions, dict):
            proportions = {name: len(samples[name]) if proportions == "size" else 1 for name in samples}
        return SampleOrder(samples, proportions, seed, may_be_foreign=bool(self.config.load_path))

    def identity(self) -> Any:
        """Return something that changes when the data does, but not when it moves."""
        if not self.domains:
            return self.config.train_loader
        return {name: [domain.train.digest, domain.held_out.digest] for name, domain in self.domains.items()}

    def training(self, microbatch_size: int = 1, seed: int | str | None = None) -> DataSpec:
        """With a `seed`, the batches come in an order of their own, and the run's own does not move."""
        size, ranks = self.config.global_train_batch_size, collectives.world_size()
        order = self.new_order(seed) if seed is not None and self.domains else self.order
        subset = self.config.train_subset_num_batches
        if order is not None and self.has_chats:
            return microbatches.data_spec(
                microbatches.TrainingExamples(order, size, self.layout(microbatch_size)).limited_to(subset)
            )
        if order is not None:
            if size % ranks and seed is None:
                log.warning("global_train_batch_size: %d ranks cannot share %d evenly, so some idle.", ranks, size)
            return loaders.data_spec(loaders.TrainingRows(order, size).limited_to(subset))
        if size % ranks:
            raise ConfigError(f"global_train_batch_size: a train_loader needs a multiple of the {ranks} ranks.")
        from llmfoundry.data.dataloader import build_dataloader

        with building("train_loader"):
            return build_dataloader(copy.deepcopy(self.config.train_loader), self.tokenizer, size // ranks)

    def calibration(self, sequences: int) -> Calibration:
        """Return the same training samples on every rank, without moving the training order."""
        if not self.has_chats:
            return Calibration.of(self._calibration_batches(sequences), shared=True)
        examples = self._calibration_examples(sequences * self.config.max_seq_len)
        pairs = [(torch.from_numpy(example.ids), torch.from_numpy(example.is_answer)) for example in examples]
        return Calibration.of_examples(pairs, shared=True)

    def _calibration_batches(self, sequences: int) -> Iterable[Any]:
        if self.domains:
            return [torch.from_numpy(self.new_order(f"calibration/{self.config.seed}").take(sequences))]
        batches = math.ceil(sequences / self.config.global_train_batch_size)
        on_this_rank = [dict(batch) for batch in itertools.islice(self.training().dataloader, batches)]
        by_step = zip(*collectives.gather(on_this_rank), strict=False)
        return [batch for step in by_step for batch in step]

    def _calibration_examples(self, tokens: int) -> list[Example]:
        """Return whole examples, up to about so many tokens."""
        order = self.new_order(f"calibration/{self.config.seed}")
        examples: list[Example] = []
        while tokens > 0 and len(examples) < sum(map(len, order.domains.values())):
            name, index = order.draw(quietly=True)
            examples.append(Example.from_sample(order.domains[name][index]))
            tokens -= len(examples[-1].ids)
        return examples

    @functools.cached_property
    def held_out(self) -> dict[str, Evaluator]:
        """The evaluators of held-out loss, by domain."""
        size, metrics = self.config.device_eval_batch_size, [LanguageCrossEntropy.__name__]
        if self.config.eval_loader:
            from llmfoundry.utils.builders import build_eval_loaders

            with building("eval_loader"):
                evaluators = build_eval_loaders(copy.deepcopy(self.config.eval_loader), self.tokenizer, size)
            for evaluator in evaluators:
                evaluator.metric_names = metrics
            return {evaluator.label.removeprefix("eval/"): evaluator for evaluator in evaluators}

        def batches(rows: Samples) -> DataSpec:
            if self.has_chats:
                return microbatches.data_spec(microbatches.HeldOutExamples(rows, self.config.eval_sequences, size))
            return loaders.data_spec(loaders.HeldOutRows(rows, self.config.eval_sequences, size))

        return {
            name: Evaluator(
                label=f"eval/{name}",
                dataloader=batches(domain.held_out),
                metric_names=metrics,
                device_eval_microbatch_size=size,
            )
            for name, domain in self.domains.items()
            if domain.held_out
        }

    def chats_to_answer(self) -> list[Example]:
        """Return the held-out chats by which a model's answers are scored, evenly from each domain."""
        config, with_chats = self.config, {name: chats for name, chats in self.held_out_chats.items() if chats}
        if not (with_chats and config.eval_answers):
            return []
        count = max(math.ceil(config.eval_answers / len(with_chats)), config.eval_sequences)
        return [
            self.domains[name].held_out[chats[place]]
            for name, chats in with_chats.items()
            for place in loaders.evenly_spaced(len(chats), count)
        ]

    def tasks(self) -> tuple[list[Evaluator], list[Callback]]:
        """Return the evaluators of llm-foundry's in-context learning tasks, and any callback that averages them."""
        config = self.config
        if not self.foundry_tasks:
            return [], []
        from llmfoundry.callbacks import EvalGauntlet
        from llmfoundry.utils.builders import build_icl_evaluators

        with building("icl_tasks"):
            evaluators, logger_keys = build_icl_evaluators(
                copy.deepcopy(self.foundry_tasks),
                self.tokenizer,
                config.icl_seq_len or config.max_seq_len,
                config.device_eval_batch_size,
                destination_dir=str(
                    files.cache_folder(f"tasks/{files.fingerprint(config.folder)}-{machine.first_rank_here()}")
                ),
                icl_subset_num_batches=config.icl_subset_num_batches,
            )
        if not config.eval_gauntlet:
            return evaluators, []
        sizes = {evaluator.label: evaluator.dataloader.num_samples for evaluator in evaluators}
        with building("eval_gauntlet"):
            gauntlet = EvalGauntlet(
                **copy.deepcopy(config.eval_gauntlet), logger_keys=logger_keys, benchmark_sizes=sizes
            )
        return evaluators, [gauntlet]

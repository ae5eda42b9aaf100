"""A config that passed the checks, with what they found out."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from composer_ext import stack
from composer_ext.config.recipe import Recipe
from composer_ext.config.schema import Config, Prune
from composer_ext.data.reading import prompts
from composer_ext.data.reading.sources import Domain
from composer_ext.data.reading.tasks import Task
from composer_ext.models.architecture import Architecture, Shape
from composer_ext.models.formats import Format
from composer_ext.parallel.shim import Resolution
from composer_ext.pruning.methods import METHODS, Method

CALIBRATION_KEY = "prune.calibration_sequences"
# Of its `auto`. With fewer tokens for each weight that it fits, a refit learns them by heart.
_FEWEST_SEQUENCES, _TOKENS_PER_NEURON = 96, 16


@dataclass(frozen=True)
class Pruning:
    settings: Prune
    source: Architecture
    targets: list[Shape]  # Several if `prune.target.parameters` leaves the choice to measurement.
    small_tables: bool = False  # `prune.target.size` needs the output layer in 4 bits.

    @property
    def method(self) -> Method:
        return METHODS[self.settings.method]


@dataclass(frozen=True)
class Job:
    config: Config
    recipe: Recipe
    world_size: int
    fsdp: Resolution  # The user's `fsdp_config` after the shim.
    precision: str  # It may still be `auto`, which `Runtime.start` resolves.
    pruning: Pruning | None
    domains: list[Domain]  # Empty with a `train_loader`.
    tasks: list[Task]  # Those of `icl_tasks` that need no llm-foundry.
    foundry_tasks: list[dict[str, Any]]  # The entries that llm-foundry scores during training.
    vocabulary: int | None
    untaught_tokens: list[int]  # The special tokens that the teacher knows as others, or not at all.
    commits: dict[str, str]  # Of each hub repository, by `Config.hub_request`.
    unused: dict[str, str]  # Keys and sections that have no effect, with the reason.
    formats: list[Format]  # Those that it exports.
    without_gguf: str | None  # Why `export.formats: auto` gives none.
    kept_tokens: list[int] | None = None  # The source's ids, once a run that trims its vocabulary has read its data.
    without_towers: bool = False  # Release 2ea0a17 loaded a wrapper so, and began this run.
    longest_sample: int | None = None  # In tokens, once the data is known to be chats.
    positions: int | None = None  # The most that the model takes.
    prompt_answers: Mapping[int, str] | None = None  # Once the teacher has given them.
    seconds: float | None = None  # If `max_duration` was given as a time, even once that has become batches.

    @property
    def trims(self) -> bool:
        return self.config.lookup("prune.target.vocab_size") is not None

    @functools.cached_property
    def answered_domains(self) -> list[Domain]:
        """The `domains` as they are read: a teacher answers any files of prompts."""
        if self.config.answers == "data" and self.prompt_answers is None:
            return self.domains
        return prompts.answered(self.domains, self.prompt_answers)

    @property
    def sample_length(self) -> int:
        return self.longest_sample or self.config.max_seq_len

    def commit_of(self, name: str) -> str | None:
        """Return the commit at which to load a hub model or tokenizer, or None for a folder."""
        return self.commits.get(self.config.hub_request(name))

    def why_not_answers_of(self, who: str) -> str | None:
        """Say what keeps the run from training on what the `teacher` or the `student` answers."""
        config = self.config
        if key := config.hides_samples:
            return f"with {key}, the prompts are not known ahead"
        if self.untaught_tokens:
            return "the teacher does not know all the special tokens of the student's chats"
        if who == "student" and config.load_path:
            return "the student cannot answer from a load_path"
        if who == "student" and self.pruning is not None and self.pruning.method.learned:
            return f"the student of {self.pruning.settings.method} has its shape only at the end"
        return None

    def ignores(self, key: str) -> bool:
        return any(key == unused or key.startswith(f"{unused}.") for unused in self.unused)

    @property
    def built_by_foundry(self) -> bool:
        """Whether llm-foundry builds the model: MPT, or a random one in its own recipe on its own stack."""
        model = self.config.model
        is_its_job = not model.pretrained and (bool(self.config.train_loader) or model.init_device == "meta")
        return model.is_mpt or (is_its_job and not stack.IS_CURRENT and stack.has("llmfoundry"))

    @property
    def chooses_calibration(self) -> bool:
        return self.config.lookup(CALIBRATION_KEY) == "auto" and not self.ignores(CALIBRATION_KEY)

    @property
    def calibration_sequences(self) -> int:
        assert self.pruning is not None
        given, source = self.pruning.settings.calibration_sequences, self.pruning.source
        if given != "auto":
            return given
        tokens = _TOKENS_PER_NEURON * source.shape.intermediate_size
        if source.family.experts:  # Each gets only a share of the tokens.
            tokens = tokens * source.shape.num_experts // source.experts_per_token
        return max(_FEWEST_SEQUENCES, math.ceil(tokens / self.config.max_seq_len))

    @property
    def goal(self) -> str | int:
        return self.config.lookup(self.recipe.goal_key)

    @property
    def rounds(self) -> int:
        return self.config.lookup(self.recipe.rounds_key) if self.recipe.rounds_key else 1

    @property
    def generation_batch_size(self) -> int:
        """0 if the recipe generates nothing."""
        key = self.recipe.generation_batch_key
        return self.config.lookup(key) if key else 0

    @property
    def rank_batch_size(self) -> int:
        return math.ceil(self.config.global_train_batch_size / self.world_size)

    @property
    def sharded(self) -> bool:
        return self.fsdp.config is not None and self.fsdp.config.get("sharding_strategy") != "NO_SHARD"

    @property
    def recomputes(self) -> bool:
        """Whether activation checkpointing is on, by either key or because offloaded or 4-bit weights need it."""
        fsdp, memory = self.fsdp.config or {}, self.config.memory
        is_needed = memory.offload_weights or self.config.model.load_in_4bit
        return bool(memory.activation_checkpointing or fsdp.get("activation_checkpointing") or is_needed)

    @property
    def fsdp_to_wrap_with(self) -> dict[str, Any] | None:
        """`fsdp.config`, or None if FSDP has nothing to do and would only keep gradients from being offloaded."""
        fsdp, memory = self.fsdp.config or {}, self.config.memory
        has_work = self.sharded or fsdp.get("activation_cpu_offload") or isinstance(fsdp.get("mixed_precision"), dict)
        if memory.offload_weights:
            return {**fsdp, "cpu_offload": True} if has_work else None
        return self.fsdp.config if has_work or fsdp.get("cpu_offload") or not memory.offloads else None

    @property
    def streams_weights(self) -> bool:
        """Whether `memory/weights.py` offloads the model in training. One that FSDP wraps, FSDP offloads."""
        return self.config.memory.offload_weights and self.fsdp_to_wrap_with is None

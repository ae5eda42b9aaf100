"""Build the model that trains on next-token loss, with its teacher."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from composer import DataSpec

from composer_ext.config.job import Job
from composer_ext.data.batching.order import Stretch
from composer_ext.loading.data import Data, load_tokenizer
from composer_ext.loading.frozen import FrozenModels
from composer_ext.loading.trainable import compile_options, foundry_model, trainable_model
from composer_ext.objectives.causal_lm import CausalLM, Teacher, pair_keys
from composer_ext.objectives.packing import require_packable
from composer_ext.planning.plan import Plan
from composer_ext.pruning import vocabulary
from composer_ext.pruning.slices import last_hidden_scale
from composer_ext.runs.folder import RunFolder
from composer_ext.runs.record import RunRecord
from composer_ext.training.stored_teacher import StoredTeacher, batches_of


@dataclass(frozen=True)
class Student:
    """All ranks must call each method."""

    path: str | Path
    plan: Plan
    frozen: FrozenModels
    folder: RunFolder
    record: RunRecord
    channels: Sequence[int] | None = None  # Those of the teacher's hidden channels that it has, if cut from that.

    def model(self, data: Data, teacher: Teacher | None) -> Any:
        job, runtime = self.plan.job, self.frozen.runtime
        self.frozen.release()  # Frees a source or a reference model. `teacher` keeps its own.
        if job.built_by_foundry:
            return foundry_model(job, runtime, data.tokenizer)
        model = trainable_model(self.plan, runtime, data, self.path, self.record.token_rows or ())
        if job.config.packing is True:
            require_packable(model, data.longest)
        return CausalLM(model, data.tokenizer, runtime, teacher, with_tasks=bool(job.foundry_tasks))

    def batches(self, data: Data, teacher: Teacher | None) -> DataSpec:
        batches = data.training(self.plan.microbatch_size)
        if teacher is not None:
            split = batches.split_batch
            batches.split_batch = lambda batch, size: [teacher.divided(each) for each in split(batch, size)]
        return batches

    def teacher(self, data: Data, stretches: Sequence[Stretch]) -> Teacher | None:
        """A stored teacher knows only the samples of these `stretches`."""
        job, frozen, device = self.plan.job, self.frozen, self.frozen.runtime.device
        config, name = job.config, job.config.teacher
        if config.distill is None or name is None:
            return None
        if config.packing is True:
            require_packable(frozen.load(name, frozen.offloaded, "distill.teacher"), data.longest)
        if config.stores_teacher:
            batches = batches_of(data, stretches, self.plan.microbatch_size)
            model = StoredTeacher(frozen, self.folder, self.record.identity, batches)
        else:
            options = frozen.options(job.sharded)
            if not job.sharded:  # FSDP2 has its weights whole only within its own hooks.
                options = options._replace(compile_options=compile_options(self.plan, data, name))
            model = frozen.load(name, options, key="distill.teacher")
        channels = self.channels
        return Teacher(
            model=model,
            weight=config.distill.weight,
            hidden_weight=config.hidden_weight,
            temperature=config.distill.temperature,
            untaught=torch.tensor(job.untaught_tokens) if job.untaught_tokens else None,
            split_pairs=split_pairs(job, data.tokenizer) if job.kept_tokens else None,
            channels=None if channels is None else torch.tensor(channels, device=device),
            hidden_scale=last_hidden_scale(job.pruning.source, len(channels)) if job.pruning and channels else 1.0,
        )


def split_pairs(job: Job, trimmed: Any) -> torch.Tensor:
    """Return the `pair_keys` of the tokens that the source would have joined into one, which is now trimmed away."""
    whole = json.loads(load_tokenizer(replace(job, kept_tokens=None)).backend_tokenizer.to_str())
    left, right = torch.tensor(vocabulary.lost_merges(whole, trimmed.get_vocab()), dtype=torch.long).view(-1, 2).T
    return pair_keys(left, right)

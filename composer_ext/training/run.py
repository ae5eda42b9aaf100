"""What a recipe works with, and through which it writes the record. Stages get only the parts that they need."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from composer import Trainer

from composer_ext import scores
from composer_ext.config import checks
from composer_ext.config.job import Job
from composer_ext.config.schema import Config
from composer_ext.evaluation import held_out
from composer_ext.evaluation.comparison import ModelComparison
from composer_ext.loading.data import Data
from composer_ext.loading.frozen import FrozenModels
from composer_ext.models import hub
from composer_ext.parallel.runtime import Runtime
from composer_ext.planning.plan import Plan
from composer_ext.runs import config_file
from composer_ext.runs.folder import RunFolder
from composer_ext.runs.record import MeasuredModel, RunRecord
from composer_ext.training.trainer import has_batches_left, loaded_settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """All of these were built from the plan's job, whose config is final: the plan's overrides are in it."""

    given: Job  # Before the plan, for config.yaml alone.
    plan: Plan
    runtime: Runtime
    data: Data
    frozen: FrozenModels
    folder: RunFolder
    record: RunRecord
    # As key=value: what `load_path` put in the config's place.
    loaded_settings: list[str] = field(default_factory=list)

    @property
    def job(self) -> Job:
        return self.plan.job

    @property
    def config(self) -> Config:
        return self.job.config

    def lasting(self, batches: int) -> "Run":
        """Record that a `max_duration` which is a time means so many batches, and return the run that takes them."""
        log.info("max_duration: %s is %d batches here.", self.config.max_duration, batches)
        self.record.chose(self.config.max_duration, f"{batches}ba")
        self.save_record()
        job = checks.with_overrides(self.job, {"max_duration": f"{batches}ba"})
        return replace(self, plan=replace(self.plan, job=job), data=self.data.under(job.config))

    def save_record(self) -> None:
        """All ranks must call this."""
        self.folder.write_record(self.record)

    def save_config(self) -> None:
        changes = {"The memory plan added": self.plan.arguments(), "load_path brought its own": self.loaded_settings}
        if self.record.learning_rate is not None:
            changes["The learning rate finder chose"] = [f"optimizer.lr={self.record.learning_rate}"]
        comments = [f"{cause}: {' '.join(settings)}" for cause, settings in changes.items() if settings]
        self.folder.write_config(config_file.text(self.given, self.record.applied, comments))

    def record_model(self, name: str, measured: MeasuredModel) -> None:
        """Add a row to the results table."""
        self.record.models[name] = measured
        self.save_record()

    def measure(self, name: str | Path, key: str = hub.MODEL_KEY) -> MeasuredModel:
        """Load a model and take its held-out loss. If it does not load, the error names `key`."""
        model = self.frozen.load(name, key=key)
        measured = held_out.measure(model, self.data.held_out, self.runtime, self.config.eval_subset_num_batches)
        held_out.require_finite_losses(str(name), measured.loss)
        return measured

    def record_comparison(self, models: Mapping[str, str | Path]) -> None:
        """Measure models side by side, by their rows of the results table. A loss that a row has already stays."""
        room, record = self.plan.generation_room, self.record
        comparison = ModelComparison(self.job, self.data, self.runtime, room)
        log.info("Comparing %s.", ", ".join(models))
        for row, name in models.items():
            if self.job.trims and name == self.config.source:  # It is measured in its own tokens, on the same text.
                whole = replace(self.job, kept_tokens=None)
                own = ModelComparison(whole, self.data.in_whole_vocabulary(), self.runtime, room)
                measured, speed = own.of(FrozenModels(whole, self.runtime).load(name))
                comparison.only_with_first()
            else:
                measured, speed = comparison.of(self.frozen.load(name))
                measured.loss = record.models[row].loss if row in record.models else measured.loss
            record.tokens_per_second = {**record.tokens_per_second, row: speed}
            measured.bytes = hub.bytes_of_weights(str(name), self.job.commit_of(str(name)))
            record.models[row] = measured
        first = next(iter(models))
        record.models = {first: record.models[first], **record.models}
        self.frozen.release()
        self.save_record()

    @property
    def scores_answers(self) -> bool:
        return bool(self.data.chats_to_answer()) and not self.config.model.foundry_arguments

    def is_worse(self, row: str, other: str) -> bool:
        """Compare two rows of the results table, by their answers and then by their losses."""
        return scores.is_worse(self.record.models[row].model_dump(), self.record.models[other].model_dump())

    def record_training(self, trainer: Trainer) -> None:
        """Before a Trainer fits, record the duration and the optimizer's settings that take effect."""
        duration, batch, applied = self.config.max_duration, int(trainer.state.timestamp.batch), self.record.applied
        if brought := loaded_settings(self.config, trainer):
            self.loaded_settings.extend(brought)
            self.save_config()
        if has_batches_left(trainer):
            if applied.get("max_duration") != duration:
                self.record.applied = {**applied, "max_duration": duration}
                self.save_record()
                self.save_config()
        elif applied.get("max_duration", duration) == duration:
            log.info("Batch %d is at or past max_duration, so there is nothing to train.", batch)
        else:
            log.warning(
                "max_duration: the run is past %s already, so its result is the model of batch %d.", duration, batch
            )

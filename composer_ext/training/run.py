"""What a recipe works with."""

from dataclasses import dataclass, field
from pathlib import Path

from composer_ext.config.job import Job
from composer_ext.config.schema import Config
from composer_ext.evaluation import held_out
from composer_ext.loading.data import Data
from composer_ext.loading.frozen import FrozenModels
from composer_ext.models import hub
from composer_ext.parallel.runtime import Runtime
from composer_ext.planning.plan import Plan
from composer_ext.runs import config_file
from composer_ext.runs.folder import RunFolder
from composer_ext.runs.record import MeasuredModel, RunRecord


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

    @property
    def offload_folder(self) -> Path | None:
        """Where offloaded tensors are, unless they are in host memory."""
        return self.folder.scratch(self.config) if self.config.memory.offload == "disk" else None

    def save_record(self) -> None:
        """All ranks must call this."""
        self.folder.write_record(self.record)

    def save_config(self) -> None:
        changes = {"The memory plan added": self.plan.arguments(), "load_path brought its own": self.loaded_settings}
        if self.record.learning_rate is not None:
            changes["The probe chose"] = [f"optimizer.lr={self.record.learning_rate}"]
        comments = [f"{cause}: {' '.join(settings)}" for cause, settings in changes.items() if settings]
        self.folder.write_config(config_file.text(self.given, self.record.applied, comments))

    def record_model(self, name: str, measured: MeasuredModel) -> None:
        """Add a row to the results table."""
        self.record.models[name] = measured
        self.save_record()

    def measure(self, name: str | Path, key: str = hub.MODEL_KEY) -> MeasuredModel:
        """Load a model and take its held-out loss. If it does not load, the error names `key`."""
        model = self.frozen.load(name, key)
        measured = held_out.measure(model, self.data.held_out, self.runtime, self.config.eval_subset_num_batches)
        held_out.require_finite_losses(str(name), measured.loss)
        return measured

"""summary.json: what a run is, how far it has come, and what it has measured. It imports no torch."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, field_serializer, field_validator

from composer_ext.errors import InputError
from composer_ext.models.architecture import Shape

NAME = "summary.json"
VERSION = 1


class _Entry(BaseModel):
    # Keys that only an earlier release wrote are kept as they are.
    model_config = ConfigDict(extra="allow", ser_json_inf_nan="constants")


class MeasuredModel(_Entry):
    parameters: int
    loss: dict[str, float]  # Held out, by domain.


class ExampleCounts(_Entry):
    read: int
    truncated: int
    dropped: int


class FsdpRecord(_Entry):
    config: dict[str, Any] | None
    changes: list[str]


class PlanRecord(_Entry):
    """A `Plan.describe()`. Only the overrides are read back."""

    overrides: dict[str, str]  # By dotted key. The file has a list of `key=value`.

    @field_validator("overrides", mode="before")
    @classmethod
    def _from_arguments(cls, arguments: list[str]) -> dict[str, str]:
        return dict(argument.split("=", 1) for argument in arguments)

    @field_serializer("overrides")
    def _to_arguments(self, overrides: dict[str, str]) -> list[str]:
        return [f"{key}={value}" for key, value in overrides.items()]


class MemoryRecord(_Entry):
    plan: PlanRecord
    measured: dict[str, int] | None = None  # The peak bytes of any rank, in `host` and `device`.


class KeptUnits(_Entry):
    """The source's indices of the units that stayed. Those of groups and heads are listed for each kept layer."""

    layers: list[int]
    groups: list[list[int]]
    heads: list[list[int]]
    hidden: list[int]


class Round(_Entry):
    """One round of self-play. docs/self-play.md explains the measures."""

    answers: int | None = None
    cut_off: int | None = None
    trained: bool = False
    loss: float | None = None
    margin: float | None = None
    real: float | None = None
    generated: float | None = None
    prefers_real: float | None = None

    @property
    def is_evaluated(self) -> bool:
        """Evaluation is a round's last step."""
        return self.loss is not None


class RunRecord(_Entry):
    """A field that was never set is left out of the file."""

    version: int
    identity: dict[str, Any]  # The settings that must not change within the run, by dotted key.
    models: dict[str, MeasuredModel]  # By their names in the closing table, in its order.

    # Of the latest start.
    running: bool = False
    world_size: int | None = None
    device: str | None = None
    precision: str | None = None
    fsdp: FsdpRecord | None = None
    memory: MemoryRecord | None = None
    finished: str | int | None = None  # The goal that was last reached, such as `80ba`.

    # Of the data.
    examples: ExampleCounts | None = None
    proportions: dict[str, float] | None = None
    reference_losses: dict[str, float] | None = None

    # Of pruning.
    source_shape: Shape | None = None
    shape: Shape | None = None
    kept: KeptUnits | None = None
    gates: dict[str, dict[str, float]] | None = None

    # Of self-play. Round 0 stands for the model that the run starts from.
    rounds: dict[int, Round] | None = None
    best_round: int | None = None

    @property
    def holds_work(self) -> bool:
        """Whether the run has left more than measurements, even if it has no checkpoint."""
        return self.kept is not None or self.rounds is not None or self.finished is not None

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

    @classmethod
    def read(cls, path: Path) -> "RunRecord | None":
        if not path.exists():
            return None
        try:
            contents = json.loads(path.read_bytes())
            if contents["version"] <= VERSION:
                return cls.model_validate(contents)
        except (ValidationError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{path}: this is not a run's summary. Restore it, or choose another save_folder."
            ) from None
        raise InputError(f"{path}: it has format version {contents['version']}. Upgrade composer-ext to read it.")

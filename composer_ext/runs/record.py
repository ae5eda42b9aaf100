"""summary.json: what a run is, how far it has come, and what it has measured. It imports no torch."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, field_serializer, field_validator

from composer_ext.errors import InputError
from composer_ext.models.architecture import Shape
from composer_ext.storage import checked

VERSION = 3  # `migrations.py` brings earlier ones up to it.
LOAD_KEYS = ("load_path", "load_weights_only", "load_strict_model_weights", "load_ignore_keys")


class _Entry(BaseModel):
    # Keys that only an earlier release wrote are kept as they are.
    model_config = ConfigDict(extra="allow")


class Accuracy(_Entry):
    accuracy: float
    standard_error: float
    questions: int


class Answer(_Entry):
    prompt: str
    answer: str  # Greedy.
    stopped: bool  # If not, it was cut off.
    # Where the held-out data has an answer to the prompt.
    reference: str | None = None
    exact_match: bool | None = None
    overlap: float | None = None
    looped: bool | None = None


class MeasuredModel(_Entry):
    parameters: int
    language_parameters: int | None = None  # Of a multimodal wrapper: those of its language model.
    active_parameters: int | None = None  # Of a mixture of experts: those that one token uses.
    loss: dict[str, float]  # Held out, by domain.
    bits_per_byte: dict[str, float] | None = None  # The same, in a measure that no tokenizer changes.
    bytes: int | None = None  # On disk.
    # Against the first model of the table.
    kl: float | None = None
    agreement: float | None = None
    loss_gap_error: float | None = None
    tasks: dict[str, Accuracy] = {}
    answers: list[Answer] = []
    # Means over the answers that have a reference.
    exact_match: float | None = None
    overlap: float | None = None
    ended: float | None = None
    looped: float | None = None
    standard_errors: dict[str, float | None] | None = None


class Export(MeasuredModel):
    """Measured with the weights that its files hold."""

    made_from: str
    checksums: dict[str, str] = {}  # Of a GGUF file and those beside it, by name. A folder holds its own.


class ExampleCounts(_Entry):
    read: int
    truncated: int
    dropped: int
    marked_bad: int = 0
    empty_answers: int = 0
    empty_prompts: int = 0
    same_answers: int = 0  # Pairs whose two answers do not differ.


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
    """The source's indices of the units that stayed. Groups, heads and experts are listed for each kept layer."""

    layers: list[int]
    groups: list[list[int]]
    heads: list[list[int]]
    hidden: list[int]
    experts: list[list[int]] | None = None


class Round(_Entry):
    """One round of self-play. docs/finetuning.md explains the measures."""

    answers: int | None = None
    cut_off: int | None = None
    trained: bool = False
    loss: float | None = None
    margin: float | None = None
    accuracy: float | None = None
    real: float | None = None
    generated: float | None = None
    prefers_real: float | None = None

    @property
    def is_evaluated(self) -> bool:
        """Evaluation is a round's last step."""
        return self.loss is not None


class EarlierTokens(_Entry):
    version: int  # Whose rules made them.
    digests: Any


class RunRecord(_Entry):
    """A field that was never set is left out of the file. So assign to a field, and do not alter its default."""

    version: int
    identity: dict[str, Any]  # The settings that must not change within the run, by dotted key.
    models: dict[str, MeasuredModel]  # By their names in the results table, in its order.
    tokens_per_second: dict[str, float] = {}  # Of those models, on one rank, forward only.
    exports: dict[str, Export] = {}  # Of the result, by format.
    quantized_sources: dict[str, Export] = {}  # The source of a pruned model, in the same formats.
    commits: dict[str, str] = {}  # Of each hub model, by the name or `name@revision` that it was asked for by.
    # The `LOAD_KEYS` and the `max_duration` that took effect. A later start's may not.
    applied: dict[str, Any] = {}
    files: list[str] = []  # The names in the folder that are this run's to write.
    has_unchecked_models: bool = False  # It began under version 1, whose models have no checksums.
    without_towers: bool = False  # It began under version 2, which took only the language model of a wrapper.
    earlier_tokens: EarlierTokens | None = None  # Until a run of an earlier release next trains.

    # Of the latest start.
    running: bool = False
    world_size: int | None = None
    device: str | None = None
    precision: str | None = None
    fsdp: FsdpRecord | None = None
    memory: MemoryRecord | None = None
    finished: str | int | None = None  # The goal that was last reached, such as `80ba`.

    durations: dict[str, str] = {}  # What a `max_duration` of `auto` or of a time became, once and for all.
    learning_rate: float | None = None  # What `optimizer.lr: auto` found.
    prompt_answers: str | None = None  # The folder with the teacher's answers to files of prompts.
    token_rows: list[int] | None = None  # Under LoRA, the tokens whose rows are trained too.

    # Of the data.
    examples: ExampleCounts | None = None
    proportions: dict[str, float] | None = None
    reference_losses: dict[str, float] | None = None

    # Of pruning.
    source_shape: Shape | None = None
    shape: Shape | None = None
    kept: KeptUnits | None = None
    kept_tokens: list[int] | None = None  # The source's ids.
    small_tables: bool = False  # Its size needs the output layer in 4 bits.
    result_is_cut: bool = False  # There was no training, or it did harm.
    gates: dict[str, dict[str, float]] | None = None

    # Of self-play. Round 0 stands for the model that the run starts from.
    rounds: dict[int, Round] | None = None
    best_round: int | None = None

    @field_serializer("source_shape", "shape")
    def _sizes_in_use(self, shape: Shape | None) -> dict[str, int] | None:
        return None if shape is None else shape.as_dict()

    @property
    def in_4_bits(self) -> bool:
        key = "model.load_in_4bit"
        return bool(self.identity.get(key) or (self.memory and key in self.memory.plan.overrides))

    def chose(self, given: str, duration: str) -> None:
        self.durations = {**self.durations, given: duration}
        if "max_duration" in self.identity:
            self.identity["max_duration"] = duration

    @property
    def holds_work(self) -> bool:
        """Whether the run has left more than measurements, even if it has no checkpoint."""
        return self.kept is not None or self.rounds is not None or self.finished is not None

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

    def text(self) -> str:
        return json.dumps(checked.with_checksum(self.as_json()), indent=2, allow_nan=False) + "\n"

    @classmethod
    def parse(cls, text: bytes, path: str) -> "RunRecord | None":
        """Return the record, or None if it is damaged."""
        try:
            contents = json.loads(text)
            if not checked.is_intact(contents, required=1 < contents["version"] <= VERSION):
                return None
            contents.pop(checked.KEY, None)
            if contents["version"] <= VERSION:
                return cls.model_validate(contents)
        except (ValidationError, ValueError, KeyError, TypeError):
            return None
        raise InputError(f"{path}: it has format version {contents['version']}. Upgrade composer-ext to read it.")

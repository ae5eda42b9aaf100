"""In-context learning tasks in llm-foundry's formats, as texts whose likelihoods answer each question."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from composer_ext.data.reading import records
from composer_ext.errors import ConfigError, DataError

KINDS = ("multiple_choice", "schema", "language_modeling")
_NO_EFFECT = ("batch_size", "metric_names")  # On the score.


class Question(NamedTuple):
    options: list[tuple[str, str]]  # Each is a context and its continuation.
    gold: int


@dataclass(frozen=True)
class Task:
    """The fields are llm-foundry's keys."""

    label: str
    dataset_uri: str
    icl_task_type: str
    num_fewshot: int
    prompt_string: str = ""
    prelimiter: str = ""
    example_delimiter: str = "\n"
    continuation_delimiter: str = " "
    fewshot_random_seed: int = 1234
    max_seq_len: int | None = None

    @property
    def name(self) -> str:
        return f"{self.label}/{self.num_fewshot}-shot"

    def questions(self) -> list[Question]:
        """Return them with the prompt and the examples in their contexts."""
        plain = [self._question(record) for record in records.read(Path(self.dataset_uri).expanduser(), _FIELDS)]
        if not plain:
            raise DataError(f"{self.dataset_uri}, line 1: it has no questions.")
        rng = random.Random(self.fewshot_random_seed)
        result = []
        for number, question in enumerate(plain):
            drawn = rng.sample(range(len(plain)), min(self.num_fewshot + 1, len(plain)))
            examples = [plain[other] for other in drawn if other != number][: self.num_fewshot]
            before = [self.prompt_string] * bool(self.prompt_string)
            before += ["".join(example.options[example.gold]) for example in examples]
            options = [
                (self.example_delimiter.join([*before, context]).rstrip(), f" {continuation}")
                for context, continuation in question.options
            ]
            result.append(Question(options, question.gold))
        return result

    def _question(self, record: records.Record) -> Question:
        value = record.value
        try:
            if self.icl_task_type == "multiple_choice":
                options, gold = (
                    [(value["query"].strip(), choice) for choice in _listed(value["choices"])],
                    value["gold"],
                )
            elif self.icl_task_type == "schema":
                options = [(context, value["continuation"].strip()) for context in _listed(value["context_options"])]
                gold = value["gold"]
            else:
                options, gold = [(value["context"].strip(), value["continuation"].strip())], 0
            if type(gold) is not int or not 0 <= gold < len(options):
                raise DataError(f"{record.where}: gold must be from 0 to {len(options) - 1}; found {gold!r:.60}.")
            return Question(
                [(self.prelimiter + text + self.continuation_delimiter, rest.lstrip(" ")) for text, rest in options],
                gold,
            )
        except (KeyError, TypeError, AttributeError):
            raise DataError(
                f"{record.where}: a {self.icl_task_type} question needs {_NEEDS[self.icl_task_type]}."
            ) from None


_FIELDS = ("query", "choices", "gold", "context", "context_options", "continuation")
_NEEDS = {
    "multiple_choice": "a query, a list of texts as choices, and gold",
    "schema": "a list of texts as context_options, a continuation, and gold",
    "language_modeling": "a context and a continuation",
}


def _listed(value: Any) -> list[str]:
    if not isinstance(value, list):
        raise TypeError
    return value


def why_not_ours(entry: Mapping[str, Any]) -> str | None:
    """Say why only llm-foundry can score an entry of `icl_tasks`."""
    known = (*(field.name for field in fields(Task)), *_NO_EFFECT)
    if unknown := [key for key, value in entry.items() if key not in known and value]:
        return f"it has the key {unknown[0]}"
    if entry.get("icl_task_type") not in KINDS:
        return f"its icl_task_type is none of {', '.join(KINDS)}"
    if "://" in str(entry.get("dataset_uri")) or not records.format_of(Path(str(entry.get("dataset_uri")))):
        return "its dataset_uri is no local file"
    return None


def tasks_of(entry: Mapping[str, Any]) -> list[Task]:
    """Return one for each number of examples."""
    shots = entry.get("num_fewshot", [0])
    shots = shots if isinstance(shots, list) else [shots]
    if not all(type(count) is int and count >= 0 for count in shots):
        raise ConfigError(f"icl_tasks: num_fewshot must list whole numbers, such as [0, 5]; found {shots}.")
    if not entry.get("label"):
        raise ConfigError("icl_tasks: each task needs a label.")
    if not Path(entry["dataset_uri"]).expanduser().is_file():
        raise ConfigError(f"icl_tasks: there is no file {entry['dataset_uri']}.")
    given = {field.name: entry[field.name] for field in fields(Task) if entry.get(field.name) is not None}
    return [Task(**{**given, "num_fewshot": count}) for count in shots]

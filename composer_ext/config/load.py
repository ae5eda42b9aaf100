"""Read a recipe and its `key=value` overrides into a checked `Config`."""

import json
import re
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from composer_ext.config import interpolation, names
from composer_ext.config.schema import SIZED_KEYS, Config, Model
from composer_ext.errors import ConfigError, first_line, suggest
from composer_ext.files import printable

# llm-foundry's keys that have no effect to honour here, and what to do instead.
_REFUSED = {
    "save_weights_only": "checkpoints always hold all that a resume needs; huggingface/ has the weights alone.",
    "save_filename": "checkpoints have Composer's default names.",
    "save_latest_filename": "the link to the newest checkpoint is always latest-rank0.pt.",
    "device_train_batch_size": "it follows from global_train_batch_size.",
    "code_paths": "install your components as llm-foundry plug-ins.",
    "tp_config": "tensor parallelism is not supported.",
}
_MOST_BYTES = 1 << 20
_MOST_VALUES = 20_000
_DEEPEST = 32
_EVAL_KEYS = """data_local max_seq_len eval_sequences device_eval_batch_size precision seed model tokenizer eval_prompts
    eval_answers icl_tasks icl_seq_len icl_subset_num_batches memory.offload_weights""".split()


def bundled_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "yamls" if (package / "yamls").is_dir() else package.parent / "yamls"  # A wheel, or a checkout.
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load(recipe: str, overrides: Sequence[str] = ()) -> Config:
    """Return the config of `recipe`, a path or a bundled name. Nothing but the recipe is read."""
    return _validated(*_read(recipe), overrides)


def load_for_eval(model: str, overrides: Sequence[str], defaults: Mapping[str, Any] | None = None) -> Config:
    """Return a config that measures `model` as the bundled recipes do, but for any other `defaults`."""
    for override in overrides:
        key, _, _ = override.partition("=")
        if not {key, key.split(".")[0]} & set(_EVAL_KEYS):
            raise ConfigError(f"{key}: eval and export do not take this key. {suggest(key, _EVAL_KEYS)}")
    _require_utf8(model)
    both = _read("continue_pretrain")
    for recipe in both:
        recipe.model.pretrained_model_name_or_path = interpolation.escaped(model)
        del recipe.eval_interval
    for key, value in interpolation.escaped(dict(defaults or {})).items():
        both[0][key], both[1][key] = value, None if value is None else str(value)
    return _validated(*both, overrides)


def overridden(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Return `config` with other values under some dotted keys."""
    values = config.model_dump(exclude_unset=True)  # The planner leaves alone what was given.
    for key, value in overrides.items():
        *sections, name = key.split(".")
        parent = values
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[name] = value
    return Config.model_validate(values)


def _validated(merged: DictConfig, as_text: DictConfig, overrides: Sequence[str]) -> Config:
    _refuse_llm_shearing(merged)
    for override in overrides:
        _override(merged, as_text, override)
    written: Any = OmegaConf.to_container(merged)
    if (written.get("train_loader") or written.get("eval_loader")) and written.get("max_seq_len") == "auto":
        merged.max_seq_len = Config.model_fields["max_seq_len"].default  # A loader may refer to it.
    try:
        with interpolation.bounded():
            names.restore(merged, as_text)
            values = interpolation.resolved(merged)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {first_line(error)}") from None
    except RecursionError:
        raise ConfigError("A section of the recipe holds itself, through a ${...}.") from None
    for key in ("icl_tasks", "eval_gauntlet"):
        if isinstance(values.get(key), str) and values[key].lower() != "none":
            values[key] = _section_from_file(values[key], key)
    try:
        config = Config.model_validate(_normalized(values, Config))
    except ValidationError as error:
        raise ConfigError(_explain(error)) from None
    if not config.model.is_mpt:
        if config.model.model_extra:
            key = next(iter(config.model.model_extra))
            raise ConfigError(f"model.{key}: unknown key. {suggest(key, Model.model_fields)}")
        if not config.source:
            raise ConfigError("model.pretrained_model_name_or_path: this key is required.")
    return config


def _section_from_file(name: str, key: str) -> Any:
    """llm-foundry takes the path of a YAML file that has the section under the same key."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise ConfigError(f"{key}: there is no file {name}.")
    contents, _ = _read(str(path))
    try:
        with interpolation.bounded():
            section = interpolation.resolved(contents.get(key))
    except OmegaConfBaseException as error:
        raise ConfigError(f"{path}: {error.full_key}: {first_line(error)}") from None
    if not isinstance(section, dict | list):
        raise ConfigError(f"{key}: {name} has no section {key}.")
    return section


def _refuse_llm_shearing(recipe: DictConfig) -> None:
    """Nearly all its keys are unknown here, and a list of them would not help."""
    written: Any = OmegaConf.to_container(recipe)
    model = written.get("model")
    if isinstance(model, dict) and (str(model.get("name")).startswith("mosaic_") or "l0_module" in model):
        raise ConfigError(
            "model: this is a recipe for LLM-Shearing, whose keys differ from ours.\n"
            "docs/recipes.md maps them. Its targets are bundled as sheared_llama_2.7b, _1.3b and _370m."
        )


def _read(recipe: str) -> tuple[DictConfig, DictConfig]:
    """Return the recipe as YAML reads it, and with every value as text."""
    path = Path(recipe) if Path(recipe).is_file() else bundled_recipes().get(recipe)
    if path is None:
        raise ConfigError(f"{recipe}: there is no such file or bundled recipe. {suggest(recipe, bundled_recipes())}")
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ConfigError(f"{path}: this is over {_MOST_BYTES:,} bytes, too large for a recipe.")
    try:
        text = _without_paste_artifacts(data.decode(json.detect_encoding(data)))
        _check_size(text, path)
        contents = OmegaConf.create(text)
        as_text = OmegaConf.create(names.read_as_text(text) if isinstance(contents, DictConfig) and contents else {})
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise ConfigError(f"{path}, line {line}: this is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        raise ConfigError(f"{path}: this is not a recipe: {first_line(error)}") from None
    if not isinstance(contents, DictConfig) or not contents:
        raise ConfigError(f"{path}, line 1: expected keys and values, as in yamls/prune.yaml.")
    return contents, as_text


def _without_paste_artifacts(text: str) -> str:
    """Undo what copying from a web page adds: Markdown's fences, and no-break spaces in indents and after keys."""
    text = re.sub(r"(?m)^```.*", "", text)
    return re.sub(r"(?m)^[ \xa0]*([\w.]+:[ \xa0]+)?", lambda match: match[0].replace("\xa0", " "), text)


def _check_size(text: str, path: Path) -> None:
    """Refuse deep nesting, and aliases that multiply, before anything is built from them."""
    count = 0  # Of keys and values so far, with every alias expanded.
    open_collections: list[tuple[str | None, int]] = []  # Each one's anchor, and the count at its start.
    size_of_anchor: dict[str | None, int] = {}
    for event in yaml.parse(text):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_at_start = open_collections.pop()
            size_of_anchor[anchor] = count - count_at_start
        count += size_of_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > _DEEPEST or count > _MOST_VALUES:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise ConfigError(
                f"{path}, line {line}: a recipe may nest {_DEEPEST} deep and hold {_MOST_VALUES:,} keys and values."
            )


def _require_utf8(argument: str) -> None:
    if printable(argument) != argument:
        raise ConfigError(f"{printable(argument)}: this is not UTF-8. Rename the file or folder, or link to it.")


def _override(config: DictConfig, as_text: DictConfig, override: str) -> None:
    _require_utf8(override)
    key, equals, value = override.partition("=")
    if not equals or not key.strip("."):
        raise ConfigError(f"{override}: an override is written key=value, with no spaces around the =.")
    try:
        config.merge_with_dotlist([override])
        OmegaConf.update(as_text, key, names.read_as_text(value))
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise ConfigError(f"{key}: this override cannot be applied: {first_line(error)}") from None


def _section_in(annotation: Any) -> type[BaseModel] | None:
    """Return the config section that a field's type names, such as `Model` in `Model | None`."""
    options = (annotation, *typing.get_args(annotation))
    return next((kind for kind in options if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def _keywords(annotation: Any) -> list[str]:
    """Return the strings of every `Literal` in a field's type."""
    if typing.get_origin(annotation) is typing.Literal:
        return [word for word in typing.get_args(annotation) if isinstance(word, str)]
    return [word for kind in typing.get_args(annotation) for word in _keywords(kind)]


def _normalized(values: dict[Any, Any], section: type[BaseModel]) -> dict[Any, Any]:
    """Leave out the keys that are null, so that they take their defaults, and put keywords in lower case.

    People also write None for null, and false where a key takes no truth value.
    """
    result = {}
    for key, value in values.items():
        if field := section.model_fields.get(key):
            kinds = typing.get_args(field.annotation)
            false_means_null = type(None) in kinds and bool not in kinds
            if value is None or value in ("None", "none") or (false_means_null and value is False):
                continue
            if key in (each.rpartition(".")[2] for each in SIZED_KEYS) and str(value).lower() == "auto":
                continue
            subsection = _section_in(field.annotation)
            if isinstance(value, dict) and subsection is not None:
                value = _normalized(value, subsection)
            elif isinstance(value, str) and value.lower() in _keywords(field.annotation):
                value = value.lower()
        elif key in _REFUSED and not value:  # Turning off what is not supported is harmless.
            continue
        result[key] = value
    return result


class _Location(typing.NamedTuple):
    """The key that a validation error is about."""

    path: list[str]
    sibling_keys: list[str]  # All keys of its section.
    keywords: list[str]  # The words that it accepts.


def _locate(parts: Sequence[str | int]) -> _Location:
    section: type[BaseModel] | None = Config
    path: list[str] = []
    sibling_keys: list[str] = []
    keywords: list[str] = []
    for part in map(str, parts):
        if section is None:  # The rest names an alternative of a union, not a key.
            break
        path.append(part)
        sibling_keys = list(section.model_fields)
        annotation = section.model_fields[part].annotation if part in sibling_keys else None
        section = _section_in(annotation)
        keywords = _keywords(annotation)
    return _Location(path, sibling_keys, keywords)


def _literal_choices(expected: str) -> list[str]:
    """Read pydantic's `'a', 'b' or 'c'` as a list."""
    return [choice.strip("'") for choice in expected.replace(" or ", ", ").split(", ")]


def _explain(error: ValidationError) -> str:
    problems: dict[str, str] = {}
    # Unknown keys go first: a misspelt key is also a missing one, and the user needs to hear of the misspelling.
    for detail in sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden"):
        path, sibling_keys, keywords = _locate(detail["loc"])
        key = ".".join(path)
        choices = _literal_choices(detail["ctx"]["expected"]) if detail["type"] == "literal_error" else []
        if detail["type"] == "extra_forbidden":
            if key in _REFUSED:
                problems[key] = f"remove this key: {_REFUSED[key]}"
            else:
                problems[key] = f"unknown key. {suggest(path[-1], sibling_keys)}"
        elif detail["type"] == "missing":
            problems[key] = "this key is required."
        elif len(choices) > 1:
            problems.setdefault(key, f"{detail['input']!r} is not known. {suggest(detail['input'], choices)}")
        else:
            reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            if detail["type"] in ("model_type", "dict_type"):
                reason = "it should hold keys and values"
            others = ""
            if keywords and detail["type"] != "literal_error":
                others = f" It can also be {' or '.join(keywords)}."
            problems.setdefault(key, f"{detail['input']!r:.60} is not valid: {reason}.{others}")
    return "\n".join(f"{key}: {problem}" for key, problem in list(problems.items())[:5])

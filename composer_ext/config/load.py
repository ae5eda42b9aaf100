"""Read a recipe and its `key=value` overrides into a checked `Config`."""

import functools
import operator
import re
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from composer_ext.config.schema import Config, Model
from composer_ext.errors import ConfigError, first_line, suggest
from composer_ext.files import encoding_of

# llm-foundry's keys that have no effect to honour here, and what to do instead.
_REFUSED = {
    "save_overwrite": "a run never overwrites checkpoints. Choose another save_folder, or delete this one.",
    "save_weights_only": "checkpoints always hold all that a resume needs; huggingface/ has the weights alone.",
    "save_filename": "checkpoints have Composer's default names.",
    "save_latest_filename": "the link to the newest checkpoint is always latest-rank0.pt.",
    "device_train_batch_size": "it follows from global_train_batch_size.",
    "eval_gauntlet": "run llm-foundry's eval on the exported model.",
    "code_paths": "install your components as llm-foundry plug-ins.",
    "tp_config": "tensor parallelism is not supported.",
}
_MOST_BYTES, _MOST_VALUES, _DEEPEST = 1 << 20, 20_000, 32
_EVAL_KEYS = "data_local max_seq_len eval_sequences device_eval_batch_size precision seed model tokenizer".split()


def bundled_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "yamls" if (package / "yamls").is_dir() else package.parent / "yamls"  # A wheel, or a checkout.
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load(recipe: str, overrides: Sequence[str] = ()) -> Config:
    """Return the config of `recipe`, a path or a bundled name. Nothing but the recipe is read."""
    return _validated(_read(recipe), overrides)


def load_for_eval(model: str, overrides: Sequence[str]) -> Config:
    """Return a config that measures `model` as the bundled recipes do."""
    for override in overrides:
        key = override.partition("=")[0]
        if key.split(".")[0] not in _EVAL_KEYS:
            raise ConfigError(f"{key}: eval does not take this key. {suggest(key, _EVAL_KEYS)}")
    recipe = _read("continue_pretrain")
    recipe.model.pretrained_model_name_or_path = model.replace("${", "\\${")
    return _validated(recipe, overrides)


def overridden(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Return `config` with other values under some dotted keys."""
    values = config.model_dump()
    for key, value in overrides.items():
        *sections, name = key.split(".")
        functools.reduce(operator.getitem, sections, values)[name] = value
    return Config.model_validate(values)


def _validated(merged: DictConfig, overrides: Sequence[str]) -> Config:
    for override in overrides:
        _override(merged, override)
    try:
        values = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {first_line(error)}") from None
    assert isinstance(values, dict)
    try:
        config = Config.model_validate(_nulls(values, Config))
    except ValidationError as error:
        raise ConfigError(_explain(error)) from None
    if not config.model.is_mpt:
        for key in config.model.model_extra or ():
            raise ConfigError(f"model.{key}: unknown key. {suggest(key, Model.model_fields)}")
        if not config.source:
            raise ConfigError("model.pretrained_model_name_or_path: this key is required.")
    return config


def _read(recipe: str) -> DictConfig:
    path = Path(recipe) if Path(recipe).is_file() else bundled_recipes().get(recipe)
    if path is None:
        raise ConfigError(f"{recipe}: there is no such file or bundled recipe. {suggest(recipe, bundled_recipes())}")
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ConfigError(f"{path}: this is over {_MOST_BYTES:,} bytes, too large for a recipe.")
    try:
        text = _as_typed(data.decode(encoding_of(data)))
        _check_size(text, path)
        contents = OmegaConf.create(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cure = " Indent with spaces, not tabs." * ("'\\t'" in str(error.problem))
        raise ConfigError(f"{path}, line {line}: this is not valid YAML: {error.problem}.{cure}") from None
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        raise ConfigError(f"{path}: this is not a recipe: {first_line(error)}") from None
    if not isinstance(contents, DictConfig) or not contents:
        raise ConfigError(f"{path}, line 1: expected keys and values, as in yamls/prune.yaml.")
    return contents


def _as_typed(text: str) -> str:
    """Undo what copying from a web page adds: Markdown's fences, and no-break spaces in indents and after keys."""
    text = re.sub(r"(?m)^```.*", "", text)
    return re.sub(r"(?m)^[ \xa0]*([\w.]+:[ \xa0]+)?", lambda match: match[0].replace("\xa0", " "), text)


def _check_size(text: str, path: Path) -> None:
    """Refuse deep nesting, and aliases that multiply, before anything is built from them."""
    values, opened, sizes = 0, [], {}
    for event in yaml.parse(text):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > _DEEPEST or values > _MOST_VALUES:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise ConfigError(
                f"{path}, line {line}: a recipe may nest {_DEEPEST} deep and hold {_MOST_VALUES:,} keys and values."
            )


def _override(config: DictConfig, override: str) -> None:
    key, equals, _ = override.partition("=")
    if not equals or not key.strip("."):
        raise ConfigError(f"{override}: an override is written key=value, with no spaces around the =.")
    try:
        config.merge_with_dotlist([override])
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise ConfigError(f"{key}: this override cannot be applied: {first_line(error)}") from None


def _section_in(annotation: Any) -> type[BaseModel] | None:
    options = (annotation, *typing.get_args(annotation))
    return next((kind for kind in options if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def _keywords(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return [word for word in typing.get_args(annotation) if isinstance(word, str)]
    return [word for kind in typing.get_args(annotation) for word in _keywords(kind)]


def _nulls(values: dict[Any, Any], section: type[BaseModel]) -> dict[Any, Any]:
    """Treat null as unset. People also write None for it, and false where a key takes no truth value."""
    result = {}
    for key, value in values.items():
        if field := section.model_fields.get(key):
            kinds = typing.get_args(field.annotation)
            optional = type(None) in kinds and bool not in kinds
            if value is None or value in ("None", "none") or (optional and value is False):
                continue
            if isinstance(value, dict) and (inner := _section_in(field.annotation)):
                value = _nulls(value, inner)
            elif isinstance(value, str) and value.lower() in _keywords(field.annotation):
                value = value.lower()
        elif key in _REFUSED and not value:  # Off, which it always is.
            continue
        result[key] = value
    return result


def _explain(error: ValidationError) -> str:
    problems: dict[str, str] = {}
    # A misspelt key is also a missing one, and the misspelling is what the user needs to hear of.
    for detail in sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden"):
        section: type[BaseModel] | None = Config
        path: list[str] = []
        known: list[str] = []
        words: list[str] = []
        for part in map(str, detail["loc"]):
            if section is None:  # The rest names an alternative of a union, not a key.
                break
            path.append(part)
            known = list(section.model_fields)
            annotation = section.model_fields[part].annotation if part in known else None
            section, words = _section_in(annotation), _keywords(annotation)
        key = ".".join(path)
        if detail["type"] == "extra_forbidden":
            refusal = _REFUSED.get(key)
            problems[key] = f"remove this key: {refusal}" if refusal else f"unknown key. {suggest(path[-1], known)}"
        elif detail["type"] == "missing":
            problems[key] = "this key is required."
        elif detail["type"] == "literal_error" and ", " in (
            expected := detail["ctx"]["expected"].replace(" or ", ", ")
        ):
            choices = [choice.strip("'") for choice in expected.split(", ")]
            problems.setdefault(key, f"{detail['input']!r} is not known. {suggest(detail['input'], choices)}")
        else:
            reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            reason = "it should hold keys and values" if detail["type"] in ("model_type", "dict_type") else reason
            others = f" It can also be {' or '.join(words)}." if words and detail["type"] != "literal_error" else ""
            problems.setdefault(key, f"{detail['input']!r:.60} is not valid: {reason}.{others}")
    return "\n".join(f"{key}: {problem}" for key, problem in list(problems.items())[:5])

"""The arguments of llm-foundry's `hf_checkpointer`, which our own export honours."""

from typing import Any, Literal

from pydantic import ValidationError

from composer_ext.config.schema import Config, Interval, Section, Text
from composer_ext.errors import ConfigError, suggest

NAME = "hf_checkpointer"
_KEY = f"callbacks.{NAME}"


class Settings(Section):
    save_folder: Text
    save_interval: Interval
    huggingface_folder_name: Text = "ba{batch}"
    precision: Literal["float32", "float16", "bfloat16"] = "float32"
    overwrite: bool = True  # Either way, only an export that is as it was written is ever replaced.

    def location(self, run_name: str) -> str:
        return self.save_folder.format(run_name=run_name)

    def folder_name(self, run_name: str, time: dict[str, Any]) -> str:
        return self.huggingface_folder_name.format(run_name=run_name, **time)


def settings_of(config: Config) -> Settings | None:
    arguments = config.callbacks.get(NAME)
    if arguments is None:
        return None
    try:
        settings = Settings.model_validate({key: value for key, value in arguments.items() if value is not None})
    except ValidationError as error:
        detail = max(error.errors(), key=lambda detail: detail["type"] == "extra_forbidden")
        key, problem = detail["loc"][0], f"{detail['msg'].removeprefix('Value error, ')}."
        if detail["type"] == "extra_forbidden":
            problem = f"our export has no such key. {suggest(key, Settings.model_fields)}"
        elif detail["type"] == "missing":
            problem = "this key is required."
        raise ConfigError(f"{_KEY}.{key}: {problem}") from None
    try:
        settings.location(config.run_name)
        settings.folder_name(config.run_name, dict.fromkeys(("epoch", "batch", "sample", "token"), 0))
    except (KeyError, IndexError, ValueError) as error:
        raise ConfigError(
            f"{_KEY}: the placeholder {error} is not known. save_folder takes {{run_name}}, and "
            "huggingface_folder_name also {epoch}, {batch}, {sample} and {token}."
        ) from None
    return settings

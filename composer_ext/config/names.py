"""Keep names as they were typed. YAML reads `1.10` as 1.1, `0123` as 83 and `no` as false.

So a recipe is read twice, once as YAML has it and once with every value as text, and names are taken from the second.
"""

from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from composer_ext.config.interpolation import escaped, resolved

_ALWAYS_NAMES = ("run_name", "save_folder")
# For these, false is one way to write null.
_OPTIONAL_NAMES = (
    "data_local",
    "load_path",
    "model.pretrained_model_name_or_path",
    "model.revision",
    "tokenizer.name",
    "distill.teacher",
    "memory.offload_folder",
    "mixture.reference_models",
)
_BY_DOMAIN = ("mixture.proportions", "mixture.reference_losses")


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers = {
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_as_text(text: str) -> Any:
    return yaml.load(text, _TextLoader)


def restore(config: DictConfig, as_text: DictConfig) -> None:
    """Replace the names in `config` by those in `as_text`. Other keys that refer to them then get those too."""
    for key in (*_ALWAYS_NAMES, *_OPTIONAL_NAMES):
        value = _select(config, key)
        is_unset = value is None or (value is False and key not in _ALWAYS_NAMES)
        if not is_unset and not _is_text(value) and not _is_another_setting(config, key):
            OmegaConf.update(config, key, escaped(_select(as_text, key)), merge=False)
    for key in _BY_DOMAIN:
        numbers = _select(as_text, key)  # The schema reads them from their text.
        if isinstance(numbers, dict) and isinstance(_select(config, key), dict):
            OmegaConf.update(config, key, None, merge=False)
            OmegaConf.update(config, key, numbers, merge=False)


def _is_text(value: Any) -> bool:
    """Such a name stays as it is, so `lr${optimizer.lr}` names one folder however the rate is spelt."""
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


def _is_another_setting(config: DictConfig, key: str) -> bool:
    """Whether the name is a reference such as `${optimizer.lr}`, whose number is meant as a number."""
    written: Any = OmegaConf.to_container(config)
    for part in key.split("."):
        written = written.get(part) if isinstance(written, dict) else None
    return isinstance(written, str) and not written.startswith("${variables.")


def _select(config: DictConfig, key: str) -> Any:
    *sections, name = key.split(".")
    section: Any = config
    for part in sections:
        section = section.get(part) if isinstance(section, DictConfig) else None
    value = section.get(name) if isinstance(section, DictConfig) else None
    return resolved(value)

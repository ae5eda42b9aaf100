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
        if value is not None and (value is not False or key in _ALWAYS_NAMES):
            OmegaConf.update(config, key, escaped(_select(as_text, key)), merge=False)
    for key in _BY_DOMAIN:
        numbers = _select(as_text, key)  # The schema reads them from their text.
        if isinstance(numbers, dict) and isinstance(_select(config, key), dict):
            OmegaConf.update(config, key, None, merge=False)
            OmegaConf.update(config, key, numbers, merge=False)


def _select(config: DictConfig, key: str) -> Any:
    *sections, name = key.split(".")
    section: Any = config
    for part in sections:
        section = section.get(part) if isinstance(section, DictConfig) else None
    value = section.get(name) if isinstance(section, DictConfig) else None
    return resolved(value)

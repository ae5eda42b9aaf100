"""config.yaml: the settings that a run really used, as a recipe that resumes it."""

from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf

from composer_ext import files
from composer_ext.config.interpolation import escaped
from composer_ext.config.job import Job


def text(given: Job, applied: Mapping[str, Any], comments: list[str]) -> str:
    """`applied` has the values of keys that a later start cannot apply anew.

    What the memory plan or a loaded optimizer changed goes in `comments`, so that the file resumes the run anywhere.
    """
    values = {**given.config.model_dump(exclude={"variables"}), **applied}
    for key in given.unused:
        *sections, name = key.split(".")
        section = values
        for part in sections:
            section = section[part]
        del section[name]
    body = "".join(f"# {comment}\n" for comment in comments) + OmegaConf.to_yaml(escaped(values))
    return _first_line(body) + body


def is_unedited(contents: bytes) -> bool:
    first_line, _, body = contents.decode(errors="replace").partition("\n")
    return f"{first_line}\n" == _first_line(body)


def _first_line(body: str) -> str:
    return f"# Written by composer-ext. If this is edited, the next start keeps a copy. ({files.fingerprint(body)})\n"

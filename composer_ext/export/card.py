"""The model card of an export. It holds no path and no text of the user's."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import yaml

from composer_ext.models import hub
from composer_ext.models.formats import Format

_LICENCE_KEYS = ("license", "license_name", "license_link")


class Origin(NamedTuple):
    """Where a model came from."""

    base_model: str | None  # Its name on the hub, if it has one.
    licence: dict[str, str]
    steps: list[str]  # What was done to it since, each in a few words.

    @classmethod
    def of(cls, name: str, revision: str | None) -> "Origin":
        """Go by the model's own card. A hub model has a `revision`."""
        path, header = hub.other_file(name, "README.md", revision), {}
        if path and (found := re.match(r"\s*---\s*\n(.*?)\n---", path.read_text("utf-8-sig", "replace"), re.DOTALL)):
            try:
                header = dict(yaml.safe_load(found[1]))
            except (yaml.YAMLError, TypeError, ValueError):
                header = {}
        named = header.get("base_model")
        base_model = (
            name if revision else named if isinstance(named, str) and re.fullmatch(r"[\w.-]+/[\w.-]+", named) else None
        )
        return cls(base_model, {key: str(header[key]) for key in _LICENCE_KEYS if header.get(key)}, [])

    def in_gguf(self) -> dict[str, str]:
        licence = {key.replace("_", "."): value for key, value in self.licence.items()}
        return {"name": (self.base_model or "model").rpartition("/")[2], **licence}


def text(origin: Origin, format: Format, how_to_run: str, figures: Mapping[str, Any]) -> str:
    header: dict[str, Any] = {
        **origin.licence,
        "pipeline_tag": "text-generation",
        "tags": ["composer-ext", format.name],
    }
    header["library_name"] = "gguf" if format.is_gguf else "transformers"
    if origin.base_model:  # The hub has no word for pruning.
        header |= {"base_model": origin.base_model, "base_model_relation": "finetune" if origin.steps else "quantized"}
    source = (
        f"[{origin.base_model}](https://huggingface.co/{origin.base_model})" if origin.base_model else "a local model"
    )
    licence = origin.licence.get("license_name") or origin.licence.get("license")
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n",
            f"# {origin.in_gguf()['name']} in {format.name}\n",
            f"composer-ext made this from {source}, by these steps:\n",
            *(f"1. {step}" for step in [*origin.steps, f"Export in `{format.name}`"]),
            f"\nThe source's licence applies: {licence}."
            if licence
            else "\nThe source names no licence. Its terms apply.",
            "\n| Figure | Value |\n|---|---|",
            *(f"| {name} | {value} |" for name, value in figures.items()),
            "\nLosses were measured on this export's own weights, with held-out data that is not published here.",
            f"\n```sh\n{how_to_run}\n```\n",
        ]
    )

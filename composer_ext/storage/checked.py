"""JSON objects that carry their own checksum, since a changed digit leaves JSON valid."""

import json
from pathlib import Path
from typing import Any

from composer_ext import files

KEY = "checksum"


def with_checksum(contents: dict[str, Any]) -> dict[str, Any]:
    as_read_back = json.loads(json.dumps(contents))
    return {**contents, KEY: files.fingerprint(as_read_back)}


def is_intact(contents: Any, required: bool = True) -> bool:
    """Unless a checksum is `required`, an object with none passes: the first release wrote none."""
    if not isinstance(contents, dict):
        return False
    if KEY not in contents:
        return not required
    return bool(contents[KEY] == files.fingerprint({key: value for key, value in contents.items() if key != KEY}))


def write(path: Path, contents: dict[str, Any]) -> None:
    files.write_json(path, with_checksum(contents))


def read(path: Path) -> dict[str, Any] | None:
    """Return the object, or None if the file is missing or damaged."""
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return contents if is_intact(contents) else None

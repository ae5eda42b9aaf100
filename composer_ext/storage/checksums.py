"""The list of a folder's files with their checksums, kept inside it."""

from pathlib import Path

from composer_ext import files
from composer_ext.storage import checked

NAME = ".checksums.json"
VERSION = 1


def write(folder: Path) -> None:
    checksums = {name: files.checksum(folder / name) for name in _names(folder)}
    checked.write(folder / NAME, {"version": VERSION, "files": checksums})


def problem(folder: Path, suffix: str = "") -> str | None:
    """Describe the first listed file that is not as it was written. With `suffix`, check only such files."""
    listed = checked.read(folder / NAME)
    if listed is None:
        return f"{folder / NAME}: this list of checksums is missing or damaged."
    for name, checksum in listed["files"].items():
        if not name.endswith(suffix):
            continue
        if not (folder / name).is_file():
            return f"{folder / name}: this file is missing."
        if files.checksum(folder / name) != checksum:
            return f"{folder / name}: its contents have changed since it was saved (wrong checksum)."
    return None


def is_untouched(folder: Path) -> bool:
    """Whether the folder holds just what was written, so that nothing of the user's would go with it."""
    listed = checked.read(folder / NAME)
    return listed is not None and list(listed["files"]) == _names(folder) and problem(folder) is None


def _names(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if not path.is_dir() and path != folder / NAME)
    return sorted(path.relative_to(folder).as_posix() for path in paths)

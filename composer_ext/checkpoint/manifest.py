"""The manifest that lists a checkpoint's files with their checksums, and the check against it."""

import json
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from composer_ext import files
from composer_ext.errors import CheckpointError, InputError, first_line
from composer_ext.storage import checked

NAME = "manifest.json"
VERSION = 1


class Entry(NamedTuple):
    size: int
    checksum: str


def name_for(checkpoint: str) -> str:
    """Return where a checkpoint's manifest lies: beside a file, or inside a folder."""
    return f"{checkpoint}.{NAME}" if checkpoint.endswith(".pt") else f"{checkpoint}/{NAME}"


def describe(file: Path) -> dict[str, Any]:
    return {"bytes": file.stat().st_size, "xxh3_128": files.checksum(file)}


def text(format_: str, entries: dict[str, dict[str, Any]]) -> str:
    return json.dumps(checked.with_checksum({"version": VERSION, "format": format_, "files": entries}), indent=2) + "\n"


def format_of(path: Path) -> str:
    """Tell a checkpoint's format from its files."""
    if path.is_file():
        return "full"
    if not path.exists():
        problem = "it is a link that leads nowhere" if path.is_symlink() else "there is no such checkpoint"
        raise CheckpointError(f"{path}: {problem}.")
    # In an object store, a sharded save that failed may have left files beside the local one that replaced it.
    if (path / "index.json").exists() or any(path.glob("rank*.safetensors")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            return "sharded" if json.loads((path / NAME).read_bytes())["format"] == "sharded" else "local"
        return "local"
    if (path / ".metadata").exists() or any(path.glob("*.distcp")):
        return "sharded"
    raise CheckpointError(f"{path}: this folder holds no checkpoint files.")


def verify(path: Path, part: int = 0, parts: int = 1) -> None:
    """Raise an error that names the first damaged file. Several callers can each check one `part` of the files."""
    format_ = format_of(path)
    path = path.resolve()
    manifest = Path(f"{path}.{NAME}") if format_ == "full" else path / NAME
    if format_ != "local" and not manifest.exists():
        _verify_stock(path, part, parts)
        return
    for name, expected in sorted(entries(manifest).items())[part::parts]:
        verify_file(path if format_ == "full" else path / name, expected)


def verify_file(file: Path, expected: Entry) -> None:
    if not file.is_file():
        raise CheckpointError(f"{file}: this file is missing.")
    size = file.stat().st_size
    if size != expected.size:
        raise CheckpointError(f"{file}: it has {size:,} bytes, but {expected.size:,} were saved.")
    if files.checksum(file) != expected.checksum:
        raise CheckpointError(f"{file}: its contents have changed since it was saved (wrong checksum).")


def entries(manifest: Path) -> dict[str, Entry]:
    try:
        contents = json.loads(manifest.read_bytes())
        if not checked.is_intact(contents, required=False):
            raise ValueError("its checksum is wrong")
        if contents["version"] <= VERSION:
            return {name: Entry(int(entry["bytes"]), entry["xxh3_128"]) for name, entry in contents["files"].items()}
    except FileNotFoundError:
        raise CheckpointError(f"{manifest}: this file is missing.") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{manifest}: this manifest is damaged: {first_line(error)}") from None
    # Not a CheckpointError: autoresume must not pass over newer work as if it were damaged.
    raise InputError(f"{manifest}: it has format version {contents['version']}. Upgrade composer-ext to read it.")


def _verify_stock(path: Path, part: int, parts: int) -> None:
    """Composer writes no manifest, but everything that `torch.save` writes is a zip file with CRCs."""
    if path.is_file():
        if part == 0:
            with path.open("rb") as stream:
                _verify_zip(stream, path)
        return

    from composer_ext.checkpoint.formats import sharded

    try:
        locations = list(sharded.read_index(path).storage_data.values())
    except Exception as error:  # A damaged pickle can raise anything.
        raise CheckpointError(f"{path / sharded.INDEX}: it cannot be read: {first_line(error)}") from None
    for location in locations[part::parts]:
        file = path / location.relative_path
        if not file.is_file():
            raise CheckpointError(f"{file}: this file is missing.")
        _verify_zip(sharded.read_item(file, location), file)


def _verify_zip(stream: IO[bytes], file: Path) -> None:
    try:
        with zipfile.ZipFile(stream) as archive:
            damaged = archive.testzip()
    except Exception:  # A damaged zip directory can raise anything.
        raise CheckpointError(f"{file}: it is cut short, compressed, or not a checkpoint.") from None
    if damaged:
        raise CheckpointError(f"{file}: its contents have changed since it was saved (wrong checksum).")

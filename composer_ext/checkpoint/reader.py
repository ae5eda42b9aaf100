"""Find a checkpoint from what a user typed, and open it whatever its format."""

import logging
import os
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from composer_ext.checkpoint import manifest
from composer_ext.checkpoint.download import Download
from composer_ext.checkpoint.folder import Folder
from composer_ext.checkpoint.formats import full, local, sharded
from composer_ext.checkpoint.location import open_folder
from composer_ext.checkpoint.remote import RemoteFolder
from composer_ext.errors import CheckpointError, first_line
from composer_ext.parallel import collectives

log = logging.getLogger(__name__)

FORMATS: dict[str, ModuleType] = {"full": full, "sharded": sharded, "local": local}


def locate(location: str) -> Path:
    """Return the local path of a checkpoint, given it, a link to it, or a run's folder for its newest one."""
    location = location.replace("{rank}", "0").rstrip("/")
    run = open_folder(location)
    if newest_first := collectives.on_first_rank(run.checkpoints):
        return pull(run, newest_first[0])
    is_pointer = location.endswith(".symlink") or Path(f"{run.root}.symlink").is_file()
    if not run.is_remote and not is_pointer:
        return run.root
    parent, name = os.path.split(location.removesuffix(".symlink"))
    folder = open_folder(parent)
    link = pull(folder, f"{name}.symlink")
    if link.exists():  # Composer's stand-in for a link.
        name = Path(link.read_text().strip()).name
    path = pull(folder, name)
    if not path.exists():
        raise CheckpointError(f"{location}: there is no such checkpoint.")
    return path


def pull(folder: Folder, name: str) -> Path:
    """Fetch a file or folder, once on each machine. All ranks must call this."""
    if folder.is_remote:
        collectives.once_per_machine(lambda: folder.pull(name), inputs=folder.root)
    return folder.root / name


def verify(path: Path) -> None:
    """Check a checkpoint's files, sharing them out among the ranks."""
    collectives.together(lambda: manifest.verify(path, collectives.rank(), collectives.world_size()))


def newest_good(folder: Folder) -> tuple[Path | None, list[str]]:
    """Return the newest checkpoint that is whole, if there is any checkpoint, and the names of those passed over.

    From an object store, a machine may get only some of its files. `read` and `fetch_rest` get the others.
    """
    damaged: dict[str, str] = {}
    for name in collectives.on_first_rank(folder.checkpoints):
        path = folder.root / name
        try:
            if isinstance(folder, RemoteFolder) and collectives.on_first_rank(
                partial(folder.has, f"{name}/{manifest.NAME}")
            ):
                Download.begin(folder, name)
            else:
                verify(pull(folder, name))
        except CheckpointError as error:
            log.warning("Passing over %s, which is damaged. %s", name, error)
            damaged[name] = str(error)
        else:
            return path, list(damaged)
    if damaged:
        raise CheckpointError(
            f"save_folder: every checkpoint in {folder.location} is damaged.\n"
            + "".join(f"  {reason}\n" for reason in damaged.values())
            + "Restore one from a backup. To start again from nothing, move them away or choose another folder."
        )
    return None, []


def _download(folder: Folder | None, path: Path) -> Download | None:
    return Download(folder, path.name) if isinstance(folder, RemoteFolder) and (path / manifest.NAME).exists() else None


def fetch_rest(folder: Folder, path: Path) -> None:
    if download := _download(folder, path):
        download.fetch()


def read(path: Path, folder: Folder | None = None) -> dict[str, Any]:
    """Return a verified checkpoint's tree, with its tensors still on disk. It may be the `newest_good` of `folder`."""
    reader, download = FORMATS[manifest.format_of(path)], _download(folder, path)
    try:
        tree = reader.read(path, download.file) if download else reader.read(path)
        tree["state"]["model"].keys()  # Raises if the file holds something other than a Trainer's state.
    except Exception as error:  # Unpickling can raise anything.
        raise CheckpointError(
            f"{path}: this is not a Composer checkpoint that can be read: {first_line(error)}"
        ) from error
    return tree

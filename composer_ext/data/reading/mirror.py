"""Copy a folder of data from an object store into the cache."""

import logging
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from composer_ext import files
from composer_ext.data.reading import mds
from composer_ext.data.reading.run_folders import is_run_folder
from composer_ext.errors import ConfigError
from composer_ext.storage import checked, locks

log = logging.getLogger(__name__)


def mirror(uri: str, download: bool = True) -> Path:
    """Return a local copy of a remote file or folder.

    An object is fetched again if its ETag has changed or its copy is damaged, and always from a store that has no tags.
    Without `download`, the copy is in another place, and its files are empty apart from the indexes of MDS folders.
    """
    from composer_ext.storage.object_store import ObjectStore, key_of

    prefix = key_of(uri)
    root = files.cache_folder("data") / (files.fingerprint(uri.rstrip("/")) + ("" if download else "-names"))
    try:
        store = ObjectStore(uri)
        listing = store.list(prefix)
    except ConfigError as error:
        raise ConfigError(f"data_local: {error}") from error
    tags = {key: listing[key] for key in _data_keys(listing, prefix)}
    if not tags:
        raise ConfigError(f"data_local: there is nothing at {uri}.")

    with locks.waiting_for(root):
        for key, tag in tags.items():
            copy, note = root / key, root / ".notes" / files.fingerprint(key)
            if not download and copy.name != mds.INDEX:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.touch()
                continue
            fetched = checked.read(note)
            is_current = tag is not None and fetched is not None and fetched["tag"] == tag
            if not (is_current and fetched and copy.is_file() and files.checksum(copy) == fetched["copy"]):
                log.info("Downloading %s", key)
                with files.atomic(copy) as scratch:
                    store.download(key, scratch)
                checked.write(note, {"tag": tag, "copy": files.checksum(copy)})
        for path in list(root.rglob("*")):
            if path.is_file() and path.relative_to(root).as_posix() not in tags and path.parent.name != ".notes":
                path.unlink()
    return root / prefix


def _data_keys(keys: Collection[str], prefix: str) -> list[str]:
    """Leave out what only starts like `prefix`, what would lead out of the cache, and what runs have saved there."""
    paths = [PurePosixPath(key) for key in keys if not key.endswith("/")]
    paths = [
        path for path in paths if path.is_relative_to(prefix) and ".." not in path.parts and not path.is_absolute()
    ]
    names_by_folder: dict[PurePosixPath, list[str]] = {}
    for path in paths:
        names_by_folder.setdefault(path.parent, []).append(path.name)
    runs = {folder for folder, names in names_by_folder.items() if is_run_folder(names)} - {PurePosixPath(prefix)}
    return [str(path) for path in paths if runs.isdisjoint(path.parents)]

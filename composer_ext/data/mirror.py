"""Copy a folder of data from an object store into the cache."""

import logging
from pathlib import Path

from filelock import FileLock

from composer_ext import files
from composer_ext.errors import ConfigError, first_line

log = logging.getLogger(__name__)


def mirror(uri: str) -> Path:
    """Return a local copy of a remote file or folder. An object is fetched again only if its size has changed."""
    from composer.utils import maybe_create_object_store_from_uri, parse_uri

    _backend, _bucket, prefix = parse_uri(uri.rstrip("/"))
    root = files.cache_folder("data") / files.fingerprint(uri.rstrip("/"))
    try:
        store = maybe_create_object_store_from_uri(uri)
        wanted = {}
        for key in store.list_objects(prefix):
            is_file_under_prefix = Path(key).is_relative_to(prefix) and not key.endswith("/")
            escapes_root = ".." in Path(key).parts or Path(key).is_absolute()
            if is_file_under_prefix and not escapes_root:
                wanted[root / key] = key
        with FileLock(f"{root}.lock"):
            for path, key in wanted.items():
                if not path.exists() or path.stat().st_size != store.get_object_size(key):
                    log.info("Downloading %s", store.get_uri(key))
                    with files.atomic(path) as scratch:
                        store.download_object(key, scratch)
            stale = [path for path in root.rglob("*") if path.is_file() and path not in wanted]
            for path in stale:
                path.unlink()
    except Exception as error:  # Each store has errors of its own.
        raise ConfigError(f"data_local: {uri} cannot be read: {first_line(error)}") from error
    if not wanted:
        raise ConfigError(f"data_local: there is nothing at {uri}.")
    return root / prefix

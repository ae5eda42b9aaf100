"""Open a run's folder from its location, which is a path or an object store's URI."""

from composer_ext.checkpoint.folder import Folder


def open_folder(location: str) -> Folder:
    if "://" in location:
        from composer_ext.checkpoint.remote import RemoteFolder  # It imports Composer and torch, which take seconds.

        return RemoteFolder(location)
    return Folder(location)

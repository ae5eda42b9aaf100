"""Open a run's folder from its location, which is a path or an object store's URI."""

from composer_ext.checkpoint.folder import Folder


def open_folder(location: str, as_owner: bool = False) -> Folder:
    """Only the run that locks a folder opens it `as_owner`. Others must keep out of that run's local mirror."""
    if "://" in location:
        from composer_ext.checkpoint.remote import RemoteFolder  # It imports Composer and torch, which take seconds.

        return RemoteFolder(location, as_owner)
    return Folder(location)

"""Folders that are made once, and then shared by all of pytest's workers."""

import os

from filelock import FileLock


def shared_root(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


def made_once(tmp_path_factory, name, make):
    """Return the folder `name`, which `make(folder)` has filled. Tests must copy it before they change it."""
    folder = shared_root(tmp_path_factory) / "shared" / name
    folder.parent.mkdir(exist_ok=True)
    done = folder.with_suffix(".done")
    with FileLock(folder.with_suffix(".lock")):
        if not done.exists():
            folder.mkdir(exist_ok=True)
            make(folder)
            done.touch()
    return folder

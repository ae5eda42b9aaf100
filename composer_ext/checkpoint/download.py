"""A checkpoint of many files in an object store, of which a machine downloads only those that its ranks read."""

import re
from functools import partial
from pathlib import Path

from composer_ext import files
from composer_ext.checkpoint import manifest
from composer_ext.checkpoint.remote import RemoteFolder
from composer_ext.errors import CheckpointError
from composer_ext.parallel import collectives


class Download:
    def __init__(self, folder: RemoteFolder, name: str) -> None:
        self.folder, self.name, self.path = folder, name, folder.root / name
        self.entries = manifest.entries(self.path / manifest.NAME)
        self._fetched: dict[str, Path] = {}

    @classmethod
    def begin(cls, folder: RemoteFolder, name: str) -> None:
        """Check all files, each on one rank: the one that wrote it, if the ranks are as many. All must call this."""

        def pull_manifest() -> None:
            files.remove(folder.root / name)
            folder.pull(manifest.name_for(name))

        collectives.once_per_machine(pull_manifest, inputs=folder.root)
        collectives.together(lambda: cls(folder, name).fetch(collectives.rank(), collectives.world_size()))

    def fetch(self, rank: int = 0, ranks: int = 1) -> None:
        """Fetch one rank's share of the files, and the index, which has no number in its name."""
        for file in self.entries:
            writer = re.search(r"\d+", file)
            if writer is None or int(writer[0]) % ranks == rank:
                self.file(file)

    def file(self, name: str) -> Path:
        if name not in self.entries or name != Path(name).name or name == "..":
            raise CheckpointError(f"{self.path}: {name} is none of its files.")
        if name not in self._fetched:
            check = partial(manifest.verify_file, expected=self.entries[name])
            self._fetched[name] = self.folder.pull_once(f"{self.name}/{name}", check)
        return self._fetched[name]

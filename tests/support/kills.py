"""Kill a run at a random moment, and check what it left. The fault benchmark uses this too."""

import logging
import time
from typing import NamedTuple

from composer_ext.checkpoint import manifest
from composer_ext.checkpoint.folder import Folder, batch_of
from tests.support.ranks import Ranks
from tests.support.trainers import FULL_SHARD, build

SIZES = {"hidden_size": 64, "intermediate_size": 512}


class Outcome(NamedTuple):
    batch: int  # Of the newest checkpoint.
    in_save: bool  # Whether the kill left a save half done.


def _endless(folder, format_, journal):
    log = logging.getLogger("composer_ext")
    log.setLevel(logging.INFO)
    log.addHandler(logging.FileHandler(journal))
    saver = {"format": format_, "save_interval": "4ba", "num_checkpoints_to_keep": 1}
    trainer = build(
        folder, FULL_SHARD, saver=saver, sizes=SIZES, autoresume=True, max_duration="100000ba", microbatch=12
    )
    log.info("Started at %d", int(trainer.state.timestamp.batch))
    trainer.fit()


def kill_and_check(root, ranks, format_, during_save, rng):
    folder, journal = root / "run", root / "journal"
    journal.write_text("")
    before = [batch_of(name) for name in Folder(str(folder)).checkpoints()]
    run = Ranks(ranks, _endless, folder, format_, journal)

    def wait_for(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline and run.processes[0].is_alive(), run.wait(0)
            time.sleep(0.001)

    def saving():
        try:
            return any(path.name.startswith("ep") for path in (folder / ".saving").iterdir())
        except FileNotFoundError:
            return False

    wait_for(lambda: "Started" in journal.read_text())
    time.sleep(rng.uniform(0, 0.8))
    wait_for(lambda: saving() == during_save)
    time.sleep(rng.uniform(0, 0.01) * during_save)
    run.kill()

    lines = journal.read_text().splitlines()
    assert f"Started at {max(before, default=0)}" in lines, "the run did not resume from its newest checkpoint"
    committed = [batch_of(line.split()[1].rpartition("/")[2]) for line in lines if line.startswith("Saved")]
    names = Folder(str(folder)).checkpoints()
    for name in names:
        manifest.verify(folder / name)
    newest = batch_of(names[0]) if names else 0
    assert newest >= max([0, *before, *committed]), "a committed checkpoint was lost"
    return Outcome(newest, saving())

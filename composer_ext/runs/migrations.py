"""Bring a run that an earlier release stored up to today's format and rules. It imports no torch.

Version 1 of summary.json is that of release 08af28f, and version 2 that of 2ea0a17.
"""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import yaml

from composer_ext.checkpoint.folder import Folder
from composer_ext.errors import DivergedError
from composer_ext.models import hub
from composer_ext.runs import identity, names
from composer_ext.runs.record import LOAD_KEYS, VERSION, RunRecord

if TYPE_CHECKING:
    from composer_ext.runs.folder import RunFolder

log = logging.getLogger(__name__)

# Settings that version 1 lacked, with the value that does what it did.
_ADDED_KEYS: dict[str, Any] = {
    "distill.temperature": 1.0,
    "prune.target.num_experts": None,
    "prune.search.keep": [],
    "prune.search.multiple_of": None,
}


def upgrade(record: RunRecord, folder: Folder) -> None:
    if record.version == 1:
        _from_version_1(record, folder)
    if record.version == 2:
        _from_version_2(record)
    record.version = VERSION


def _from_version_1(record: RunRecord, folder: Folder) -> None:
    """Fill in, from what it stored elsewhere, what it did not record."""
    record.version = 2
    record.has_unchecked_models = True
    record.files = [*names.OF_EVERY_RUN, names.RESULT]
    started_with = record.identity
    if started_with.get("prune.method") in ("activation", "magnitude"):
        record.files.append(names.CUT)
    if started_with.get("model.peft_config.r"):
        record.files.append(names.ADAPTER)
    if record.rounds is not None:  # A round has a folder before it has an entry.
        record.files += [names.of_round(number) for number in range(len(record.rounds) + 1)]
    record.commits = {}
    for key in (hub.MODEL_KEY, "distill.teacher"):
        name, is_from_hub, start_of_commit = (started_with.get(key) or "").rpartition("@")
        if is_from_hub:
            record.commits[name] = start_of_commit
    with suppress(yaml.YAMLError, TypeError, KeyError):
        config = yaml.safe_load(folder.read(names.CONFIG) or b"")
        started_with.setdefault("train_subset_num_batches", config["train_subset_num_batches"])
        record.applied = {key: config[key] for key in LOAD_KEYS}


def _from_version_2(record: RunRecord) -> None:
    """Unless its `semantics` are 2, the run began under version 1, and has kept to that version's tokens."""
    if (record.model_extra or {}).pop("semantics", 1) == 1:
        sections = {key.partition(".")[0] for key, value in record.identity.items() if "." in key and value is not None}
        added = {key: value for key, value in _ADDED_KEYS.items() if key.partition(".")[0] in sections}
        record.identity = {**added, **record.identity}
        record.version_1_tokens = record.identity.pop(identity.DATA, None)


def refuse_broken_result(record: RunRecord, location: str) -> None:
    """Version 1 could finish with a loss of NaN."""
    for name, model in record.models.items():
        if not all(math.isfinite(loss) for loss in model.loss.values()):
            raise DivergedError(
                f"The run in {location} diverged: the held-out loss of its model '{name}' is not finite.\n"
                "Try a lower optimizer.lr in a new save_folder."
            )


def adopt_todays_tokens(record: RunRecord, folder: RunFolder, digests: Any, adds_bos: bool) -> None:
    """Call this on all ranks before a run goes on. Version 1 read chats otherwise, and began no window with a BOS."""
    if record.version_1_tokens is None:
        return
    log.warning("The run in %s began under release 08af28f, and goes on under today's rules.", folder.location)
    if digests != record.version_1_tokens or adds_bos:
        log.warning("Its data gives other tokens now, so its earlier held-out losses and pairs are not used.")
        record.models = {}
        for played in (record.rounds or {}).values():
            played.loss = None
        for name in (name for name in record.files if name.startswith("round-")):
            for rows in ("answers", "pairs", "held-out-answers", "held-out-pairs"):  # They name examples by index.
                folder.subfolder(name).set_aside(rows)
    record.version_1_tokens = None

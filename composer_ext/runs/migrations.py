"""Bring a run that an earlier release stored up to today's format and rules. It imports no torch.

Version 1 of summary.json is that of release 08af28f, and version 2 that of 2ea0a17. What depends on the data is in
`loading/earlier_tokens.py`.
"""

import math
from contextlib import suppress
from typing import Any

import yaml

from composer_ext.checkpoint.folder import Folder
from composer_ext.errors import DivergedError
from composer_ext.models import hub
from composer_ext.runs import identity, names
from composer_ext.runs.record import LOAD_KEYS, VERSION, EarlierTokens, RunRecord

# Settings that version 1 lacked, with the value that does what it did.
_ADDED_KEYS: dict[str, Any] = {
    "distill.temperature": 1.0,
    "prune.target.num_experts": None,
    "prune.search.keep": [],
    "prune.search.multiple_of": None,
}


def upgrade(record: RunRecord, folder: Folder) -> None:
    if record.version == VERSION:
        return
    config: Any = None
    with suppress(yaml.YAMLError):
        config = yaml.safe_load(folder.read(names.CONFIG) or b"")
    if record.version == 1:
        _from_version_1(record, config)
    _from_version_2(record, config)
    record.version = VERSION


def _from_version_1(record: RunRecord, config: Any) -> None:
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
    with suppress(TypeError, KeyError):
        started_with.setdefault("train_subset_num_batches", config["train_subset_num_batches"])
        record.applied = {key: config[key] for key in LOAD_KEYS}


def _from_version_2(record: RunRecord, config: Any) -> None:
    """Unless its `semantics` are 2, the run began under version 1, and has kept to that version's tokens."""
    semantics = (record.model_extra or {}).pop("semantics", 1)
    if semantics == 1:
        sections = {key.partition(".")[0] for key, value in record.identity.items() if "." in key and value is not None}
        added = {key: value for key, value in _ADDED_KEYS.items() if key.partition(".")[0] in sections}
        record.identity = {**added, **record.identity}
    if record.identity.get("model.peft_config.r"):
        record.token_rows = []
    record.without_towers = True
    duration = record.applied.get("max_duration")
    with suppress(TypeError, KeyError):
        duration = duration or config["max_duration"]
    if duration not in (None, "0ba"):  # The bundled recipe that began it now says `auto`.
        record.durations = {"auto": str(duration)}
    if identity.DATA in record.identity:
        record.earlier_tokens = EarlierTokens(version=semantics, digests=record.identity.pop(identity.DATA))


def refuse_broken_result(record: RunRecord, location: str) -> None:
    """Version 1 could finish with a loss of NaN."""
    for name, model in record.models.items():
        if not all(math.isfinite(loss) for loss in model.loss.values()):
            raise DivergedError(
                f"The run in {location} diverged: the held-out loss of its model '{name}' is not finite.\n"
                "Try a lower optimizer.lr in a new save_folder."
            )

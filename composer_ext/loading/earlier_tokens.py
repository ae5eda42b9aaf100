"""Take a run that an earlier release began over to today's rules for reading, tokenizing and holding out data."""

import logging
import re

import numpy as np

from composer_ext.data.tokenizing.encoding import leading_bos
from composer_ext.data.tokenizing.text import Windows
from composer_ext.loading.data import Data
from composer_ext.runs import identity
from composer_ext.runs.folder import RunFolder
from composer_ext.runs.record import RunRecord

log = logging.getLogger(__name__)

_RELEASES = {1: "08af28f", 2: "2ea0a17"}
# The files that version 2 skipped, or trained on and did not hold out.
_NEWLY_FOUND = re.compile(
    r"\.md\b|/(dev|testing|(val|valid|validation|test|eval)set)|(held|hold)[ _-]?out", re.IGNORECASE
)


def refuse_other_data(record: RunRecord, data: Data, location: str) -> None:
    """Today's rules give some data other tokens. Refuse data that differs in a way that they cannot explain."""
    earlier = record.earlier_tokens
    if earlier is None or earlier.version == 1:
        return
    if data.has_chats and record.examples is not None:
        is_explained = record.examples.read == data.counts()["read"]
    else:
        is_explained = data.has_chats or any(map(_NEWLY_FOUND.search, data.sources))
    if not is_explained:
        identity.require_same({identity.DATA: earlier.digests}, {identity.DATA: data.identity()}, location)


def adopt_todays_tokens(record: RunRecord, folder: RunFolder, data: Data) -> None:
    """Call this on all ranks before a run goes on."""
    earlier = record.earlier_tokens
    if earlier is None:
        return
    refuse_other_data(record, data, folder.location)
    has_changed = data.identity() != earlier.digests or _samples_have_changed(data, earlier.version)
    if has_changed or earlier.version == 1:
        release = _RELEASES[earlier.version]
        log.warning("The run in %s began under release %s, and goes on under today's rules.", folder.location, release)
    if has_changed:
        log.warning("Its data gives other tokens now, so its earlier held-out losses and pairs are not used.")
        record.models = {}
        if record.reference_losses is not None and record.reference_losses.keys() != data.domains.keys():
            record.reference_losses = None
        for played in (record.rounds or {}).values():
            played.loss = None
        for name in (name for name in record.files if name.startswith("round-")):
            for rows in ("answers", "pairs", "held-out-answers", "held-out-pairs"):  # They name examples by index.
                folder.subfolder(name).set_aside(rows)
    record.earlier_tokens = None


def _samples_have_changed(data: Data, version: int) -> bool:
    """Whether the same tokens make other samples, or another held-out set.

    Version 1 began no window with a BOS. Both drew the held-out set from the examples that fitted, added text until it
    filled a sequence, and scored documents that were trained on.
    """
    if version == 1 and data.domains and not data.has_chats and leading_bos(data.tokenizer) is not None:
        return True
    for domain in data.domains.values():
        for part in domain.held_out.parts:
            is_drawn = any(part.file is other.file for other in domain.train.parts)
            if isinstance(part, Windows):
                has_moved = part.tokens < data.config.max_seq_len
            else:
                has_moved = part.file.documents != 2 * np.count_nonzero(np.diff(part.file.offsets()))
            if domain.held_out_also_trained or (is_drawn and has_moved):
                return True
    return False

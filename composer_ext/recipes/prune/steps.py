"""What both kinds of pruning do."""

import logging

import torch

from composer_ext.config.job import Pruning
from composer_ext.models.architecture import Shape
from composer_ext.pruning.calibration import Calibration
from composer_ext.pruning.selection import Selection
from composer_ext.training.record import KeptUnits
from composer_ext.training.run import Run

log = logging.getLogger(__name__)


def calibration_for(run: Run, pruning: Pruning) -> Calibration:
    sequences = pruning.settings.calibration_sequences
    if not run.data.has_chats:
        return Calibration.of(run.data.calibration(sequences), shared=True)
    examples = run.data.calibration_examples(sequences * run.config.max_seq_len)
    pairs = [(torch.from_numpy(example.ids), torch.from_numpy(example.is_answer)) for example in examples]
    return Calibration.of_examples(pairs, shared=True)


def record_cut(run: Run, selection: Selection, shape: Shape) -> None:
    log.info("Cut to %s.", shape)
    run.record.shape = shape
    run.record.kept = KeptUnits(
        layers=selection.layers.tolist(),
        groups=selection.groups.tolist(),
        heads=selection.heads.tolist(),
        hidden=selection.hidden.tolist(),
    )
    run.save_record()

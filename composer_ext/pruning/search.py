"""Choose among candidate shapes by the loss that each leaves."""

import logging
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_ext.models.architecture import Shape
from composer_ext.models.labels import IGNORE
from composer_ext.pruning import gating
from composer_ext.pruning.calibration import Calibration
from composer_ext.pruning.parts import Parts
from composer_ext.pruning.selection import Units, select_by_heads

log = logging.getLogger(__name__)


@torch.no_grad()
def best_shape(running: Parts, scores: Units, shapes: list[Shape], calibration: Calibration | None) -> Shape:
    """Return the shape that leaves the lowest loss, measured by masking the source."""
    if len(shapes) == 1:
        return shapes[0]
    assert calibration is not None
    calibration = calibration.for_measuring()
    device = running.embedding.weight.device
    losses = torch.zeros(len(shapes), dtype=torch.float64)
    for number, shape in enumerate(shapes):
        gates = select_by_heads(scores, running.shape, shape).gates(running.shape)
        with gating.gated(running, partial(gates.to, device)):
            for ids, _, labels in calibration.on_this_rank(device):
                hidden = running.model.base_model(ids, use_cache=False).last_hidden_state
                losses[number] += summed_loss(running, hidden, labels)
    calibration.total(losses).div_(calibration.labelled_tokens)
    for shape, loss in zip(shapes, losses, strict=True):
        log.info("Candidate: %s: loss %.2f", shape, loss)
    return shapes[int(losses.nan_to_num(torch.inf).argmin())]


def summed_loss(parts: Parts, hidden: Tensor, labels: Tensor) -> float:
    """Return the next-token loss from the final norm's output, summed, a few rows of logits at a time."""
    labelled = labels != IGNORE
    rows = zip(hidden[labelled].split(128), labels[labelled].split(128), strict=True)
    return float(sum(F.cross_entropy(parts.head(part).float(), wanted, reduction="sum") for part, wanted in rows))

"""The part of the calibration text that each step of a cut reads. Only the refit gains from all of it."""

from dataclasses import replace

from composer_ext.calibration.text import BATCH_TOKENS, Calibration
from composer_ext.models.architecture import Shape


def for_ranking(text: Calibration) -> Calibration:
    return _first(text, len(text.batches) // 4)


def for_measuring(text: Calibration, source: Shape) -> Calibration:
    return _first(text, _little(text, source))


def for_searching(text: Calibration, source: Shape) -> Calibration:
    return _first(text, 3 * _little(text, source)).judged(share=1 / 3)


def for_confirming(text: Calibration) -> Calibration:
    """The second half, which a search has not seen unless the text is short."""
    return replace(text, batches=text.batches[-max(3, len(text.batches) // 2) :]).judged(share=1 / 3)


def _little(text: Calibration, source: Shape) -> int:
    """The batches that it takes to compare models grow with their width, and not with the text that there is."""
    return max(1, min(len(text.batches) // 24, round(source.neurons / BATCH_TOKENS / 1.5)))


def _first(text: Calibration, batches: int) -> Calibration:
    return replace(text, batches=text.batches[: max(1, batches)])

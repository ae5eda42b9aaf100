"""The part of the calibration text that each step of a cut reads. Only the refit gains from all of it."""

from dataclasses import replace

from composer_ext.calibration.text import Calibration


def for_ranking(text: Calibration) -> Calibration:
    return _first(text, len(text.batches) // 4)


def for_measuring(text: Calibration) -> Calibration:
    return _first(text, len(text.batches) // 24)


def for_searching(text: Calibration) -> Calibration:
    return _first(text, 3 * max(1, len(text.batches) // 24)).judged(share=1 / 3)


def for_confirming(text: Calibration) -> Calibration:
    """The second half, which a search has not seen unless the text is short."""
    return replace(text, batches=text.batches[-max(3, len(text.batches) // 2) :]).judged(share=1 / 3)


def _first(text: Calibration, batches: int) -> Calibration:
    return replace(text, batches=text.batches[: max(1, batches)])

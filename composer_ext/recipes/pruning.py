"""The pruning steps of a run: the cut before training, or learned masks and the cut after it."""

import logging
from dataclasses import asdict
from pathlib import Path

from composer_ext.config.schema import Prune
from composer_ext.models.architecture import AXES, Shape
from composer_ext.parallel import collectives
from composer_ext.pruning import one_shot
from composer_ext.pruning.calibration import Calibration
from composer_ext.pruning.cut import cut
from composer_ext.pruning.parts import Parts
from composer_ext.pruning.selection import Selection
from composer_ext.pruning.shearing import Shearing
from composer_ext.recipes.runtime import load_model
from composer_ext.recipes.stage import CUT, RESULT, Stage

log = logging.getLogger(__name__)


def cut_source(stage: Stage, settings: Prune) -> Path:
    """Return the folder of the cut model, making it unless an earlier start did."""
    if "kept" in stage.summary and (path := stage.fetch(CUT)).exists():
        return path
    config = stage.config
    running = Parts(stage.frozen(config.source))
    stored = Parts(load_model(config.source, config.model))  # Mapped from its files, in their precision.
    student, selection = one_shot.prune_source(
        running, stored, stage.job.targets, _calibration(stage, settings), settings.method, settings.refit
    )
    # Stored in the dtype it trains in, so that each rank can map the file and copy only its shard.
    collectives.on_first_rank(lambda: stage.write_model(CUT, student, stage.dtype))
    _note_selection(stage, selection, Parts(student).shape)
    return stage.fetch(CUT)


def build_shearing(stage: Stage, settings: Prune, fresh: bool) -> Shearing:
    """Return the algorithm. Unless the run is `fresh`, its gates are about to be loaded."""
    shapes = [Shape(**stage.summary["shape"])] if "shape" in stage.summary else stage.job.targets
    from_scores = fresh and settings.shear.start == "activation"
    scores = None
    if from_scores or len(shapes) > 1:
        running, calibration = Parts(stage.frozen(stage.config.source)), _calibration(stage, settings)
        scores = one_shot.activation_scores(running, calibration)
        shapes = [one_shot.best_shape(running, scores, shapes, calibration)]
    stage.note(shape=asdict(shapes[0]))
    target = {axis: getattr(shapes[0], axis) for axis in AXES}
    return Shearing(target, scores if from_scores else None, lr=settings.shear.lr, warmup=settings.shear.warmup)


def cut_sheared(stage: Stage, shearing: Shearing, trained: Path) -> None:
    """Cut the `trained` weights, which are still of the source's shape, by the learned gates."""
    selection, values = shearing._gates.choose()

    def write() -> None:
        model = load_model(trained, stage.config.model)
        stage.write_model(RESULT, cut(model, selection, values), model.dtype)

    collectives.on_first_rank(write)
    stage.note(gates=shearing.convergence())
    for axis, report in stage.summary["gates"].items():
        log.info(
            "Gates on %s: sparsity %.3f for a target of %.3f (worst gap %.3f), %.0f%% undecided.",
            axis, report["sparsity"], report["target"], report["worst_gap"], 100 * report["undecided"],
        )  # fmt: skip
    _note_selection(stage, selection, Shape(**stage.summary["shape"]))


def _calibration(stage: Stage, settings: Prune) -> Calibration:
    return Calibration.of(stage.data.calibration(settings.calibration_sequences), shared=True)


def _note_selection(stage: Stage, selection: Selection, shape: Shape) -> None:
    log.info("Cut to %s.", shape)
    kept = {axis: getattr(selection, axis).tolist() for axis in ("layers", "groups", "heads", "hidden")}
    stage.note(shape=asdict(shape), kept=kept)

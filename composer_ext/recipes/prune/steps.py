"""What both kinds of pruning do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from composer_ext import files
from composer_ext.calibration.text import Calibration
from composer_ext.config.job import Pruning
from composer_ext.export.huggingface import write_model
from composer_ext.export.model import LazyModel, companion_files
from composer_ext.loading import stopping
from composer_ext.models.architecture import Shape
from composer_ext.models.decoder import DecoderModules
from composer_ext.parallel import collectives
from composer_ext.pruning.cut import Cut
from composer_ext.pruning.refit.state import PruningState
from composer_ext.pruning.selection import Selection
from composer_ext.resumable.tensor_store import TensorStore
from composer_ext.runs import names
from composer_ext.runs.record import KeptUnits
from composer_ext.tensors import grids, heap, pages
from composer_ext.tensors.dtypes import DTYPES
from composer_ext.training.run import Run

log = logging.getLogger(__name__)

_NOT_OF_THE_CUT = ("optimizer", "scheduler", "algorithms", "distill", "eval_")
_OF_BATCHES = ("global_train_batch_size", "train_subset_num_batches")  # A `train_loader` calibrates by batches.


def source_of(run: Run) -> DecoderModules:
    """A cut visits one layer at a time, so its source is always offloaded."""
    return DecoderModules(run.frozen.load(run.config.source, run.frozen.offloaded))


def calibration_for(run: Run) -> Calibration:
    place, grid = run.plan.calibration_place, None
    if run.config.lookup("prune.target.size") and run.job.formats[0].name in ("q4_0", "q4_k_m", "w4a16"):
        grid = grids.Q4_0  # The other two differ little from it.
    calibration = run.data.calibration(run.job.calibration_sequences)
    return replace(calibration, place=run.folder.scratch(run.config) if place == "disk" else place, grid=grid)


@contextmanager
def pruning_state(run: Run, checkpoint: str = "") -> Iterator[PruningState]:
    """Yield what earlier starts finished of the same cut, of the source or a `checkpoint`. On success it is deleted."""
    idle = () if checkpoint else _NOT_OF_THE_CUT + _OF_BATCHES * bool(run.data.domains)
    settings = {key: value for key, value in run.record.identity.items() if not key.startswith(idle)}
    store = TensorStore(run.folder.root / names.CUTTING, [settings, checkpoint])
    if collectives.on_first_rank(lambda: store.stale() and not store.folder.exists()):
        log.warning("An earlier start began a cut under other settings. Its work is kept until this cut ends.")
    yield PruningState(store)
    collectives.on_first_rank(lambda: files.remove(store.root))


def write_cut(run: Run, name: str, cut: Cut) -> None:
    pages.release(cut.source.head.weight)  # Judging the refit left it resident.
    heap.trim()
    run.folder.write_model(name, lambda path: write_model(path, lazy_model(run, cut)))


def lazy_model(run: Run, cut: Cut) -> LazyModel:
    """It is stored in the dtype that it trains in, so that it can be mapped."""
    skeleton, weights = cut.empty.model, cut.weights(DTYPES[run.config.model.master_weights_dtype])
    if run.data.has_chats:
        stopping.stop_at(skeleton, run.data.closing_tokens)
    return LazyModel("The cut model", skeleton, weights, companion_files(skeleton, run.data.tokenizer))


def record_cut(run: Run, pruning: Pruning, selection: Selection, shape: Shape) -> None:
    log.info("Cut to %s.", shape)
    kept = KeptUnits(
        layers=selection.layers.tolist(),
        groups=selection.groups.tolist(),
        heads=selection.heads.tolist(),
        hidden=selection.hidden.tolist(),
    )
    if pruning.source.family.experts:
        kept.experts = selection.experts.tolist()
    run.record.shape, run.record.kept = shape, kept
    run.save_record()

"""Pruning.

A one-shot method cuts and then trains, and its results table has the rows `source`, `cut` and `recovered`. A learned
method trains and then cuts, and its rows are `source`, `gated` and `cut`.
"""

import logging

from composer_ext.pruning.methods.trust import require_exact_cuts
from composer_ext.recipes.prune import cut_then_train, train_then_cut
from composer_ext.recipes.prune.steps import source_of
from composer_ext.training.run import Run

log = logging.getLogger(__name__)


def train(run: Run) -> None:
    pruning = run.job.pruning
    assert pruning is not None
    if run.record.shape is None:
        require_exact_cuts(source_of(run), pruning.targets)
    if "source" not in run.record.models:
        log.info("Measuring %s.", run.config.source)
        run.record_model("source", run.measure(run.config.source))
    if pruning.method.learned:
        train_then_cut.train(run, pruning)
    else:
        cut_then_train.train(run, pruning)

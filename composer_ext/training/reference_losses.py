"""The loss that dynamic batch loading aims at in each domain."""

import logging

from composer_ext.data.batching.mixture import predict_loss
from composer_ext.loading.models import load_model
from composer_ext.training.run import Run

log = logging.getLogger(__name__)


def reference_losses(run: Run) -> dict[str, float]:
    """Return the losses that the record has. On a run's first start, find them and record them."""
    if run.record.reference_losses is None:
        losses = _find(run)
        log.info("Reference losses: %s", ", ".join(f"{domain} {loss:.3f}" for domain, loss in losses.items()))
        run.record.reference_losses = losses
        run.save_record()
    return run.record.reference_losses


def _find(run: Run) -> dict[str, float]:
    mixture = run.config.mixture
    if mixture.reference_losses:
        return mixture.reference_losses
    if run.job.pruning is not None and not mixture.reference_models:
        return run.record.models["source"].loss

    names = mixture.reference_models or [str(run.config.teacher)]
    models = [run.measure(name, "mixture.reference_models") for name in names]
    if len(models) == 1:
        return models[0].loss
    sizes, result_size = [model.parameters for model in models], _result_size(run)
    return {
        domain: predict_loss(sizes, [model.loss[domain] for model in models], result_size) for domain in models[0].loss
    }


def _result_size(run: Run) -> int:
    if run.job.pruning is not None and run.record.shape is not None:
        return run.job.pruning.source.resized(run.record.shape).parameters
    return int(load_model(run.job, run.config.source).num_parameters())

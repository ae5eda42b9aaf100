"""Train on next-token loss, with a teacher and dynamic batch loading if the config asks for them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from composer import Algorithm, Callback

from composer_ext.training.callbacks.dynamic_loading import DynamicLoading
from composer_ext.training.callbacks.held_out_loss import HeldOutLoss
from composer_ext.training.model import CausalLM, Teacher
from composer_ext.training.names import ADAPTER
from composer_ext.training.packing import require_packable
from composer_ext.training.record import MeasuredModel
from composer_ext.training.reference_losses import reference_losses
from composer_ext.training.run import Run
from composer_ext.training.trainable import foundry_model, pretrained_model
from composer_ext.training.trainer import build_trainer, fit, free_memory

log = logging.getLogger(__name__)


def train_and_export(
    run: Run, start: str | Path, before: str, after: str, teacher_channels: Sequence[int] | None = None
) -> None:
    """Train as `train_next_token` does, and make the outcome the run's result."""
    train_next_token(run, start, before, after, teacher_channels=teacher_channels)
    if run.config.model.peft_config:
        run.folder.export(ADAPTER, adapter=True)
    run.folder.export()
    models = run.record.models
    if before in models and sum(models[after].loss.values()) > sum(models[before].loss.values()):
        log.warning("Training raised the held-out loss. Try a lower optimizer.lr, in a new save_folder.")


def train_next_token(
    run: Run,
    start: str | Path,
    before: str | None,
    after: str,
    algorithms: Sequence[Algorithm] = (),
    teacher_channels: Sequence[int] | None = None,
) -> None:
    """Train the model `start`, or go on from the newest checkpoint. The outcome is left in a checkpoint.

    Args:
        before: The name under which the held-out loss before training is recorded, if it is wanted.
        after: The same for the loss after training.
        teacher_channels: Those of the teacher's hidden channels that the model has, if it was cut from the teacher.
    """
    config, data = run.config, run.data
    held_out = HeldOutLoss(data.held_out)
    callbacks: list[Callback] = [held_out]
    if config.mixture.dynamic and data.order is not None:
        callbacks.append(DynamicLoading(data.order, held_out, reference_losses(run), config.mixture))
    teacher = _teacher(run, teacher_channels)
    run.frozen.release()
    evaluators = [*data.held_out.values(), *data.tasks()]
    with _composer_model(run, start, teacher) as model:
        parameters = model.model.num_parameters()
        batches = data.training(run.plan.microbatch_size)
        trainer = build_trainer(run, model, batches, evaluators, algorithms, callbacks)

    def record_losses(name: str) -> None:
        if evaluators and held_out.batch != int(trainer.state.timestamp.batch):
            trainer.eval()
        run.record_model(name, MeasuredModel(parameters=parameters, loss=held_out.losses))

    try:
        if before is not None and config.eval_first and before not in run.record.models:
            record_losses(before)
        fit(trainer, run.folder)
        record_losses(after)
    finally:
        trainer.engine.close()  # Trainer.close() adds a barrier, at which a rank that failed alone would hang.
    free_memory(trainer)


@contextmanager
def _composer_model(run: Run, start: str | Path, teacher: Teacher | None) -> Iterator[Any]:
    config = run.config
    if config.model.foundry_arguments:
        yield foundry_model(run)
        return
    with pretrained_model(run, start) as model:
        if config.packs:
            require_packable(model, config.max_seq_len)
        yield CausalLM(model, run.data.tokenizer, run.runtime, teacher, with_tasks=bool(config.icl_tasks))


def _teacher(run: Run, channels: Sequence[int] | None) -> Teacher | None:
    config = run.config
    if config.distill is None or config.teacher is None:
        return None
    return Teacher(
        model=run.frozen.load(config.teacher, "distill.teacher"),
        weight=config.distill.weight,
        hidden_weight=config.hidden_weight,
        channels=None if channels is None else torch.tensor(channels, device=run.runtime.device),
    )

"""The steps of every recipe but self-play: cut, fit if unfinished, and export."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from composer import Callback

from composer_ext import files
from composer_ext.data.mixture import predict_loss
from composer_ext.models.architecture import Shape
from composer_ext.parallel import collectives
from composer_ext.recipes import builders, foundry, pruning
from composer_ext.recipes.callbacks import DynamicLoading, HeldOutLoss
from composer_ext.recipes.model import CausalLM, Teacher
from composer_ext.recipes.runtime import load_model
from composer_ext.recipes.stage import ADAPTER, RESULT, Stage
from composer_ext.recipes.trainer import build_trainer, discard, fit

log = logging.getLogger(__name__)

_UNCUT = ".uncut"


def train(stage: Stage, components: builders.Components) -> None:
    config, settings = stage.config, stage.config.prune
    start: str | Path = config.source
    shearing = None
    first, last = "start", "trained"
    if settings is not None:
        if "source" not in stage.summary["models"]:
            log.info("Measuring %s.", config.source)
            stage.note_model("source", **stage.measure(config.source))
        if settings.method == "shear":
            fresh = not collectives.on_first_rank(stage.folder.checkpoints)
            shearing, first, last = pruning.build_shearing(stage, settings, fresh), "", "gated"
        else:
            start, first, last = pruning.cut_source(stage, settings), "cut", "recovered"

    held_out = HeldOutLoss(stage.held_out)
    callbacks: list[Callback] = [held_out]
    if config.mixture.dynamic and stage.data.order is not None:
        callbacks.append(DynamicLoading(stage.data.order, held_out, _reference_losses(stage), config.mixture))
    teacher = _teacher(stage, narrowed=start != config.source)
    stage.release_frozen()
    evaluators = [*stage.held_out.values(), *stage.data.tasks()]
    with _model(stage, start, teacher) as trained:
        parameters = trained.model.num_parameters()
        batches, algorithms = stage.data.training(stage.plan.rows), [shearing] if shearing else []
        trainer = build_trainer(stage, components, trained, batches, evaluators, algorithms, callbacks)

    def note_losses(name: str) -> None:
        if evaluators and held_out.batch != int(trainer.state.timestamp.batch):
            trainer.eval()
        stage.note_model(name, parameters, held_out.losses)

    try:
        if first and config.eval_first and first not in stage.summary["models"]:
            note_losses(first)
        fit(trainer, stage.folder)
        note_losses(last)
    finally:
        trainer.engine.close()  # Trainer.close() adds a barrier, at which a rank that failed alone would hang.
    discard(trainer)

    if config.model.peft_config:
        stage.export(stage.folder, ADAPTER, adapter=True)
    if shearing is None:
        stage.export(stage.folder)
    else:
        uncut = stage.export(stage.folder, _UNCUT)
        pruning.cut_sheared(stage, shearing, uncut)
        collectives.on_first_rank(lambda: files.remove(uncut))
        stage.note_model("cut", **stage.measure(stage.fetch(RESULT)))
    _warn_if_worse(stage.summary["models"])


@contextmanager
def _model(stage: Stage, start: str | Path, teacher: Teacher | None) -> Iterator[Any]:
    config = stage.config
    if config.model.foundry_arguments:
        yield foundry.build_model(stage)
        return
    with stage.trainable(start) as model:
        trained = CausalLM(model, stage.data.tokenizer, stage.runtime, teacher, bool(config.icl_tasks))
        if config.finetune and config.finetune.packing:
            trained.check_packing(config.max_seq_len)
        yield trained


def _warn_if_worse(models: dict[str, Any]) -> None:
    for first, last in (("cut", "recovered"), ("start", "trained")):
        if {first, last} <= models.keys() and sum(models[last]["loss"].values()) > sum(models[first]["loss"].values()):
            log.warning("Training raised the held-out loss. Try a lower optimizer.lr, in a new save_folder.")


def _teacher(stage: Stage, narrowed: bool) -> Teacher | None:
    config = stage.config
    if config.distill is None or config.teacher is None:
        return None
    channels = torch.tensor(stage.summary["kept"]["hidden"], device=stage.runtime.device) if narrowed else None
    return Teacher(
        stage.frozen(config.teacher, "distill.teacher"), config.distill.weight, config.hidden_weight, channels
    )


def _reference_losses(stage: Stage) -> dict[str, float]:
    """Return the loss that dynamic loading aims at in each domain, measuring it once for the whole run."""
    config, models = stage.config, stage.config.mixture.reference_models
    if "reference_losses" in stage.summary:
        return dict(stage.summary["reference_losses"])
    if config.mixture.reference_losses:
        losses = config.mixture.reference_losses
    elif config.prune and not models:
        losses = stage.summary["models"]["source"]["loss"]
    else:
        family = [stage.measure(name, "mixture.reference_models") for name in models or [str(config.teacher)]]
        losses = family[0]["loss"]
        if len(family) > 1:
            sizes, size = [member["parameters"] for member in family], _final_size(stage)
            losses = {name: predict_loss(sizes, [member["loss"][name] for member in family], size) for name in losses}
    log.info("Reference losses: %s", ", ".join(f"{name} {loss:.3f}" for name, loss in losses.items()))
    stage.note(reference_losses=losses)
    return losses


def _final_size(stage: Stage) -> int:
    if stage.job.source is not None:
        return stage.job.source.resized(Shape(**stage.summary["shape"])).parameters
    return int(load_model(stage.config.source, stage.config.model).num_parameters())

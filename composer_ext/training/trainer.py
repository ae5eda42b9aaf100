"""Build a recipe's Trainer, fit it, and free it."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from composer import Algorithm, Callback, DataSpec, Evaluator, Event, State, Trainer
from composer.loggers import Logger
from composer.models import HuggingFaceModel
from torch.nn.parallel import DistributedDataParallel

from composer_ext.checkpoint.saver import SafeCheckpointSaver, check_before_saving, free_copy_between_saves
from composer_ext.config import hf_checkpointer
from composer_ext.config.components import enabled
from composer_ext.config.job import Job
from composer_ext.config.schema import Config
from composer_ext.memory.recompute import checkpoint_blocks
from composer_ext.memory.weights import rounded_by_autocast
from composer_ext.models import hub
from composer_ext.objectives.causal_lm import CausalLM
from composer_ext.parallel import compat, shim
from composer_ext.parallel.runtime import Runtime
from composer_ext.planning.plan import Plan
from composer_ext.report.metrics import MetricsFile
from composer_ext.runs.folder import RunFolder
from composer_ext.tensors import heap
from composer_ext.tensors.dtypes import DTYPES
from composer_ext.training import builders
from composer_ext.training.callbacks.finite_guard import FiniteGuard
from composer_ext.training.callbacks.heap_limit import HeapLimit
from composer_ext.training.callbacks.hf_exports import HuggingFaceExports
from composer_ext.training.callbacks.offloading import Offloading
from composer_ext.training.callbacks.peak_memory import PeakMemory
from composer_ext.training.callbacks.progress import Progress

log = logging.getLogger(__name__)


def build_trainer(
    plan: Plan,
    runtime: Runtime,
    folder: RunFolder,
    model: HuggingFaceModel,
    batches: DataSpec,
    found_rate: float | None = None,
    evaluators: Sequence[Evaluator] = (),
    algorithms: Sequence[Algorithm] = (),
    callbacks: Sequence[Callback] = (),
    round_number: int | None = None,
) -> Trainer:
    """Return a Trainer that has loaded its newest checkpoint, if there is one. A round has a folder of its own."""
    job, config = plan.job, plan.job.config
    metrics_file = MetricsFile(folder.root, folder.storage.push_soon, round_number)
    run_name = config.run_name
    if round_number is not None:
        folder, run_name = folder.of_round(round_number), f"{run_name}-round-{round_number}"

    saver = SafeCheckpointSaver(
        folder.storage,
        config.save_interval,
        format=shim.save_format(job.fsdp.config),
        num_checkpoints_to_keep=config.save_num_checkpoints_to_keep,
        asynchronous=config.memory.saves_in_background,
    )
    guard = FiniteGuard(config.max_seq_len, job.sharded)
    check_before_saving(saver, guard.before_save)
    if runtime.device.type == "cpu":  # Or every later step would be at the heap's limit, and a third slower.
        free_copy_between_saves(saver)
    progress = Progress(config.log_to_console, config.console_log_interval)
    # In this order: a diverged run stops before anything else acts, and a save sees what all the others did.
    all_callbacks = [
        guard,
        progress,
        *callbacks,
        *builders.callbacks(config),
        *_memory_callbacks(plan, runtime, model),
        saver,
    ]
    if exports := hf_checkpointer.settings_of(config):
        all_callbacks.append(HuggingFaceExports(config, folder, saver, exports))
    trainer = _trainer(
        plan,
        runtime,
        model,
        batches,
        found_rate,
        run_name=run_name,
        train_subset_num_batches=config.train_subset_num_batches,
        max_duration=config.max_duration,
        schedulers=builders.scheduler(config),
        algorithms=[*algorithms, *builders.algorithms(config)],
        eval_dataloader=list(evaluators) or None,
        eval_interval=(_at_the_end if config.eval_interval == "1dur" else config.eval_interval) if evaluators else 0,
        eval_subset_num_batches=config.eval_subset_num_batches,
        callbacks=all_callbacks,
        loggers=[metrics_file, *builders.loggers(config)],
        autoresume=config.autoresume,
    )
    if config.log_config:
        trainer.logger.log_hyperparameters(config.model_dump(mode="json", exclude={"variables"}, exclude_none=True))
    return trainer


class _LoadingOnly(SafeCheckpointSaver):
    def _do_nothing(self, state: State, logger: Logger) -> None:
        pass

    fit_start = batch_checkpoint = epoch_checkpoint = iteration_checkpoint = fit_end = _do_nothing


def run_trial(
    plan: Plan,
    runtime: Runtime,
    folder: RunFolder,
    model: HuggingFaceModel,
    batches: DataSpec,
    rate: float,
    callback: Callback,
    steps: int,
) -> None:
    """Step as the run's own Trainer does, but save and log nothing. Then free the model."""
    callbacks = [*_memory_callbacks(plan, runtime, model), callback, _LoadingOnly(folder.storage)]
    algorithms = builders.algorithms(plan.job.config)
    trainer = _trainer(
        plan, runtime, model, batches, rate, max_duration=f"{steps}ba", algorithms=algorithms, callbacks=callbacks
    )
    try:
        trainer.fit()
    finally:
        trainer.engine.close()
    free_memory(trainer)


def _trainer(
    plan: Plan, runtime: Runtime, model: HuggingFaceModel, batches: DataSpec, rate: float | None, **arguments: Any
) -> Trainer:
    job, config, fsdp = plan.job, plan.job.config, _fsdp_config(plan.job, runtime)
    fsdp_recomputes = fsdp is not None and fsdp.get("activation_checkpointing")
    if job.recomputes and not fsdp_recomputes:
        checkpoint_blocks(model.model)
    if fsdp is not None and fsdp["activation_checkpointing_reentrant"]:
        model.model.enable_input_require_grads()  # Or a frozen embedding would leave the blocks with no gradient.
    with ExitStack() as patches:
        if config.memory.offloads:
            patches.enter_context(compat.without_ddp())
        if job.streams_weights:
            patches.enter_context(compat.leaving_weights(model, runtime.composer_device))
        if job.sharded:
            patches.enter_context(compat.converting_while_wrapping(DTYPES[config.model.master_weights_dtype]))
        return compat.TrainerWithFewWaits(
            model=model,
            seed=config.seed,
            device=runtime.composer_device,
            precision=runtime.composer_precision,
            parallelism_config=None if fsdp is None else {"fsdp": fsdp},
            dist_timeout=config.dist_timeout,
            train_dataloader=batches,
            spin_dataloaders=not job.domains,  # Ours restore their position from their state.
            device_train_microbatch_size=plan.microbatch_size,
            accumulate_train_batch_on_tokens=True,
            optimizers=builders.optimizer(config, model, rate),
            progress_bar=False,
            load_path=config.load_path,
            load_weights_only=config.load_weights_only,
            load_strict_model_weights=config.load_strict_model_weights,
            load_ignore_keys=config.load_ignore_keys,
            **arguments,
        )


def has_batches_left(trainer: Trainer) -> bool:
    return bool(trainer.state.timestamp < trainer.state.max_duration)


def fit(trainer: Trainer, folder: RunFolder) -> Path:
    """Train for what is left of the duration, and return the last checkpoint, which is in `folder`."""
    if has_batches_left(trainer):
        trainer.fit()
    elif not folder.checkpoints():  # It came from `load_path`.
        trainer.save_checkpoint_to_save_folder()
    for callback in trainer.state.callbacks:
        if isinstance(callback, HuggingFaceExports):
            callback.export(trainer.state)
    return folder.checkpoint_of(int(trainer.state.timestamp.batch))


def loaded_settings(config: Config, trainer: Trainer) -> list[str]:
    """Return, as key=value, the optimizer's settings that a checkpoint from `load_path` put in the config's place."""
    if not config.load_path or config.load_weights_only:
        return []
    group, replaced = trainer.state.optimizers[0].param_groups[0], []
    for key in (
        ("betas", "eps", "weight_decay") if config.finds_learning_rate else ("lr", "betas", "eps", "weight_decay")
    ):
        given, loaded = config.optimizer.get(key), group.get("initial_lr" if key == "lr" else key)
        if given is not None and loaded is not None and not np.array_equal(given, loaded):
            advice = f"Set load_weights_only=true to use {given}."
            log.warning("optimizer.%s: ignored, since load_path brings its own, %s. %s", key, loaded, advice)
            replaced.append(f"optimizer.{key}={loaded}")
    return replaced


def free_memory(trainer: Trainer) -> None:
    """Free a finished Trainer's tensors. Hooks tie them into cycles through C++, which Python cannot collect."""
    state = trainer.state
    flat_parameters = compat.flat_parameters(state.model)
    for parameter in (*state.model.parameters(), *flat_parameters):
        parameter.grad = None
        parameter.data = parameter.new_empty(0)
    for parameter in flat_parameters:  # FSDP hangs its other copies on them.
        vars(parameter).clear()
    for optimizer in state.optimizers:
        optimizer.state.clear()
    for callback in state.callbacks:
        if isinstance(callback, Offloading):
            callback.free_memory()
    if isinstance(state.model, DistributedDataParallel):
        compat.free_ddp_buckets(state.model)
    for module in state.model.modules():
        if isinstance(module, CausalLM):
            module.teacher = None
    state.outputs = state.loss = None
    heap.trim()


def _memory_callbacks(plan: Plan, runtime: Runtime, model: HuggingFaceModel) -> list[Callback]:
    job, config = plan.job, plan.job.config
    callbacks: list[Callback] = [PeakMemory(plan.peak)]
    if config.memory.offload != "none":
        weights = model.model.offloaded_weights if job.streams_weights else None
        clipping = enabled(config.algorithms).get("gradient_clipping")
        rounded = rounded_by_autocast(model.model, runtime.dtype) if runtime.device.type == "cuda" else {}
        callbacks.append(Offloading(plan.offload_folder, clipping, weights, rounded))
    if runtime.device.type == "cpu":
        # The heap is checked only between blocks, so the limit leaves room for what comes after the last check.
        callbacks.append(HeapLimit(hub.blocks_of(model.model), plan.peak - plan.estimate.largest_allocation))
    return callbacks


def _at_the_end(state: State, event: Event) -> bool:
    """Composer's own `1dur` needs a loader with a length."""
    return bool(event == Event.FIT_END)


def _fsdp_config(job: Job, runtime: Runtime) -> dict[str, Any] | None:
    if job.fsdp_to_wrap_with is None:
        return None
    fsdp = dict(job.fsdp_to_wrap_with)
    # Composer's default form gives the blocks no gradient at all when the embedding is frozen.
    fsdp.setdefault("activation_checkpointing_reentrant", False)
    fsdp["mixed_precision"] = runtime.mixed_precision(fsdp) or "FULL"
    return fsdp

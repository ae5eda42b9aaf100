"""Build a recipe's Trainer, without fitting it."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from composer import Algorithm, Callback, DataSpec, Evaluator, Trainer
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from composer_ext.checkpoint.folder import Folder
from composer_ext.checkpoint.saver import SafeCheckpointSaver
from composer_ext.config.components import enabled
from composer_ext.memory.recompute import checkpoint_blocks
from composer_ext.models import hub
from composer_ext.parallel import collectives, compat, shim
from composer_ext.recipes import builders
from composer_ext.recipes.callbacks import FiniteGuard
from composer_ext.recipes.memory import HeapLimit, Offloading, PeakMemory
from composer_ext.recipes.stage import Stage
from composer_ext.report.metrics import MetricsFile
from composer_ext.report.progress import Progress
from composer_ext.tensors import pages

log = logging.getLogger(__name__)


def build_trainer(
    stage: Stage,
    components: builders.Components,
    trained: Any,
    batches: DataSpec,
    evaluators: Sequence[Evaluator] = (),
    algorithms: Sequence[Algorithm] = (),
    callbacks: Sequence[Callback] = (),
    round_: int | None = None,
) -> Trainer:
    """`trained` is a `HuggingFaceModel`. A `round_` of self-play keeps its checkpoints in a folder of its own."""
    config, runtime, fsdp = stage.config, stage.runtime, _fsdp(stage)
    if stage.job.recomputes and not (fsdp and fsdp.get("activation_checkpointing")):
        checkpoint_blocks(trained.model)
    if fsdp and fsdp["activation_checkpointing_reentrant"]:
        trained.model.enable_input_require_grads()
    saver = SafeCheckpointSaver(
        stage.folder if round_ is None else stage.round_folder(round_),
        config.save_interval,
        format=shim.save_format(stage.job.fsdp.config),
        num_checkpoints_to_keep=config.save_num_checkpoints_to_keep,
        asynchronous=config.memory.saves_in_background,
    )
    progress = Progress(config.progress_bar, config.log_to_console, config.console_log_interval)
    memory: list[Callback] = [PeakMemory(stage.plan.peak)]
    if offloads := config.memory.offload != "none":
        folder = stage.scratch if config.memory.offload == "disk" else None
        memory.append(Offloading(folder, enabled(config.algorithms).get("gradient_clipping")))
    if runtime.device.type == "cpu":
        memory.append(HeapLimit(hub.blocks_of(trained.model), stage.plan.peak - stage.plan.estimate.jump))
    with compat.without_ddp() if offloads else nullcontext():
        trainer = Trainer(
            model=trained,
            run_name=config.run_name if round_ is None else f"{config.run_name}-round-{round_}",
            seed=config.seed,
            device=runtime.composer_device,
            precision=runtime.composer_precision,
            parallelism_config=fsdp and {"fsdp": fsdp},
            dist_timeout=config.dist_timeout,
            train_dataloader=batches,
            spin_dataloaders=not stage.data.domains,
            train_subset_num_batches=config.train_subset_num_batches,
            max_duration=config.max_duration,
            device_train_microbatch_size=_microbatch_size(stage),
            accumulate_train_batch_on_tokens=True,
            optimizers=builders.optimizer(config, trained),
            schedulers=components.scheduler,
            algorithms=[*algorithms, *components.algorithms],
            eval_dataloader=list(evaluators) or None,
            eval_interval=_at_the_end if config.eval_interval == "1dur" else config.eval_interval,
            eval_subset_num_batches=config.eval_subset_num_batches,
            callbacks=[FiniteGuard(), progress, *callbacks, *components.callbacks, *memory, saver],
            loggers=[MetricsFile(stage.folder.root, stage.folder.push, round_), *components.loggers],
            progress_bar=False,
            autoresume=config.autoresume,
            load_path=config.load_path,
            load_weights_only=config.load_weights_only,
            load_strict_model_weights=config.load_strict_model_weights,
            load_ignore_keys=config.load_ignore_keys,
        )
    if config.log_config:
        trainer.logger.log_hyperparameters(config.model_dump(mode="json", exclude={"variables"}, exclude_none=True))
    return trainer


def fit(trainer: Trainer, folder: Folder) -> None:
    state = trainer.state
    assert state.max_duration is not None
    if state.timestamp < state.max_duration:
        trainer.fit()
    else:
        log.info("Batch %d is at or past max_duration, so there is nothing to train.", int(state.timestamp.batch))
        if not collectives.on_first_rank(folder.checkpoints):
            trainer.save_checkpoint_to_save_folder()


def discard(trainer: Trainer) -> None:
    """Free a finished Trainer's tensors. Hooks tie them into cycles through C++, which Python cannot collect."""
    state = trainer.state
    flat: list[Any] = [
        module._flat_param for module in FullyShardedDataParallel.fsdp_modules(state.model) if module._handle
    ]
    for weight in (*state.model.parameters(), *flat):
        weight.grad, weight.data = None, weight.new_empty(0)
    for weight in flat:
        vars(weight).clear()
    for optimizer in state.optimizers:
        optimizer.state.clear()
        vars(optimizer).pop("offload_state", None)
    for callback in state.callbacks:
        if isinstance(callback, Offloading):
            callback.offload.store.clear()
    if isinstance(state.model, DistributedDataParallel):  # Its buckets are as large as the gradients.
        state.model._remove_autograd_hooks()
        del state.model.reducer, state.model.logger
    state.outputs = state.loss = None
    pages.trim_heap()


def _at_the_end(state: Any, event: Any) -> bool:
    """Composer's own `1dur` needs a loader with a length."""
    return bool(event == "fit_end")


def _fsdp(stage: Stage) -> dict[str, Any] | None:
    if stage.job.fsdp_config is None:
        return None
    fsdp, runtime = dict(stage.job.fsdp_config), stage.runtime
    # Composer's default form gives the blocks no gradient at all when the embedding is frozen.
    fsdp.setdefault("activation_checkpointing_reentrant", False)
    mode = fsdp.get("mixed_precision", "DEFAULT")
    if mode in ("DEFAULT", "PURE"):
        # Composer would cast the buffers too, and rotary frequencies in 16 bits make another model.
        low = None if runtime.composer_precision == "fp32" else runtime.precision
        fsdp["mixed_precision"] = {"param_dtype": low, "reduce_dtype": low if mode == "PURE" else "fp32"}
    return fsdp


def _microbatch_size(stage: Stage) -> int | str:
    config = stage.config
    # Composer's `auto` halves the size when a GPU runs out of memory. It keeps only its own model's collectives in
    # step when it does, so it cannot be used with a teacher on several ranks. Nor can it split examples anew.
    searches = stage.runtime.device.type == "cuda" and not (config.teacher and stage.job.world_size > 1)
    if config.device_train_microbatch_size == "auto" and searches and not (config.has_examples or config.memory.budget):
        return "auto"
    return stage.plan.rows

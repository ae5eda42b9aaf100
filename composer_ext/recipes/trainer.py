"""Build a recipe's Trainer, without fitting it."""

from collections.abc import Sequence
from typing import Any

from composer import Algorithm, Callback, Evaluator, Trainer
from composer.loggers import LoggerDestination
from transformers import PreTrainedModel

from composer_ext.checkpoint.saver import SafeCheckpointSaver
from composer_ext.config.checks import Job
from composer_ext.parallel import collectives
from composer_ext.recipes import builders
from composer_ext.recipes.callbacks import FiniteGuard
from composer_ext.recipes.model import CausalLM, Teacher
from composer_ext.recipes.runtime import Runtime
from composer_ext.recipes.stage import Stage
from composer_ext.report.metrics import MetricsFile
from composer_ext.report.progress import Progress

_MICROBATCH_TOKENS = {"cpu": 1024, "cuda": 4096}


def build_trainer(
    stage: Stage,
    components: builders.Components,
    model: PreTrainedModel,
    teacher: Teacher | None,
    evaluators: Sequence[Evaluator],
    algorithms: Sequence[Algorithm] = (),
    callbacks: Sequence[Callback] = (),
) -> Trainer:
    job, config, runtime, data, folder = stage.job, stage.config, stage.runtime, stage.data, stage.folder
    trained = CausalLM(model.train(), data.tokenizer, runtime, teacher, _task_metrics() if config.icl_tasks else ())
    fsdp = _fsdp(job, runtime)
    if config.memory.activation_checkpointing and not (fsdp and fsdp.get("activation_checkpointing")):
        trained.checkpoint_activations()
    if fsdp and fsdp["activation_checkpointing_reentrant"]:
        model.enable_input_require_grads()
    saver = SafeCheckpointSaver(
        folder, config.save_interval, num_checkpoints_to_keep=config.save_num_checkpoints_to_keep
    )
    loggers: list[LoggerDestination] = [MetricsFile(folder.root, folder.push), *components.loggers]
    return Trainer(
        model=trained,
        run_name=config.run_name,
        seed=config.seed,
        device=runtime.composer_device,
        precision=runtime.composer_precision,
        parallelism_config=fsdp and {"fsdp": fsdp},
        dist_timeout=config.dist_timeout,
        train_dataloader=data.training(),
        spin_dataloaders=not data.domains,
        max_duration=config.max_duration,
        device_train_microbatch_size=_microbatch_size(job, runtime),
        accumulate_train_batch_on_tokens=True,
        optimizers=builders.optimizer(config, trained),
        schedulers=components.scheduler,
        algorithms=[*algorithms, *components.algorithms],
        eval_dataloader=list(evaluators) or None,
        eval_interval=_at_the_end if config.eval_interval == "1dur" else config.eval_interval,
        eval_subset_num_batches=config.eval_subset_num_batches,
        callbacks=[FiniteGuard(), Progress(), *callbacks, *components.callbacks, saver],
        loggers=loggers,
        progress_bar=False,
        autoresume=config.autoresume,
        load_path=config.load_path,
        load_weights_only=config.load_weights_only,
        load_strict_model_weights=config.load_strict_model_weights,
        load_ignore_keys=config.load_ignore_keys,
    )


def _at_the_end(state: Any, event: Any) -> bool:
    """Composer's own `1dur` needs a loader with a length."""
    return bool(event == "fit_end")


def _fsdp(job: Job, runtime: Runtime) -> dict[str, Any] | None:
    if job.fsdp.config is None:
        return None
    fsdp = dict(job.fsdp.config)
    # Composer's default form gives the blocks no gradient at all when the embedding is frozen.
    fsdp.setdefault("activation_checkpointing_reentrant", False)
    mode = fsdp.get("mixed_precision", "DEFAULT")
    if mode in ("DEFAULT", "PURE"):
        # Composer would cast the buffers too, and rotary frequencies in 16 bits make another model.
        low = None if runtime.composer_precision == "fp32" else runtime.precision
        fsdp["mixed_precision"] = {"param_dtype": low, "reduce_dtype": low if mode == "PURE" else "fp32"}
    return fsdp


def _microbatch_size(job: Job, runtime: Runtime) -> int | str:
    config = job.config
    per_rank = -(-config.global_train_batch_size // collectives.world_size())
    if config.device_train_microbatch_size != "auto":
        return min(per_rank, config.device_train_microbatch_size)
    # Composer's `auto` halves the size when a GPU runs out of memory. It keeps only its own model's collectives in
    # step when it does, so it cannot be used with a teacher on several ranks.
    if runtime.device.type == "cuda" and not (config.teacher and collectives.world_size() > 1):
        return "auto"
    return min(per_rank, max(1, _MICROBATCH_TOKENS[runtime.device.type] // config.max_seq_len))


def _task_metrics() -> tuple[Any, ...]:
    from llmfoundry.metrics import DEFAULT_CAUSAL_LM_EVAL_METRICS
    from llmfoundry.utils.builders import build_metric

    metrics = (build_metric(name, {}) for name in DEFAULT_CAUSAL_LM_EVAL_METRICS)
    return tuple(metric for metric in metrics if type(metric).__name__.startswith("InContextLearning"))

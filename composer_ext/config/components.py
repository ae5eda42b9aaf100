"""Check the names of optimizers, schedulers and the like without the seconds that importing llm-foundry takes.

A test holds these tables equal to llm-foundry's registries.
"""

import importlib.metadata
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from composer_ext import stack
from composer_ext.config import hf_checkpointer
from composer_ext.config.schema import Config
from composer_ext.errors import ComposerExtError, ConfigError, first_line, suggest

_MOMENTUM = ("lr", "betas", "weight_decay")
_WARMUP = ("t_warmup", "t_max", "scale_warmup")

ARGUMENTS: dict[str, dict[str, tuple[str, ...]]] = {
    "optimizers": {
        "adam_mini": (*_MOMENTUM, "eps", "momentum_dtype"),
        "rmsprop": ("lr", "alpha", "eps", "weight_decay", "momentum", "centered"),
        "decoupled_adamw": (*_MOMENTUM, "eps", "amsgrad"),
        "decoupled_lionw": _MOMENTUM,
        "adalr_lion": (*_MOMENTUM, "outlier_threshold", "timeout", "lr_penalty", "min_scale"),
        "clip_lion": (*_MOMENTUM, "outlier_threshold"),
        "no_op": (),
    },
    "schedulers": {
        "constant_with_warmup": (*_WARMUP, "alpha"),
        "cosine_with_warmup": (*_WARMUP, "alpha_f"),
        "linear_decay_with_warmup": (*_WARMUP, "alpha_i", "alpha_f"),
        "inv_sqrt_with_warmup": ("t_warmup", "t_scale", "t_cooldown", "t_max", "alpha_f_decay", "alpha_f_cooldown"),
    },
    "algorithms": {"gradient_clipping": ("clipping_type", "clipping_threshold")},
}
NAMES = {
    "optimizers": [*ARGUMENTS["optimizers"]],
    "schedulers": [*ARGUMENTS["schedulers"]],
    "algorithms": "gradient_clipping alibi gated_linear_units low_precision_layernorm".split(),
    "loggers": "wandb tensorboard inmemory in_memory_logger mlflow mosaicml".split(),
    "callbacks": """system_metrics_monitor lr_monitor memory_monitor memory_snapshot speed_monitor runtime_estimator
        optimizer_monitor generate_callback early_stopper fdiff_metrics hf_checkpointer global_lr_scaling
        layer_freezing mono_checkpoint_saver scheduled_gc oom_observer eval_output_logging mbmoe_tok_per_expert
        run_timeout loss_perp_v_len env_logging nan_monitor kill_loss_spike load_checkpoint async_eval
        curriculum_learning dataset_swap""".split(),
}
# Those that need no llm-foundry, with the class of each. A test holds them to be the classes that it would build.
WITHOUT_FOUNDRY = {
    "optimizers": {
        "adam_mini": "composer_ext.optim.adam_mini.AdamMini",
        "rmsprop": "torch.optim.RMSprop",  # Not a plug-in: the name is too common to claim in other people's runs.
        "decoupled_adamw": "composer.optim.DecoupledAdamW",
    },
    "schedulers": {
        "constant_with_warmup": "composer.optim.ConstantWithWarmupScheduler",
        "cosine_with_warmup": "composer.optim.CosineAnnealingWithWarmupScheduler",
        "linear_decay_with_warmup": "composer.optim.LinearWithWarmupScheduler",
    },
    "algorithms": {
        "gradient_clipping": "composer.algorithms.GradientClipping",
        "alibi": "composer.algorithms.Alibi",
        "gated_linear_units": "composer.algorithms.GatedLinearUnits",
        "low_precision_layernorm": "composer.algorithms.LowPrecisionLayerNorm",
    },
    "loggers": {
        "wandb": "composer.loggers.WandBLogger",
        "tensorboard": "composer.loggers.TensorboardLogger",
        "inmemory": "composer.loggers.InMemoryLogger",
        "in_memory_logger": "composer.loggers.InMemoryLogger",
        "mlflow": "composer.loggers.MLFlowLogger",
        "mosaicml": "composer.loggers.MosaicMLLogger",
    },
    "callbacks": {
        "system_metrics_monitor": "composer.callbacks.SystemMetricsMonitor",
        "lr_monitor": "composer.callbacks.LRMonitor",
        "memory_monitor": "composer.callbacks.MemoryMonitor",
        "memory_snapshot": "composer.callbacks.MemorySnapshot",
        "speed_monitor": "composer.callbacks.SpeedMonitor",
        "runtime_estimator": "composer.callbacks.RuntimeEstimator",
        "optimizer_monitor": "composer.callbacks.OptimizerMonitor",
        "generate_callback": "composer.callbacks.Generate",
        "early_stopper": "composer.callbacks.EarlyStopper",
        "oom_observer": "composer.callbacks.OOMObserver",
        "nan_monitor": "composer.callbacks.NaNMonitor",
    },
}
_REFUSED_CALLBACKS = {
    "mono_checkpoint_saver": "set fsdp_config.state_dict_type=full; any format also loads without FSDP",
    "safe_checkpoint_saver": "every recipe has it, set up by save_folder and save_interval",
    "load_checkpoint": "set load_path",
    "loss_perp_v_len": "it needs all the logits, which training never holds at once",
}


def check_components(config: Config) -> None:
    _check_named("optimizer", config.optimizer, always_allowed=("param_groups", "disable_grad"))
    for name in ("lr", "eps", "weight_decay"):
        if not (name == "lr" and config.finds_learning_rate):
            _check_number(f"optimizer.{name}", config.optimizer.get(name) or 0)
    _check_finite("optimizer", config.optimizer)
    _check_finite("scheduler", config.scheduler)
    if config.scheduler is not None:
        _check_named("scheduler", config.scheduler)
        _check_times(config.scheduler, config)
    refused = enabled(config.callbacks).keys() & _REFUSED_CALLBACKS.keys()
    if refused:
        name = min(refused)
        raise ConfigError(f"callbacks.{name}: remove this callback: {_REFUSED_CALLBACKS[name]}.")
    for kind in ("algorithms", "callbacks", "loggers"):
        for name, arguments in enabled(getattr(config, kind)).items():
            key = f"{kind}.{name}"
            _check_component(kind, name, arguments, name_key=key, section=key)

    clipping = enabled(config.algorithms).get("gradient_clipping")
    if clipping is not None:
        key = "algorithms.gradient_clipping"
        _check_number(f"{key}.clipping_threshold", clipping.get("clipping_threshold"))
        given = clipping.get("clipping_type")
        known = ("norm", "value", "adaptive")
        if given not in known:
            raise ConfigError(f"{key}.clipping_type: {given!r} is not known. {suggest(given, known)}")
        if given == "adaptive" and config.fsdp_config is not None:
            raise ConfigError(f"{key}.clipping_type: adaptive needs whole weights. Use norm, or fsdp_config=null.")


@contextmanager
def building(key: str) -> Iterator[None]:
    """Report a failure to build something as a mistake under its key."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{key}.{error}") from error
    except (ComposerExtError, MemoryError):
        raise
    except Exception as error:
        raise ConfigError(f"{key}: {first_line(error)}") from error


def enabled(components: Mapping[str, dict[str, Any] | None]) -> dict[str, dict[str, Any]]:
    """Leave out those set to null, which is how an override removes one. `{}` means no arguments."""
    return {name: arguments for name, arguments in components.items() if arguments is not None}


def _check_named(key: str, values: Mapping[str, Any], always_allowed: Collection[str] = ()) -> None:
    """Check a section that has a `name` beside its arguments, as `optimizer` does."""
    arguments = [name for name, value in values.items() if name not in ("name", *always_allowed) and value is not None]
    _check_component(f"{key}s", values.get("name"), arguments, name_key=f"{key}.name", section=key)


def _check_component(kind: str, name: Any, arguments: Collection[str], name_key: str, section: str) -> None:
    """An error about the name cites the key `name_key`, and one about an argument cites a key in `section`."""
    if name not in NAMES[kind]:
        groups = (f"llmfoundry_{kind}", f"llmfoundry_{kind}_with_config")
        plugins = [entry.name for group in groups for entry in importlib.metadata.entry_points(group=group)]
        if name not in plugins:
            raise ConfigError(f"{name_key}: {name!r} is not known. {suggest(name, NAMES[kind] + plugins)}")
    if name not in WITHOUT_FOUNDRY[kind] and name != hf_checkpointer.NAME:
        stack.require("llmfoundry", name_key)
    known = ARGUMENTS.get(kind, {}).get(name)
    for argument in arguments:
        if known is not None and argument not in known:
            raise ConfigError(f"{section}.{argument}: {name} has no such key. {suggest(argument, known or ['name'])}")


def _check_number(key: str, value: Any) -> None:
    if type(value) not in (int, float) or not value >= 0:
        raise ConfigError(f"{key}: {value!r} is not a number of at least 0.")


def _check_finite(key: str, value: Any) -> None:
    """A threshold of infinity means none."""
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            _check_finite(f"{key}.{name}", inner)
    elif isinstance(value, float) and not math.isfinite(value) and not (key.endswith("threshold") and value > 0):
        raise ConfigError(f"{key}: {value} is not a finite number.")


def _check_times(scheduler: Mapping[str, Any], config: Config) -> None:
    max_duration = config.max_duration
    run_unit = "ba" if config.seconds or max_duration == "auto" else max_duration.lstrip("0123456789")
    units = ("dur", "ba", "ep") if run_unit in ("ba", "ep") else ("dur", run_unit)
    pattern = rf"[\d.e]+({'|'.join(units)})"
    for key, value in scheduler.items():
        if key.startswith("t_") and value is not None and not re.fullmatch(pattern, str(value)):
            raise ConfigError(
                f"scheduler.{key}: {value!r} does not go with a max_duration of {max_duration}.\n"
                f"Give it in {' or '.join(units)}, such as 0.05dur for a twentieth of the run."
            )

"""Build optimizers, schedulers, algorithms, callbacks and loggers by llm-foundry's names.

llm-foundry itself is imported only for those that Composer lacks.
"""

import copy
import pkgutil
from pathlib import Path
from typing import Any

import torch
from composer import Algorithm, Callback
from composer.loggers import LoggerDestination
from torch import nn

from composer_ext.config import hf_checkpointer
from composer_ext.config.components import WITHOUT_FOUNDRY, building, enabled
from composer_ext.config.schema import Config
from composer_ext.tensors.dtypes import dtype_named
from composer_ext.training.callbacks.value_clipping import ValueClipping
from composer_ext.training.parameter_groups import parameter_groups


def try_components(config: Config) -> None:
    """Build all that needs no model, and drop it, so that a mistake stops the run before any long work."""
    optimizer(config, nn.Linear(1, 1))
    scheduler(config)
    algorithms(config)
    callbacks(config)
    loggers(config)


def optimizer(config: Config, model: nn.Module, found_rate: float | None = None) -> torch.optim.Optimizer:
    """`found_rate` stands for `auto`. There is none when the rate does not matter, or is about to be loaded."""
    name, arguments = _name_and_arguments(config.optimizer)
    if config.finds_learning_rate:
        arguments["lr"] = found_rate or 1e-6
    with building("optimizer"):
        if name not in WITHOUT_FOUNDRY["optimizers"]:
            return _foundry_builders().build_optimizer(model, name, arguments)
        groups = parameter_groups(model, arguments.pop("disable_grad", None), arguments.pop("param_groups", None))
        if name == "adam_mini":
            arguments.update(model=model, momentum_dtype=dtype_named(arguments.get("momentum_dtype")))
        return _build("optimizers", name, {"params": groups, **arguments}, config)


def scheduler(config: Config) -> Any:
    if config.scheduler is None:
        return None
    with building("scheduler"):
        return _build("schedulers", *_name_and_arguments(config.scheduler), config)


def algorithms(config: Config) -> list[Algorithm]:
    built = []
    for name, arguments in copy.deepcopy(enabled(config.algorithms)).items():
        with building(f"algorithms.{name}"):
            if name == "gradient_clipping" and arguments["clipping_type"] == "value":
                built.append(ValueClipping(arguments["clipping_threshold"]))
            else:
                built.append(_build("algorithms", name, arguments, config))
    return built


def callbacks(config: Config) -> list[Callback]:
    """All but `hf_checkpointer`, which needs the run's saver."""
    built = []
    for name, arguments in copy.deepcopy(enabled(config.callbacks)).items():
        if name != hf_checkpointer.NAME:
            with building(f"callbacks.{name}"):
                built.append(_build("callbacks", name, arguments, config))
    return built


def loggers(config: Config) -> list[LoggerDestination]:
    built = []
    for name, arguments in copy.deepcopy(enabled(config.loggers)).items():
        with building(f"loggers.{name}"):
            if "://" not in config.folder:
                _write_under(str(Path(config.folder).expanduser()), name, arguments)
            built.append(_build("loggers", name, arguments, config))
    return built


def _build(kind: str, name: str, arguments: dict[str, Any], config: Config) -> Any:
    if name in WITHOUT_FOUNDRY[kind]:
        return pkgutil.resolve_name(WITHOUT_FOUNDRY[kind][name])(**arguments)
    if kind == "callbacks":
        return _foundry_builders().build_callback(name, arguments, config.model_dump())
    return getattr(_foundry_builders(), f"build_{kind.removesuffix('s')}")(name, arguments)


def _foundry_builders() -> Any:
    from llmfoundry.utils import builders

    return builders


def _name_and_arguments(section: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    arguments = {key: copy.deepcopy(value) for key, value in section.items() if value is not None}
    return arguments.pop("name"), arguments


def _write_under(folder: str, logger: str, arguments: dict[str, Any]) -> None:
    """Keep a logger's files with the run, unless it is told where to put them."""
    if logger == "tensorboard":
        arguments.setdefault("log_dir", f"{folder}/tensorboard")
    elif logger == "wandb":
        arguments.setdefault("init_kwargs", {}).setdefault("dir", folder)

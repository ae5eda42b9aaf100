"""Build optimizers, schedulers, algorithms, callbacks and loggers from llm-foundry's registries."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from composer import Algorithm, Callback
from composer.loggers import LoggerDestination
from llmfoundry.utils import builders
from torch import nn

from composer_ext.config.components import enabled
from composer_ext.config.schema import Config
from composer_ext.errors import ComposerExtError, ConfigError, first_line
from composer_ext.optim.adam_mini import AdamMini
from composer_ext.parallel import compat
from composer_ext.tensors.dtypes import dtype_named
from composer_ext.training.callbacks.value_clipping import ValueClipping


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


def try_components(config: Config) -> None:
    """Build all that needs no model, and drop it, so that a mistake stops the run before any long work."""
    optimizer(config, nn.Linear(1, 1))
    scheduler(config)
    algorithms(config)
    callbacks(config)
    loggers(config)


def optimizer(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    name, arguments = _name_and_arguments(config.optimizer)
    with building("optimizer"):
        if name == "adam_mini":
            groups = compat.pop_parameter_groups(model, arguments)
            momentum_dtype = dtype_named(arguments.pop("momentum_dtype", None))
            return AdamMini(model, params=groups, momentum_dtype=momentum_dtype, **arguments)
        if name == "rmsprop":  # Not a plug-in: the name is too common to claim in other people's runs.
            groups = compat.pop_parameter_groups(model, arguments)
            return torch.optim.RMSprop(groups, **arguments)
        return builders.build_optimizer(model, name, arguments)


def scheduler(config: Config) -> Any:
    if config.scheduler is None:
        return None
    with building("scheduler"):
        return builders.build_scheduler(*_name_and_arguments(config.scheduler))


def algorithms(config: Config) -> list[Algorithm]:
    built = []
    for name, arguments in copy.deepcopy(enabled(config.algorithms)).items():
        with building(f"algorithms.{name}"):
            if name == "gradient_clipping" and arguments["clipping_type"] == "value":
                built.append(ValueClipping(arguments["clipping_threshold"]))
            else:
                built.append(builders.build_algorithm(name, arguments))
    return built


def callbacks(config: Config) -> list[Callback]:
    built = []
    for name, arguments in copy.deepcopy(enabled(config.callbacks)).items():
        with building(f"callbacks.{name}"):
            built.append(builders.build_callback(name, arguments, config.model_dump()))
    return built


def loggers(config: Config) -> list[LoggerDestination]:
    built = []
    for name, arguments in copy.deepcopy(enabled(config.loggers)).items():
        with building(f"loggers.{name}"):
            if "://" not in config.folder:
                _write_under(str(Path(config.folder).expanduser()), name, arguments)
            built.append(builders.build_logger(name, arguments))
    return built


def _name_and_arguments(section: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    arguments = {key: copy.deepcopy(value) for key, value in section.items() if value is not None}
    return arguments.pop("name"), arguments


def _write_under(folder: str, logger: str, arguments: dict[str, Any]) -> None:
    """Keep a logger's files with the run, unless it is told where to put them."""
    if logger == "tensorboard":
        arguments.setdefault("log_dir", f"{folder}/tensorboard")
    elif logger == "wandb":
        arguments.setdefault("init_kwargs", {}).setdefault("dir", folder)

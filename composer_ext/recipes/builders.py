"""Build optimizers, schedulers, algorithms, callbacks and loggers from llm-foundry's registries."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from composer import Algorithm, Callback, Event, State
from composer.loggers import Logger, LoggerDestination
from llmfoundry.utils import builders
from torch import nn

from composer_ext.config.components import enabled
from composer_ext.config.schema import Config
from composer_ext.errors import ComposerExtError, ConfigError, first_line
from composer_ext.optim.adam_mini import AdamMini
from composer_ext.parallel import layout
from composer_ext.tensors.dtypes import DTYPES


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


def _split(section: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    arguments = {key: copy.deepcopy(value) for key, value in section.items() if value is not None}
    return arguments.pop("name"), arguments


def optimizer(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    name, arguments = _split(config.optimizer)
    with building("optimizer"):
        if name not in ("adam_mini", "rmsprop"):
            return builders.build_optimizer(model, name, arguments)
        groups = builders._extract_param_groups(model, arguments)
        if name == "rmsprop":  # Not a plug-in: the name is too common to claim in other people's runs.
            return torch.optim.RMSprop(groups, **arguments)
        if "momentum_dtype" in arguments:
            arguments["momentum_dtype"] = DTYPES.get(arguments["momentum_dtype"], arguments["momentum_dtype"])
        return AdamMini(model, params=groups, **arguments)


class Components:
    """All that can be built before the model, and so fail before any long work."""

    def __init__(self, config: Config) -> None:
        optimizer(config, nn.Linear(1, 1))
        with building("scheduler"):
            self.scheduler = config.scheduler and builders.build_scheduler(*_split(config.scheduler))
        self.algorithms: list[Algorithm] = []
        self.callbacks: list[Callback] = []
        self.loggers: list[LoggerDestination] = []
        for name, arguments in copy.deepcopy(enabled(config.algorithms)).items():
            with building(f"algorithms.{name}"):
                if name == "gradient_clipping" and arguments["clipping_type"] == "value":
                    self.algorithms.append(ValueClipping(arguments["clipping_threshold"]))
                else:
                    self.algorithms.append(builders.build_algorithm(name, arguments))
        for name, arguments in copy.deepcopy(enabled(config.callbacks)).items():
            with building(f"callbacks.{name}"):
                self.callbacks.append(builders.build_callback(name, arguments, config.model_dump()))
        for name, arguments in copy.deepcopy(enabled(config.loggers)).items():
            with building(f"loggers.{name}"):
                if "://" not in config.folder:
                    _write_under(str(Path(config.folder).expanduser()), name, arguments)
                self.loggers.append(builders.build_logger(name, arguments))


def _write_under(folder: str, logger: str, arguments: dict[str, Any]) -> None:
    """Keep a logger's files with the run, unless it is told where to put them."""
    if logger == "tensorboard":
        arguments.setdefault("log_dir", f"{folder}/tensorboard")
    elif logger == "wandb":
        arguments.setdefault("init_kwargs", {}).setdefault("dir", folder)


class ValueClipping(Algorithm):
    """Clamps each gradient. Composer does that without FSDP, but with it rescales all by the largest."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def match(self, event: Event, state: State) -> bool:
        return event == Event.AFTER_TRAIN_BATCH

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        for weight in state.model.parameters():
            if weight.grad is not None:
                layout.local(weight.grad).clamp_(-self.threshold, self.threshold)

"""All that it takes to build a model with no weights."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from composer_ext.config.job import Job
from composer_ext.errors import ConfigError, first_line, suggest
from composer_ext.models import hub, lora
from composer_ext.models.architecture import Architecture, Shape
from composer_ext.pruning.selection import Units, select
from composer_ext.pruning.vocabulary import changed_settings


@dataclass(frozen=True)
class ModelSpec:
    config: Any  # A transformers config.
    options: Mapping[str, Any]  # For `from_config`.
    adapters: Mapping[str, Any] | None = None
    mpt_class: Any = None  # transformers does not know llm-foundry's MPT.

    @classmethod
    def of(cls, job: Job, name: str | None = None) -> "ModelSpec":
        """Describe the run's model, or the model `name` as the run would load it."""
        config = job.config
        if config.model.is_mpt:
            return cls._of_mpt(config.model.foundry_arguments)
        options = config.model.loading_options
        name = name or config.source
        overrides = (config.model.config_overrides if name == config.source else None) or {}
        model_config = hub.load_config(
            name,
            options["trust_remote_code"],
            revision=job.commit_of(name),
            overrides=None if job.built_by_foundry else overrides,
        )
        if job.kept_tokens:
            model_config.get_text_config().update(
                changed_settings(model_config.get_text_config().to_dict(), job.kept_tokens)
            )
        if job.built_by_foundry:
            model_config.update({key: value for key, value in overrides.items() if not isinstance(value, dict)})
        if options["attn_implementation"] == "flash_attention_2":
            options["attn_implementation"] = None  # On a CPU, SDPA takes what flash attention takes on a GPU.
        return cls(model_config, options)

    @classmethod
    def _of_mpt(cls, arguments: dict[str, Any]) -> "ModelSpec":
        from llmfoundry.models.mpt import ComposerMPTCausalLM, MPTConfig, MPTForCausalLM

        known = {*inspect.signature(MPTConfig).parameters, *inspect.signature(ComposerMPTCausalLM).parameters}
        if unknown := sorted(arguments.keys() - known):  # MPT would accept them, and ignore them.
            raise ConfigError(
                f"model.{unknown[0]}: unknown key. {suggest(unknown[0], known - {'kwargs', 'tokenizer'})}"
            )
        try:
            return cls(MPTConfig(**copy.deepcopy(arguments), init_device="meta"), {}, mpt_class=MPTForCausalLM)
        except (ValueError, TypeError, NotImplementedError, ImportError) as error:
            raise ConfigError(f"model: {first_line(error)}") from error

    def resized(self, shape: Shape) -> "ModelSpec":
        source = Architecture.of(self.config.to_dict())
        layers = select(Units.full(source.shape, 0.0), source.shape, shape).layers.tolist()
        config = hub.with_layers(self.config, layers)
        config.get_text_config().update(source.resized(shape).config_values())
        return replace(self, config=config)

    def with_adapters(self, adapters: Mapping[str, Any] | None) -> "ModelSpec":
        return replace(self, adapters=adapters)

    def build(self, dtype: torch.dtype = torch.float32, layers: Sequence[int] | None = None, **changes: Any) -> Any:
        """Return the model on the meta device, with only some `layers`, and with `changes` made to its config."""
        config = copy.deepcopy(self.config)
        if self.mpt_class:
            config.update({**changes, "n_layers": len(layers) if layers else config.n_layers})
            with torch.device("meta"):
                return self.mpt_class(config).to(dtype)
        if layers is not None:
            config = hub.with_layers(config, layers)
        config.get_text_config().update(changes)
        model = hub.empty_model(config, dtype, **self.options)
        if self.adapters:
            lora.inject(model, self.adapters)
        return model

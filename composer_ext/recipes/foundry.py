"""Models that llm-foundry builds: MPT, and Hugging Face ones that start from random weights or an altered config."""

import copy
from typing import Any

from composer.utils import reproducibility
from llmfoundry.utils.builders import build_composer_model
from llmfoundry.utils.config_utils import process_init_device

from composer_ext.recipes.builders import building
from composer_ext.recipes.model import metadata_of
from composer_ext.recipes.stage import Stage


def build_model(stage: Stage) -> Any:
    """Return the ComposerModel that `llmfoundry train` would start from, with the same seed."""
    options, runtime, tokenizer = stage.config.model, stage.runtime, stage.data.tokenizer
    arguments = copy.deepcopy(options.foundry_arguments)
    # Weights made on the meta device are drawn shard by shard, which only FSDP on GPUs does.
    deferred = options.init_device == "meta" and stage.job.sharded and runtime.device.type == "cuda"
    arguments["init_device"] = "meta" if deferred else "cpu"
    reproducibility.seed_all(stage.config.seed)
    with building("model"):
        context = process_init_device(arguments, stage.job.fsdp_config)
        built = build_composer_model(options.name, arguments, tokenizer, context)
    for weight in built.parameters():
        weight.data = weight.data.to(stage.dtype)
    built.get_metadata = lambda: metadata_of(built.model, tokenizer)
    forward = built.forward

    def autocast_forward(batch: Any) -> Any:
        with runtime.autocast():
            return forward(batch)

    built.forward = autocast_forward
    return built

"""Read the model in any checkpoint of a Hugging Face model, and export it."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from composer_ext import stack
from composer_ext.checkpoint import other_stack, reader
from composer_ext.errors import CheckpointError, DivergedError, first_line
from composer_ext.export.huggingface import write_adapter, write_model
from composer_ext.export.model import LazyModel
from composer_ext.models import hub, lora
from composer_ext.stack import configs
from composer_ext.tensors.streaming import LazyTensor

_PREFIX = "model."  # Composer's HuggingFaceModel keeps the real model under this name.


def export(
    checkpoint: Path, out: Path, adapter: bool = False, dtype: torch.dtype | None = None, base: str | Path | None = None
) -> None:
    """Write `out` from a verified checkpoint, in one process, holding one weight at a time.

    LoRA adapters are merged into the weights, or with `adapter`, written alone as `peft` loads them. The weights keep
    their dtype unless one is given. A checkpoint of 4-bit training lacks its `base`, which is by default where it was.
    """
    state = reader.read(checkpoint)["state"]
    described = state.get("integrations", {}).get("huggingface")
    if not described:
        raise CheckpointError(f"{checkpoint}: it holds no Hugging Face config, as its model was no HuggingFaceModel.")
    settings = json.loads(described["lora"]) if described.get("lora") else None
    origin, companions = str(checkpoint), _tokenizer_and_generation_files(described)

    def whole(weights: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        if "base" not in described or settings is None:
            return weights
        name = base or settings["base_model_name_or_path"]
        model = hub.load_model(name, f"{checkpoint}: its base model", revision=settings["revision"])
        if lora.fingerprint_of_base(model) != described["base"]:
            raise CheckpointError(f"{checkpoint}: {name} is not the model that it was trained on. Put that one back.")
        return lora.with_base(weights, model)

    try:
        if not adapter:
            skeleton = _skeleton(checkpoint, described["model"]["config"])
            shapes = {_PREFIX + name: tuple(weight.shape) for name, weight in skeleton.state_dict().items()}
            saved = whole(_lazy_weights(other_stack.as_held(state, shapes)))
            if _has_own_head(skeleton, saved):
                skeleton = _skeleton(checkpoint, described["model"]["config"], untied=True)
            weights = lora.merged_weights(saved, settings) if settings else saved
            write_model(out, LazyModel(origin, skeleton, _in_dtype(weights, dtype), companions))
        elif settings is not None:
            weights = lora.adapter_weights(whole(_lazy_weights(state)), settings)
            write_adapter(out, origin, settings, _in_dtype(weights, dtype), companions)
        else:
            raise CheckpointError(f"{checkpoint}: it holds no LoRA adapter. Leave out --adapter.")
    except DivergedError as error:
        raise CheckpointError(f"{error} Use an earlier checkpoint.") from None


def _lazy_weights(state: dict[str, Any]) -> dict[str, LazyTensor]:
    return {
        name.removeprefix(_PREFIX): LazyTensor(stored.shape, stored.dtype, stored.flat)
        for name, stored in state["model"].items()
    }


def _has_own_head(skeleton: transformers.PreTrainedModel, saved: dict[str, LazyTensor]) -> bool:
    """transformers 5 keeps a head apart that differs in the files, and leaves the config saying that it is tied."""
    table = skeleton.get_input_embeddings().weight
    tied = [name for name, weight in skeleton.state_dict(keep_vars=True).items() if weight is table and name in saved]
    return len(tied) == 2 and not torch.equal(*(saved[name].produce() for name in tied))


def _in_dtype(weights: dict[str, LazyTensor], dtype: torch.dtype | None) -> dict[str, LazyTensor]:
    return {
        name: weight._replace(dtype=dtype) if dtype and weight.dtype.is_floating_point else weight
        for name, weight in weights.items()
    }


def _skeleton(checkpoint: Path, described: dict[str, Any], untied: bool = False) -> transformers.PreTrainedModel:
    """Build the model without weights, to learn which it needs and which are tied."""
    content = configs.as_meant(described["content"], "its model", str(checkpoint))
    content = configs.untied(content) if untied else content
    if content["model_type"] == "mpt" and "ffn_config" in content:  # transformers' own MPT has no such key.
        stack.require_mpt(str(checkpoint))
        from llmfoundry.models.mpt import MPTConfig, MPTForCausalLM

        with init_empty_weights():
            return MPTForCausalLM(MPTConfig(**{**content, "init_device": "meta"}))
    try:
        with configs.any_hidden_size():
            config = _config_class(content.pop("model_type"))(**content)
        # Composer records the class that it sees, which under FSDP is the wrapper.
        recorded_class = described["class"].split(".")[-1].removeprefix("FSDP")
        names = [recorded_class, *(config.architectures or ())]
        named = [getattr(transformers, name, None) for name in names]
        known = [kind for kind in named if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)]
        model_class = known[0] if known else transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    except (ValueError, KeyError) as error:
        raise CheckpointError(f"{checkpoint}: its model is no stock transformers class: {first_line(error)}") from None
    with init_empty_weights():
        skeleton = model_class(config)
    skeleton.tie_weights()
    return skeleton


def _config_class(model_type: str) -> type[transformers.PretrainedConfig]:
    """A model's own code is never loaded here. It is used if this process has already trusted it, as a run has."""
    if model_type not in transformers.CONFIG_MAPPING:
        for config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            if config_class.model_type == model_type:
                return config_class
    return transformers.CONFIG_MAPPING[model_type]


def _tokenizer_and_generation_files(described: dict[str, Any]) -> dict[str, bytes]:
    """Return each file's contents by name. Our checkpoints hold them as bytes; Composer's hold them parsed."""
    found: dict[str, bytes] = dict(described.get("files", ()))
    for name, file in described.get("tokenizer", {}).items():
        suffix, content = file["file_extension"], file["content"]
        if suffix == ".json":
            content = json.dumps(json.loads(json.dumps(content), object_hook=_with_special_tokens))
        elif suffix == ".txt":
            content = "\n".join(content)
        found[name.removesuffix(suffix) + suffix] = content if isinstance(content, bytes) else content.encode()
    return found


def _with_special_tokens(rule: dict[str, Any]) -> dict[str, Any]:
    """The sharded format drops empty dicts, and this rule of a tokenizer does not load without its own."""
    return {"special_tokens": {}, **rule} if rule.get("type") == "TemplateProcessing" else rule

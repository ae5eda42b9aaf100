"""Turn any checkpoint of a Hugging Face model into a folder that stock transformers loads."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from composer_ext import files, stack
from composer_ext.checkpoint import other_stack, reader
from composer_ext.errors import CheckpointError, first_line
from composer_ext.models import lora
from composer_ext.stack import configs, tokenizers
from composer_ext.stack.weights import as_in_files
from composer_ext.tensors.finite import is_finite
from composer_ext.tensors.streaming import LazyTensor, write_safetensors, write_weights

_PREFIX = "model."  # Composer's HuggingFaceModel keeps the real model under this name.


def export(checkpoint: Path, out: Path, adapter: bool = False, dtype: torch.dtype | None = None) -> None:
    """Write `out` from a verified checkpoint, in one process, holding one weight at a time.

    LoRA adapters are merged into the weights, or with `adapter`, written alone as `peft` loads them. The weights keep
    their dtype unless one is given.
    """
    state = reader.read(checkpoint)["state"]
    described = state.get("integrations", {}).get("huggingface")
    if not described:
        raise CheckpointError(f"{checkpoint}: it holds no Hugging Face config, as its model was no HuggingFaceModel.")
    skeleton = None if adapter else _skeleton(checkpoint, described["model"]["config"])
    if skeleton is not None:
        shapes = {_PREFIX + name: tuple(weight.shape) for name, weight in skeleton.state_dict().items()}
        state = other_stack.as_held(state, shapes)
    saved = {
        name.removeprefix(_PREFIX): LazyTensor(stored.shape, stored.dtype, stored.flat)
        for name, stored in state["model"].items()
    }
    settings = json.loads(described["lora"]) if described.get("lora") else None
    if adapter and settings is None:
        raise CheckpointError(f"{checkpoint}: it holds no LoRA adapter. Leave out --adapter.")
    with files.atomic(out) as folder:
        folder.mkdir()
        if skeleton is None:
            weights = _in_dtype(lora.adapter_weights(saved), dtype)
            weights = {name: _refusing_non_finite(checkpoint, name, weight) for name, weight in weights.items()}
            write_safetensors(folder / "adapter_model.safetensors", weights)
            files.write_json(folder / "adapter_config.json", settings)
        else:
            weights = lora.merged_weights(saved, settings) if settings else saved
            _write_model(checkpoint, skeleton, _in_dtype(weights, dtype), folder)
        for name, contents in _tokenizer_and_generation_files(described).items():
            (folder / Path(name).name).write_bytes(contents)
        tokenizers.respell_if_from_version_5(folder)


def _in_dtype(weights: dict[str, LazyTensor], dtype: torch.dtype | None) -> dict[str, LazyTensor]:
    return {
        name: weight._replace(dtype=dtype) if dtype and weight.dtype.is_floating_point else weight
        for name, weight in weights.items()
    }


def _write_model(
    checkpoint: Path, skeleton: transformers.PreTrainedModel, saved: dict[str, LazyTensor], folder: Path
) -> None:
    weights = {}
    seen = set()
    for name, placeholder in skeleton.state_dict(keep_vars=True).items():
        if placeholder in seen:  # transformers ties it again when it loads.
            continue
        seen.add(placeholder)
        stored = saved.get(name)
        if stored is None or stored.shape != tuple(placeholder.shape):
            raise CheckpointError(f"{checkpoint}: its config calls for {name} of shape {list(placeholder.shape)}.")
        is_parameter = isinstance(placeholder, torch.nn.Parameter)  # A buffer may be a mask, with infinities.
        weights[name] = _refusing_non_finite(checkpoint, name, stored) if is_parameter else stored
    if extra := sorted(saved.keys() - skeleton.state_dict().keys()):
        raise CheckpointError(f"{checkpoint}: it has weights that its config has no place for, such as {extra[0]}.")

    setattr(skeleton.config, stack.DTYPE, max(weights.values(), key=lambda weight: weight.nbytes).dtype)
    skeleton.config.architectures = [type(skeleton).__name__]
    write_weights(folder, as_in_files(skeleton, weights))
    if type(skeleton).__module__.startswith(("llmfoundry.", "transformers_modules.")):
        _copy_code(skeleton, folder)
    else:
        configs.write(skeleton.config, folder)


def _refusing_non_finite(checkpoint: Path, name: str, weight: LazyTensor) -> LazyTensor:
    def produce() -> torch.Tensor:
        tensor = weight.produce()
        if not is_finite(tensor):
            raise CheckpointError(f"{checkpoint}: its weight {name} is not finite. Use an earlier checkpoint.")
        return tensor

    return weight._replace(produce=produce)


def _copy_code(skeleton: transformers.PreTrainedModel, folder: Path) -> None:
    """transformers does not have this model, so the folder carries its code, for `trust_remote_code`."""
    from transformers.dynamic_module_utils import custom_object_save

    classes = {"AutoConfig": type(skeleton.config), "AutoModelForCausalLM": type(skeleton)}
    auto_map = {}
    for auto_class, our_class in classes.items():
        module_name = our_class.__module__.split(".")[-1]
        auto_map[auto_class] = f"{module_name}.{our_class.__name__}"
    skeleton.config.auto_map = auto_map
    is_mpt = type(skeleton).__module__.startswith("llmfoundry.")
    if is_mpt:
        skeleton.config.init_device = "cpu"
    configs.write(skeleton.config, folder)
    for item in (skeleton.config, skeleton):
        custom_object_save(item, folder)
    if is_mpt:
        from llmfoundry.utils.huggingface_hub_utils import edit_files_for_hf_compatibility

        edit_files_for_hf_compatibility(str(folder))


def _skeleton(checkpoint: Path, described: dict[str, Any]) -> transformers.PreTrainedModel:
    """Build the model without weights, to learn which it needs and which are tied."""
    content = configs.as_meant(described["content"], "its model", str(checkpoint))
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
        known = [getattr(transformers, name) for name in names if hasattr(transformers, name)]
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

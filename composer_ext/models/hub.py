"""Hugging Face models, by name or by folder. Importing this loads neither torch nor transformers."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from composer_ext.errors import ConfigError, first_line

if TYPE_CHECKING:
    import torch
    from torch import nn
    from transformers import PreTrainedModel

MODEL_KEY = "model.pretrained_model_name_or_path"


def config_file(name: str, key: str = MODEL_KEY) -> Path:
    """Return a model's config.json, downloading nothing else. Errors name `key`."""
    if Path(name).exists():
        if not (Path(name) / "config.json").is_file():
            raise ConfigError(f"{key}: {name} holds no config.json, so it is not a Hugging Face model folder.")
        return Path(name) / "config.json"

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except errors.HFValidationError:
        problem = f"there is no folder {name}."
    except errors.GatedRepoError:
        problem = f"{name} is gated. Accept its licence on huggingface.co, then run `huggingface-cli login`."
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        answer = getattr(error, "response", None)
        if answer is None:
            answer = getattr(error.__cause__, "response", None)
        if answer is None:
            problem = f"{name} is not a folder or in the cache, and huggingface.co cannot be reached."
        else:
            problem = (
                f"{name} is not a folder, and huggingface.co does not serve it (HTTP {answer.status_code}).\n"
                "Check the spelling. For a private model, run `huggingface-cli login`."
            )
    raise ConfigError(f"{key}: {problem}")


def read_config(name: str, key: str = MODEL_KEY) -> dict[str, Any]:
    path = config_file(name, key)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{key}: {path} is not a JSON object: {error}") from None


def identify(name: str) -> str:
    """Return a string that changes with the model: its hub commit, or a digest of samples from its folder."""
    folder = config_file(name).parent
    if not Path(name).exists():
        return f"{name}@{folder.name[:12]}"
    digest = xxhash.xxh3_64((folder / "config.json").read_bytes())
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for part in range(64):
                file.seek(size * part // 64)
                digest.update(file.read(1 << 16))
    return f"a folder with digest {digest.hexdigest()}"


def load_config(name: str | Path, trust_remote_code: bool = False, key: str = MODEL_KEY) -> Any:
    from transformers import AutoConfig

    try:
        return with_default_attention(AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code))
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise ConfigError(f"{key}: {name} cannot be loaded: {first_line(error)}") from error


def with_default_attention(config: Any) -> Any:
    """Return a copy of a config with which transformers chooses the attention anew.

    A model's own config says that the choice is made, but does not store it. Saved so, it loads with eager attention,
    which takes far more memory, and with which Falcon adds ALiBi twice.
    """
    config = copy.deepcopy(config)
    config._attn_implementation_autoset = False
    return config


def empty_model(config: Any, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    """Build a causal model on the meta device, where it takes no memory."""
    import torch
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, torch_dtype=dtype, **options)
    except (ValueError, ImportError) as error:
        raise ConfigError(f"{MODEL_KEY}: this is no causal model that can be built: {first_line(error)}") from error


def blocks_of(model: PreTrainedModel) -> list[nn.Module]:
    """Return the transformer blocks, which are the units of sharding and of activation checkpointing."""
    named = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    stacks = [list(module) for module in model.modules() if type(module).__name__ == "ModuleList"]
    return named or max(stacks, key=len, default=[])


def load_model(name: str | Path, key: str = MODEL_KEY, **options: Any) -> PreTrainedModel:
    """Load a causal model strictly, in the dtype of its files. Its weights are mapped from them, not copied."""
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM

    options.setdefault("trust_remote_code", False)
    config = load_config(name, options["trust_remote_code"], key)
    config.torch_dtype = None  # It can disagree with the files, and "auto" would believe it.
    try:
        model, found = AutoModelForCausalLM.from_pretrained(
            name, config=config, torch_dtype="auto", output_loading_info=True, **options
        )
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise ConfigError(f"{key}: {name} cannot be loaded: {first_line(error)}") from error
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise ConfigError(f"{key}: the weights of {name} do not match its config: {error}") from error
    for kind in ("missing", "unexpected"):
        if names := found[f"{kind}_keys"]:
            raise ConfigError(f"{key}: {name} has {len(names)} {kind} weights, such as {sorted(names)[0]}.")
    return model

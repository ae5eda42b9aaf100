"""Hugging Face models, by name or by folder. Importing this loads neither torch nor transformers."""

from __future__ import annotations

import copy
import functools
import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from composer_ext import files, stack
from composer_ext.errors import ConfigError, disk_problem, first_line
from composer_ext.models import quantized, tying
from composer_ext.stack import configs

if TYPE_CHECKING:
    import torch
    from torch import nn
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)

MODEL_KEY = "model.pretrained_model_name_or_path"
_NETWORK = f"Check HTTPS_PROXY, and name your network's certificates in {stack.HUB_CERTIFICATES}."
_COUNTS_OF_FIRST_LAYERS = ("max_window_layers", "first_k_dense_replace", "num_dense_layers")
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
_LISTS_OF_LAYERS = (
    "mlp_only_layers",
    "moe_layers",
    "full_attn_idxs",
)  # They hold layers' numbers, and not an entry for each layer.


def send_no_login() -> None:
    """From now on, ask the hub as nobody, even if the user is logged in."""
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True


def config_file(name: str, key: str = MODEL_KEY, revision: str | None = None) -> Path:
    """Return a model's config.json, downloading nothing else. Errors name `key`."""
    if not Path(name).exists():
        return _download(name, "config.json", key, revision)
    if not (Path(name) / "config.json").is_file():
        raise ConfigError(f"{key}: {name} holds no config.json, so it is not a Hugging Face model folder.")
    return Path(name) / "config.json"


def commit_of(name: str, key: str = MODEL_KEY, revision: str | None = None, file: str = "config.json") -> str | None:
    """Return the commit that a hub repository's `revision` stands for now, or None for a folder."""
    if Path(name).exists():
        return None
    return _download(name, file, key, _completed(name, revision)).parent.name


def _completed(name: str, revision: str | None) -> str | None:
    """Complete the start of a commit from the cache, so that it needs no network."""
    from huggingface_hub import constants

    if revision is None or not re.fullmatch("[0-9a-f]{7,39}", revision):
        return revision
    snapshots = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}" / "snapshots"
    return next((snapshot.name for snapshot in snapshots.glob(f"{revision}*")), revision)


def _download(name: str, file: str, key: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.HFValidationError:
        problem = f"there is no folder {name}."
    except errors.GatedRepoError:
        problem = f"{name} is gated. Accept its licence on huggingface.co, then run `{stack.HUB_LOGIN}`."
    except errors.RevisionNotFoundError:
        key = "model.revision" if key == MODEL_KEY else key
        problem = f"{name} has no commit, tag or branch {revision}."
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        answer = getattr(error, "response", None)
        if answer is None:
            answer = getattr(error.__cause__, "response", None)
        asked = name if revision is None else f"{name} at {revision}"
        if answer is None:
            problem = f"{asked} is not a folder or in the cache, and huggingface.co cannot be reached.\n{_NETWORK}"
        else:
            problem = (
                f"{asked} is not a folder, and huggingface.co does not serve it (HTTP {answer.status_code}).\n"
                f"Check the spelling. For a private model, run `{stack.HUB_LOGIN}`."
            )
    except Exception as error:  # The library falls back on its cache, but not when a proxy or TLS fails.
        if disk_problem(error):
            raise
        with suppress(errors.LocalEntryNotFoundError):
            return Path(hf_hub_download(name, file, revision=revision, local_files_only=True))
        problem = (
            f"{name} is not a folder or in the cache, and the connection to huggingface.co failed: "
            f"{first_line(error):.300}\n{_NETWORK}"
        )
    raise ConfigError(f"{key}: {problem}")


def read_config(name: str, key: str = MODEL_KEY, revision: str | None = None) -> dict[str, Any]:
    """Return a model's config.json as the installed transformers must get it, going by any weights that are here."""
    config = configs.as_meant(_stored_config(name, key, revision), name, key)
    quantized.require_readable(config, name, key)
    may_be_tied = config.get("tie_word_embeddings") is not False or config.get("text_config")
    if may_be_tied and tying.has_own_head(_weight_files(config_file(name, key, revision).parent)):
        return configs.untied(config)
    return config


def other_file(name: str, file: str, revision: str | None) -> Path | None:
    """Return a file of a model that it need not have."""
    if Path(name).exists():
        return Path(name) / file if (Path(name) / file).is_file() else None
    with suppress(ConfigError):
        return _download(name, file, MODEL_KEY, revision)
    return None


def read_tokenizer(name: str, revision: str | None) -> dict[str, Any] | None:
    """Return the contents of its tokenizer.json. One that does not load is refused with the tokenizer."""
    path = other_file(name, "tokenizer.json", revision)
    with suppress(ValueError):
        return json.loads(path.read_bytes()) if path else None
    return None


def bytes_of_weights(name: str, revision: str | None) -> int:
    return sum(path.stat().st_size for path in _weight_files(config_file(name, revision=revision).parent))


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _stored_config(name: str, key: str, revision: str | None) -> dict[str, Any]:
    path = config_file(name, key, revision)
    try:
        return dict(json.loads(path.read_bytes(), object_hook=configs.with_infinities))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{key}: {path} is not a JSON object: {error}") from None


def identify(name: str, commit: str | None) -> str:
    """Name a model at once: by its hub commit, or by a digest of samples from its folder."""
    if commit is not None:
        return f"{name}@{commit[:12]}"
    digest = xxhash.xxh3_64(config_file(name).read_bytes())
    for path in _weight_files(Path(name)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for part in range(64):
                file.seek(size * part // 64)
                digest.update(file.read(1 << 16))
    return f"a folder with digest {digest.hexdigest()}"


def checksum_of_folder(name: str) -> str | None:
    """Return a digest of every byte of a folder's weights, or None for a hub model."""
    if not Path(name).exists():
        return None
    return files.fingerprint([files.checksum(path) for path in _weight_files(Path(name))])


def _weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])


def load_config(
    name: str | Path,
    trust_remote_code: bool = False,
    key: str = MODEL_KEY,
    revision: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Any:
    from transformers import AutoConfig

    meant = read_config(str(name), key, revision)
    try:
        with configs.any_hidden_size():
            config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)
            if meant != _stored_config(str(name), key, revision):
                config = type(config).from_dict({**meant, "_name_or_path": config.name_or_path})
            if overrides:
                config = configs.overridden(config, overrides, "model.config_overrides")
    except ConfigError:
        raise
    except Exception as error:  # transformers 5 validates with errors of its own.
        raise ConfigError(f"{key}: {name} cannot be loaded: {first_line(error)}") from error
    return with_default_attention(config)


def with_default_attention(config: Any) -> Any:
    """Return a copy of a config with which transformers chooses the attention anew.

    A model's own config says that the choice is made, but does not store it. Saved so, it loads with eager attention,
    which takes far more memory, and with which Falcon adds ALiBi twice.
    """
    config = copy.deepcopy(config)
    config._attn_implementation_autoset = False
    return config


def with_layers(config: Any, kept: Sequence[int]) -> Any:
    """Return a copy of a config that has only the `kept` layers, each with its own entry in every list by layer."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    depth, per_layer = text.num_hidden_layers, text.to_dict().get("per_layer_config")
    if (step := getattr(text, "decoder_sparse_step", 1)) != 1:
        text.mlp_only_layers = [layer for layer in range(depth) if (layer + 1) % step or layer in text.mlp_only_layers]
        text.decoder_sparse_step = 1
    for key, value in list(vars(text).items()):
        if key in _LISTS_OF_LAYERS and value:
            setattr(text, key, [kept.index(layer) for layer in value if layer in kept])
        elif "layer" in key and isinstance(value, list | tuple) and len(value) == depth:
            setattr(text, key, [value[layer] for layer in kept])
    for key in (key for key in _COUNTS_OF_FIRST_LAYERS if getattr(text, key, None) is not None):
        setattr(text, key, sum(layer < getattr(text, key) for layer in kept))
    if shared := getattr(text, "num_kv_shared_layers", None):
        text.num_kv_shared_layers = sum(layer >= depth - shared for layer in kept)
    text.num_hidden_layers = len(kept)
    if per_layer:
        text.per_layer_config = {kept.index(int(layer)): own for layer, own in per_layer.items() if int(layer) in kept}
    return config


def auto_class(config: Any) -> Any:
    """`AutoModelForCausalLM` would drop the towers of some wrappers, and refuse others."""
    import transformers

    is_language_model = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    if (
        config.get_text_config() is config
        or is_language_model
        or type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return transformers.AutoModelForCausalLM
    if not stack.IS_CURRENT:
        raise ConfigError(f"{MODEL_KEY}: {config.model_type} is a multimodal wrapper.\n{stack.USE_CURRENT}")
    return transformers.AutoModelForImageTextToText


def empty_model(config: Any, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    """Build a causal model on the meta device, where it takes no memory."""
    import torch

    options = with_exact_attention(config, options)
    try:
        with torch.device("meta"):
            return auto_class(config).from_config(config, **{stack.DTYPE: dtype}, **options)
    except (ValueError, ImportError) as error:
        raise ConfigError(f"{MODEL_KEY}: this is no causal model that can be built: {first_line(error)}") from error


def with_exact_attention(config: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """SDPA leaves out Gemma 2's cap on attention scores, and transformers 4 chooses it all the same."""
    if config.model_type != "gemma2" or not config.attn_logit_softcapping:
        return dict(options)
    if options.get("attn_implementation") == "sdpa":
        raise ConfigError("model.attn_implementation: sdpa cannot cap this model's attention scores. Remove this key.")
    return {**options, "attn_implementation": options.get("attn_implementation") or "eager"}


def blocks_of(model: PreTrainedModel) -> list[nn.Module]:
    """Return the transformer blocks, which are the units of sharding and of activation checkpointing."""
    modules = list((model if model.config.get_text_config() is model.config else model.get_decoder()).modules())
    named = [module for module in modules if type(module).__name__ in (model._no_split_modules or ())]
    stacks = [list(module) for module in modules if type(module).__name__ == "ModuleList"]
    return named or max(stacks, key=len, default=[])


def load_model(
    name: str | Path,
    key: str = MODEL_KEY,
    overrides: Mapping[str, Any] | None = None,
    without_towers: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """Load a causal model strictly, in the dtype of its files. Its weights are mapped from them, not copied."""
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM

    options.setdefault("trust_remote_code", False)
    config = load_config(name, options["trust_remote_code"], key, options.get("revision"), overrides)
    setattr(config, stack.DTYPE, None)  # It can disagree with the files, and "auto" would believe it.
    options, meant = with_exact_attention(config, options), read_config(str(name), key, options.get("revision"))
    try:
        with stack.without_loading_bar():
            model, found = (AutoModelForCausalLM if without_towers else auto_class(config)).from_pretrained(
                name,
                config=config,
                output_loading_info=True,
                **{stack.DTYPE: "auto", **quantized.dequantizing(config)},
                **stack.NO_HUB_KERNELS,
                **options,
            )
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise ConfigError(f"{key}: {name} cannot be loaded: {first_line(error)}") from error
    except RuntimeError as error:
        if "mismatch" not in str(error):
            raise
        raise ConfigError(f"{key}: the weights of {name} do not match its config: {error}") from error
    if read_config(str(name), key, options.get("revision")) != meant:  # Its weights have only now been downloaded.
        return load_model(name, key, overrides, without_towers, **options)
    for kind in ("missing", "unexpected"):
        if names := found[f"{kind}_keys"]:
            problem = f"{name} has {len(names)} {kind} weights, such as {sorted(names)[0]}."
            if not overrides:
                raise ConfigError(f"{key}: {problem}")
            _warn_once(f"With model.config_overrides, {problem}")
    quantized.forget(model)
    text = model.config.get_text_config()
    for count in (count for count in _PREDICTION_LAYERS if getattr(text, count, None)):
        setattr(text, count, 0)
        _warn_once(
            f"transformers does not load the layers of {name} that predict further tokens, so the result has none."
        )
    return model

"""Make a config.json mean the same to transformers 4 and 5.

Version 5 reads all that version 4 writes. The reverse is not so: 4 ignores 5's new keys, and silently takes its
defaults. So configs are put in 4's spelling, both when they are read and when they are written.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from composer_ext import stack
from composer_ext.errors import ConfigError, suggest

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPE_TYPES_IN_4 = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")
_OLD_ROPE_KEYS = ("rope_theta", "rotary_emb_base")


class _OnlyIn5(Exception):
    """transformers 4 has no way to say what this key says."""


def as_meant(config: Mapping[str, Any], name: str, key: str) -> dict[str, Any]:
    """Return the contents of `name`'s config.json as the installed transformers must get them. Errors name `key`."""
    config = _without_stale_rope(config)
    if stack.IS_CURRENT:
        return config
    try:
        _require_known_type(config)
        sliding = _sliding_layers(config)  # Version 4 gives all layers one mask, with any window that is named.
        if sliding and sliding < config["num_hidden_layers"]:
            raise _OnlyIn5("window in only some layers")
        return _in_old_spelling({**config, "sliding_window": None} if sliding == 0 else config)
    except _OnlyIn5 as error:
        raise ConfigError(
            f"{key}: the config of {name} has a {error} that transformers 4 cannot compute.\n{stack.USE_CURRENT}"
        ) from None


def with_infinities(value: dict[str, Any]) -> Any:
    """For `json.loads`: version 5 writes an infinity as an object."""
    return float(value["__float__"]) if "__float__" in value else value


def as_dict(config: Any) -> dict[str, Any]:
    """Return what to store of a transformers config."""
    contents = json.loads(config.to_json_string(), object_hook=with_infinities)
    contents.pop("_attn_implementation_autoset", None)  # See `hub.with_default_attention`.
    return portable(contents)


def portable(contents: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's contents in version 4's spelling. What that version cannot compute stays in 5's."""
    layer_types = {"layer_types": contents["layer_types"]} if "layer_types" in contents else {}
    for attempt in (contents, {**contents, "layer_types": None}):
        with suppress(_OnlyIn5):
            result = _in_old_spelling(_without_stale_rope(attempt))
            return {key: value for key, value in result.items() if key != "layer_types"} | layer_types
    return dict(contents)


def overridden(config: Any, overrides: Mapping[str, Any], key: str) -> Any:
    """Return a transformers config with other values, which may be in either spelling. Errors name `key`."""
    contents = as_dict(config)
    if "num_hidden_layers" in overrides:
        contents.pop("layer_types", None)
    for name, value in overrides.items():
        if name not in contents and name != "rope_parameters" and not hasattr(config, name):
            raise ConfigError(f"{key}.{name}: the model's config has no such key. {suggest(name, contents)}")
        is_section = name.endswith("_config") and isinstance(value, dict)
        contents[name] = {**(contents.get(name) or {}), **value} if is_section else value
    contents.pop("transformers_version", None)
    with any_hidden_size():
        return type(config).from_dict(
            {**as_meant(contents, config.name_or_path, key), "_name_or_path": config.name_or_path}
        )


def untied(config: Mapping[str, Any]) -> dict[str, Any]:
    inner = {"text_config": untied(config["text_config"])} if config.get("text_config") else {}
    return {**config, **inner, "tie_word_embeddings": False}


def write(config: Any, folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(as_dict(config), indent=2, sort_keys=True) + "\n")


@contextmanager
def any_hidden_size() -> Iterator[None]:
    """While this is open, transformers 5 makes configs whose hidden size is no multiple of their heads.

    With a `head_dim`, such a model computes as well as any. Version 4 loads it, so users have them.
    """
    with ExitStack() as patches:
        if stack.IS_CURRENT:
            from transformers import Gemma2Config, Gemma3TextConfig, LlamaConfig

            for kind in (LlamaConfig, Gemma2Config, Gemma3TextConfig):
                checks = [check for check in kind.__class_validators__ if check.__name__ != "validate_architecture"]
                patches.enter_context(patch.object(kind, "__class_validators__", checks))
        yield


def _require_known_type(config: Mapping[str, Any]) -> None:
    is_from_later_version = stack.release(str(config.get("transformers_version", ""))) > stack.TRANSFORMERS
    if is_from_later_version and "auto_map" not in config:
        from transformers import CONFIG_MAPPING

        if config.get("model_type") not in CONFIG_MAPPING:
            raise _OnlyIn5(f"model_type, {config.get('model_type')},")


def _sliding_layers(config: Mapping[str, Any]) -> int | None:
    """Return how many layers of a Qwen slide a window, going by the keys that version 4 writes."""
    if config.get("model_type") not in ("qwen2", "qwen3", "qwen2_moe") or config.get("layer_types"):
        return None
    if not (config.get("use_sliding_window") and config.get("sliding_window", 4096)):
        return 0
    depth, first = config["num_hidden_layers"], config.get("max_window_layers", 28)
    return len(range(0, min(first, depth), 2) if config["model_type"] == "qwen2_moe" else range(first, depth))


def _without_stale_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """When version 4 saves a model that 5 wrote, it keeps `rope_parameters` beside the keys that it really used."""
    written_by_4 = (4,) <= stack.release(str(config.get("transformers_version", ""))) < (5,)
    is_stale = written_by_4 and any(key in config for key in _OLD_ROPE_KEYS)
    return {key: value for key, value in config.items() if not (is_stale and key == "rope_parameters")}


def _in_old_spelling(config: Mapping[str, Any]) -> dict[str, Any]:
    result = {key: _old_value(value) for key, value in config.items()}
    model_type = result.get("model_type", "")
    if dtype := result.pop("dtype", None):
        result["torch_dtype"] = dtype
    if model_type == "qwen3_moe" and "num_local_experts" in result:
        result["num_experts"] = result.pop("num_local_experts")
    if result.get("use_bidirectional_attention"):
        raise _OnlyIn5("use_bidirectional_attention")
    if rope := result.pop("rope_parameters", None):
        result.update(_rope_keys(rope, result))
    if result.get("layer_types"):
        result.update(_window_keys(result["layer_types"], result))
    return result


def _old_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_old_value(item) for item in value]
    return _in_old_spelling(value) if isinstance(value, dict) and "model_type" in value else value


def _rope_keys(rope: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    model_type = config.get("model_type", "")
    if any(isinstance(value, dict) for value in rope.values()):  # One for each kind of layer.
        local = rope.get(_SLIDING) or {}
        if model_type != "gemma3_text" or local.get("rope_type", "default") != "default":
            raise _OnlyIn5("rope_parameters")
        return {**_rope_keys(rope[_FULL], config), "rope_local_base_freq": local.get("rope_theta", 10_000.0)}

    scaling = dict(rope)
    keys: dict[str, Any] = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    rope_type = scaling.get("rope_type", scaling.get("type", "default"))
    if rope_type not in _ROPE_TYPES_IN_4 or scaling.get("truncate") is False:
        raise _OnlyIn5("rope_parameters")
    if rope_type == "default" and scaling.keys() - {"rope_type", "type"}:
        raise _OnlyIn5("rope_parameters")
    keys["rope_scaling"] = None if rope_type == "default" else scaling
    if model_type.startswith("gpt_neox"):
        keys.update(rotary_emb_base=keys.get("rope_theta", 10_000), rotary_pct=keys.get("partial_rotary_factor", 0.25))
    if model_type == "dbrx" and "rope_theta" in keys:
        keys["attn_config"] = {**config.get("attn_config", {}), "rope_theta": keys["rope_theta"]}
    if model_type == "phi3" and keys["rope_scaling"]:  # It takes exactly three keys, and works the others out.
        if scaling.get("factor") or scaling.get("attention_factor"):
            raise _OnlyIn5("rope_parameters")
        keys["rope_scaling"] = {"type": "longrope", **{key: scaling[key] for key in ("short_factor", "long_factor")}}
        if "original_max_position_embeddings" in scaling:
            keys["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
    return keys


def _window_keys(layer_types: list[str], config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys from which version 4 works out these `layer_types`. It has one rule for each family."""
    model_type, depth = config.get("model_type", ""), len(layer_types)
    slides = [kind == _SLIDING for kind in layer_types]
    keys: dict[str, Any] = {}
    if model_type in ("gemma2", "gemma3_text", "cohere2"):  # Every nth layer sees all.
        period = 2 if model_type == "gemma2" else [*slides, False].index(False) + 1
        by_rule = [(number + 1) % period != 0 for number in range(depth)]
        keys = {} if model_type == "gemma2" else {"sliding_window_pattern": period}
    elif model_type in ("qwen2", "qwen3"):  # Its config can mix the kinds, but it then computes one mask for all.
        by_rule = [slides[0]] * depth
        keys = {"max_window_layers": 0} if slides[0] else {"sliding_window": None}
    else:  # All layers are alike.
        by_rule = [bool(config.get("sliding_window")) and config.get("use_sliding_window", True)] * depth
    if slides != by_rule:
        raise _OnlyIn5("layer_types")
    return keys

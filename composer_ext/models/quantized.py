"""Sources that were published quantised. Training and cutting need their weights as floats."""

from collections.abc import Mapping
from typing import Any

from composer_ext import stack
from composer_ext.errors import ConfigError

_DEQUANTIZED = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}  # By `quant_method`.


def method_of(config: Mapping[str, Any]) -> str | None:
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    return str(settings.get("quant_method", "bitsandbytes")) if settings else None


def require_readable(config: Mapping[str, Any], name: str, key: str) -> None:
    method = method_of(config)
    if method is not None and method not in _DEQUANTIZED:
        raise ConfigError(f"{key}: {name} is quantised with {method}. Name the model that it was made from.")
    if method is not None and not stack.IS_CURRENT:
        raise ConfigError(f"{key}: {name} is in {method}, which transformers 4 cannot dequantise.\n{stack.USE_CURRENT}")


def dequantizing(config: Any) -> dict[str, Any]:
    """Return the arguments with which `from_pretrained` gives floats."""
    import torch
    import transformers

    method = method_of(config.to_dict())
    if method is None:
        return {}
    return {
        "quantization_config": getattr(transformers, _DEQUANTIZED[method])(dequantize=True),
        stack.DTYPE: torch.bfloat16,
    }


def forget(model: Any) -> None:
    """Or the result would claim to be quantised."""
    for config in {id(each): each for each in (model.config, model.config.get_text_config())}.values():
        vars(config).pop("quantization_config", None)

"""The keys of `fsdp_config`: what each accepts, and what became of those from older Composer releases."""

from collections.abc import Mapping
from typing import Any

from composer_ext.errors import ConfigError, suggest

FORMATS = ("full", "sharded", "local")
_DTYPES = ("fp32", "float32", "fp16", "float16", "bf16", "bfloat16")
_CHOICES = {
    "sharding_strategy": ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2"),
    "backward_prefetch": ("NONE", "BACKWARD_PRE", "BACKWARD_POST"),
    "mixed_precision": ("FULL", "DEFAULT", "PURE"),
    "state_dict_type": FORMATS,
    "save_format": ("local",),
    "fallback": ("sharded", "local", "error"),
}
_FLAGS = (
    "activation_checkpointing",
    "activation_checkpointing_reentrant",
    "activation_cpu_offload",
    "auto_wrap",
    "cpu_offload",
    "forward_prefetch",
    "keep_low_precision_grads",
    "limit_all_gathers",
    "load_monolith_rank0_only",
    "offload_to_cpu",
    "sync_module_states",
    "te_checkpoint_wrapper",
    "te_shard_fp8_weight",
    "use_orig_params",
    "verbose",
)
_COUNTS = ("backward_prefetch_limit", "forward_prefetch_limit")
DEGREES = ("data_parallel_shard_degree", "data_parallel_replicate_degree")
PASSED_THROUGH = ("ignored_modules", "load_planner", "save_planner", "process_group", "sharded_ckpt_prefix_dir")
KEYS = (*_CHOICES, *_FLAGS, *_COUNTS, *DEGREES, *PASSED_THROUGH)

RETIRED = {
    "min_params": "Composer wraps each transformer block, whatever its size",
    "flatten_parameters": "FSDP always flattens parameters",
}
RENAMED = {"load_fsdp_monolith_rank0_only": "load_monolith_rank0_only"}


def checked(key: str, value: Any) -> Any:
    """Return `value` in its standard spelling, or raise an error that names the key."""
    name = f"fsdp_config.{key}"
    if key == "mixed_precision" and isinstance(value, Mapping):
        for part in value:
            _choice(name, part, ("param_dtype", "reduce_dtype", "buffer_dtype"))
        return {part: _dtype(f"{name}.{part}", dtype) if dtype else dtype for part, dtype in value.items()}
    if key in _CHOICES:
        return _choice(name, value, _CHOICES[key])
    if key in _FLAGS and not isinstance(value, bool):
        raise ConfigError(f"{name}: {value!r} is not true or false.")
    is_integer = type(value) is int  # Not isinstance, which would let True and False pass.
    if key in _COUNTS and not (is_integer and value > 0):
        raise ConfigError(f"{name}: {value!r} is not a positive whole number.")
    if key in DEGREES and not (is_integer and (value > 0 or value == -1)):
        raise ConfigError(f"{name}: {value!r} is not a positive whole number or -1.")
    if key not in KEYS:
        raise ConfigError(f"{name}: unknown key. {suggest(key, KEYS)}")
    return value


def _dtype(name: str, value: Any) -> str:
    return _choice(name, str(value).removeprefix("torch.").removeprefix("amp_"), _DTYPES)


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if str(value).lower() == choice.lower():
            return choice
    raise ConfigError(f"{name}: {value!r} is not known. {suggest(value, choices)}")

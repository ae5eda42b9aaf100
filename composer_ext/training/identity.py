"""The settings that decide which model a run trains. Hardware, logging, saving and the duration may change."""

from typing import Any

from composer_ext import files
from composer_ext.config.job import Job
from composer_ext.errors import ConfigError
from composer_ext.models import hub

DATA = "data_local"  # Known only once the data is tokenized.
_BUILT_MODEL = "model"  # A fingerprint of the arguments from which llm-foundry builds the model, if it does.

_KEYS = (
    "model.master_weights_dtype",
    "model.peft_config",
    "mixture",
    "max_seq_len",
    "global_train_batch_size",
    "seed",
    "optimizer",
    "scheduler",
    "algorithms",
    # The losses that the record holds must stay comparable with those to come.
    "eval_sequences",
    "eval_subset_num_batches",
    "eval_loader",
)
_OPTIONAL_SECTIONS = ("eval_loader", "model.peft_config")
# Users can add keys to these sections. A new key anywhere else comes from a later release, and is no change.
_FREE_FORM = ("optimizer.", "scheduler.", "algorithms.", "mixture.proportions.", "mixture.reference_losses.")


def of(job: Job) -> dict[str, Any]:
    """Return the job's settings by their dotted keys, all but `DATA`."""
    config = job.config
    built = config.model.foundry_arguments
    identity = {
        hub.MODEL_KEY: hub.identify(config.source) if config.source else "",
        _BUILT_MODEL: files.fingerprint(built) if built else None,
        "distill.teacher": hub.identify(config.teacher) if config.teacher else None,
        "recipe": job.recipe.name,
    }
    values = config.model_dump(mode="json")
    distill_keys = ("distill.weight", "distill.hidden_weight") if config.distill else ()
    for key in (*job.recipe.fixed_keys, *distill_keys, *_KEYS):
        value: Any = values
        for name in key.split("."):
            value = None if value is None else value[name]
        identity.update(_flattened(key, value))
    return identity


def _flattened(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {key: value}
    found = {}
    for name, inner in value.items():
        found.update(_flattened(f"{key}.{name}", inner))
    return found


def refuse_changed_settings(started_with: dict[str, Any], now: dict[str, Any], folder: str) -> None:
    free_form_keys = [key for key in now if key.startswith(_FREE_FORM)]
    for key in (*started_with, *free_form_keys):
        before, after = started_with.get(key), now.get(key)
        if key == DATA:
            continue
        if before != after:
            raise _refusal(key, "with another model" if key == _BUILT_MODEL else f"with {before}, not {after}", folder)
        if before is None and key in _OPTIONAL_SECTIONS and any(inner.startswith(f"{key}.") for inner in now):
            raise _refusal(key, "without this section", folder)


def refuse_changed_data(started_with: dict[str, Any], data: Any, folder: str) -> None:
    if started_with[DATA] != data:
        raise _refusal(DATA, "on other data", folder)


def _refusal(key: str, how: str, folder: str) -> ConfigError:
    return ConfigError(
        f"{key}: the run in {folder} was started {how}.\n"
        f"Undo the change to resume it. For a new run, set save_folder to another folder, or delete {folder}."
    )

"""summary.json: what a run is, how far it has come, and what it has measured."""

import json
from pathlib import Path
from typing import Any

from composer_ext import files
from composer_ext.config.schema import Config
from composer_ext.errors import ConfigError, InputError
from composer_ext.models import hub

NAME = "summary.json"
VERSION = 1

# The keys that decide which model is trained. Hardware, logging, saving and the duration may change on a resume.
_IDENTITY: dict[str, Any] = {
    "prune": True,
    "mixture": True,
    "distill": {"weight", "hidden_weight"},
    "model": {"master_weights_dtype", "peft_config"},
    "spin": {"prompts", "beta", "loss", "supervised_weight", "mix_previous", "max_new_tokens", "temperature", "top_p"},
    # The losses that the summary holds must stay comparable with those to come.
    **dict.fromkeys(("eval_sequences", "eval_subset_num_batches", "eval_loader"), True),
    **dict.fromkeys(("max_seq_len", "global_train_batch_size", "seed", "optimizer", "scheduler", "algorithms"), True),
}


def read(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        summary = json.loads(path.read_bytes())
        newer = summary["version"] > VERSION
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path}: this is not a run's summary. Restore it, or choose another save_folder.") from None
    if newer:
        raise InputError(f"{path}: it has format version {summary['version']}. Upgrade composer-ext to read it.")
    return dict(summary)


def identity(config: Config) -> dict[str, Any]:
    """Return the settings that must not change within a run, by their dotted keys."""
    found: dict[str, Any] = {
        hub.MODEL_KEY: config.source and hub.identify(config.source),
        "model": files.fingerprint(built) if (built := config.model.foundry_arguments) else None,
        "distill.teacher": config.teacher and hub.identify(config.teacher),
    }
    found.update({"prune.method": None, "spin.beta": None, "model.peft_config.r": None})  # For absent sections.
    if config.spin:  # The rounds that are done cannot be trained on.
        found.update(max_duration=config.max_duration, train_subset_num_batches=config.train_subset_num_batches)
    _flatten(config.model_dump(mode="json", include=_IDENTITY), "", found)
    return found


def _flatten(value: Any, key: str, found: dict[str, Any]) -> None:
    if not isinstance(value, dict):
        found[key] = value
        return
    for name, inner in value.items():
        _flatten(inner, f"{key}.{name}" if key else name, found)


def refuse_changes(summary: dict[str, Any], now: dict[str, Any], folder: str) -> None:
    """Refuse to go on with a run under other settings than those it began with."""
    before = summary["identity"]
    # A key that a later release added is absent from `before`. Only free-form sections can gain keys by a user's hand.
    free_form = ("optimizer.", "scheduler.", "algorithms.", "mixture.proportions.", "mixture.reference_losses.")
    keys = [key for key in {**before, **now} if key in before or key.startswith(free_form)]
    for key in sorted(keys, key=lambda key: key == "data_local"):
        if key == "data_local" and key not in now:  # The data has not been read yet.
            continue
        if before.get(key) != now.get(key):
            others = {"data_local": "on other data", "model": "with another model"}
            change = others.get(key) or f"with {before.get(key)}, not {now.get(key)}"
            raise ConfigError(
                f"{key}: the run in {folder} was started {change}.\n"
                f"Undo the change to resume it. For a new run, set save_folder to another folder, or delete {folder}."
            )


def holds_work(summary: dict[str, Any]) -> bool:
    """Whether a run has left more than measurements, even if it has no checkpoint."""
    return any(key in summary for key in ("kept", "rounds", "finished"))

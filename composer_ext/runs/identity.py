"""What decides which model a run trains, by dotted key. Hardware, logging, saving and the duration may change."""

from typing import Any

from composer_ext import files
from composer_ext.config.job import CALIBRATION_KEY, Job
from composer_ext.errors import ConfigError
from composer_ext.models import hub

# These three take long to find, so they are compared when they are known, and not with the settings.
DATA = "data_local"
MODEL_FILES = f"{hub.MODEL_KEY}.files"
TEACHER_FILES = "distill.teacher.files"
_SLOW = {DATA: "on other data", MODEL_FILES: "with other weights", TEACHER_FILES: "with other weights"}

_BUILT_MODEL = "model"  # A fingerprint of the arguments from which llm-foundry builds the model, if it does.
_KEYS = (
    "model.master_weights_dtype",
    "model.peft_config",
    "model.load_in_4bit",
    "mixture",
    "max_seq_len",
    "global_train_batch_size",
    "train_subset_num_batches",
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
# These are there only where they are set, so that a run of an earlier release has the identity that it had.
_IF_SET = ("model.load_in_4bit", "prune.target.size", "prune.target.vocab_size", "distill.answers")


def of_settings(job: Job) -> dict[str, Any]:
    config = job.config
    built = config.model.foundry_arguments
    identity: dict[str, Any] = {
        hub.MODEL_KEY: hub.identify(config.source, job.commit_of(config.source)) if config.source else "",
        _BUILT_MODEL: files.fingerprint(built) if built else None,
        "distill.teacher": hub.identify(config.teacher, job.commit_of(config.teacher)) if config.teacher else None,
        "recipe": job.recipe.name,
    }
    keys = [*job.recipe.fixed_keys, *_KEYS]
    if config.distill is not None:
        keys += ["distill.weight", "distill.hidden_weight", "distill.temperature"]
    if config.mixture.dynamic:  # Each evaluation changes the mixture.
        keys.append("eval_interval")
    values = config.model_dump(mode="json")
    for key in keys:
        value: Any = values
        for name in key.split("."):
            value = None if value is None else value[name]
        identity.update(_flattened(key, value))
    identity["distill.answers"] = config.answers if config.is_set("distill.answers") else None
    if job.pruning:
        identity[CALIBRATION_KEY] = job.calibration_sequences
    return {key: value for key, value in identity.items() if value or key not in _IF_SET}


def of_model_files(job: Job) -> dict[str, Any]:
    """Read all of the model and of the teacher, where they are folders. A hub model has its commit."""
    names = {MODEL_FILES: job.config.source, TEACHER_FILES: job.config.teacher}
    digests = {name: hub.checksum_of_folder(name) for name in set(names.values()) if name}
    return {key: digests[name] for key, name in names.items() if name and digests[name]}


def of_teachers_answers(identity: dict[str, Any], with_data: bool) -> str:
    """Return a fingerprint of what they depend on."""
    keys = ("distill.teacher", hub.MODEL_KEY, "max_seq_len", *([DATA] if with_data else []))
    return files.fingerprint({key: value for key, value in identity.items() if key.startswith(keys)})


def _flattened(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {key: value}
    found = {}
    for name, inner in value.items():
        found.update(_flattened(f"{key}.{name}", inner))
    return found


def refuse_changes(started_with: dict[str, Any], settings: dict[str, Any], job: Job, folder: str) -> None:
    free_form_keys = [key for key in settings if key.startswith((*_FREE_FORM, *_IF_SET))]
    for key in (*started_with, *free_form_keys):
        # `distill.teacher` says whether there is a teacher.
        if key in _SLOW or (key != "distill.teacher" and job.ignores(key)):
            continue
        before, after = started_with.get(key), settings.get(key)
        if before != after:
            raise _refusal(key, "with another model" if key == _BUILT_MODEL else f"with {before}, not {after}", folder)
        if before is None and key in _OPTIONAL_SECTIONS and any(inner.startswith(f"{key}.") for inner in settings):
            raise _refusal(key, "without this section", folder)


def require_same(identity: dict[str, Any], found: dict[str, Any], folder: str) -> None:
    """Compare some of the slow keys with those that `identity` has, and add those that it lacks."""
    for key, value in found.items():
        if identity.setdefault(key, value) != value:
            raise _refusal(key.removesuffix(".files"), _SLOW[key], folder)


def _refusal(key: str, how: str, folder: str) -> ConfigError:
    return ConfigError(
        f"{key}: the run in {folder} was started {how}.\n"
        f"Undo the change to resume it: its config.yaml is a recipe with its own settings. For a new run, set "
        f"save_folder to another folder, or delete {folder}."
    )

"""Keys that have no effect under a config's other settings. An override can leave any idle, so it is no error."""

from composer_ext.config.job import Job, Pruning
from composer_ext.config.schema import Config
from composer_ext.pruning.methods import METHODS
from composer_ext.pruning.target import serving_warning


def unused_keys(config: Config, pruning: Pruning | None) -> dict[str, str]:
    """Return each dotted key or section that does not apply, set or not, with the reason."""
    unused: dict[str, str] = {}

    def add(reason: str, *keys: str) -> None:
        unused.update(dict.fromkeys(keys, reason))

    if pruning is not None:
        method, reason = pruning.method, f"prune.method is {pruning.settings.method}"
        add(reason, *(f"prune.{name}" for name, other in METHODS.items() if other.learned and other is not method))
        if not pruning.settings.wanted.keys() & {"parameters", "size"}:
            add("prune.target names the sizes", "prune.search")
        if not method.refits:
            add(reason, "prune.refit")
        if not (method.needs_calibration or method.learned or len(pruning.targets) > 1):
            add(reason, "prune.calibration_sequences")
    if not config.mixture.dynamic:
        keys = ("reference_losses", "reference_models", "eta", "floor", "cap")
        add("mixture.dynamic is false", *(f"mixture.{key}" for key in keys))
    if config.distill is not None and config.distill.weight == 0:
        add(
            "distill.weight is 0",
            *(f"distill.{key}" for key in ("teacher", "hidden_weight", "temperature", "precompute", "answers")),
        )
    memory = config.memory
    if not (memory.offload == "disk" or memory.budget or memory.offload_weights or pruning):
        add("memory.offload is not disk", "memory.offload_folder")
    if not config.icl_tasks:
        add("there are no icl_tasks", "icl_seq_len", "icl_subset_num_batches")
    return unused


def warnings_for(job: Job) -> list[str]:
    """Return one line for each reason that makes a key of the user's idle, and any about the target's shape."""
    by_reason: dict[str, list[str]] = {}
    for key, reason in job.unused.items():
        if job.config.is_given(key):
            by_reason.setdefault(reason, []).append(key)
    lines = [f"{', '.join(keys)}: ignored, since {reason}." for reason, keys in by_reason.items()]
    if job.pruning is not None and (warning := serving_warning(job.pruning.source, job.pruning.targets[0])):
        lines.append(warning)
    return [*lines, *filter(None, [job.without_gguf])]

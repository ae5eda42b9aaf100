"""Get the models that a run reads onto each machine, and make sure that they are sound."""

from contextlib import suppress

from composer_ext.config.job import Job
from composer_ext.errors import ConfigError
from composer_ext.loading.models import read_model
from composer_ext.models import hub
from composer_ext.models.architecture import Architecture
from composer_ext.parallel import collectives
from composer_ext.tensors import pages
from composer_ext.tensors.finite import is_finite


def fetch_models(job: Job, with_references: bool, check_weights: bool) -> None:
    """Download them here, where ranks wait for each other for as long as it takes. Later, they would time out."""
    config = job.config
    keys: dict[str, str] = {}
    if with_references:
        keys.update(dict.fromkeys(config.reference_models, "mixture.reference_models"))
    if config.teacher:
        keys[config.teacher] = "distill.teacher"
    if config.source and config.model.pretrained:
        keys[config.source] = hub.MODEL_KEY

    def fetch() -> None:
        for name, key in keys.items():
            if key == hub.MODEL_KEY and job.built_by_foundry:
                with suppress(ConfigError):  # llm-foundry is less strict, and has the last word.
                    read_model(job, name)
            elif check_weights:
                _require_finite(job, name, key)
            elif job.commit_of(name) is not None:
                read_model(job, name, key)

    collectives.once_per_machine(fetch)
    if job.pruning is not None and "parameters" in job.pruning.settings.wanted:
        as_fetched = Architecture.of(hub.read_config(config.source, revision=job.commit_of(config.source)))
        if as_fetched.parameters != job.pruning.source.parameters:
            raise ConfigError(
                f"{hub.MODEL_KEY}: its files hold an output layer that its config does not count.\n"
                "Now that they are here, run the same command again."
            )


def _require_finite(job: Job, name: str, key: str) -> None:
    for weight_name, weight in read_model(job, name, key).named_parameters():
        if not is_finite(weight, after_chunk=pages.drop):  # This copy of the model is not used again.
            raise ConfigError(f"{key}: {name} is broken: its weight {weight_name} is not finite.")

"""Where a model came from, through any runs that made it, for its model card."""

from pathlib import Path

from composer_ext.config.load import load
from composer_ext.config.schema import Config
from composer_ext.errors import ComposerExtError
from composer_ext.export.card import Origin
from composer_ext.runs import names
from composer_ext.runs.record import RunRecord

_MOST_RUNS = 16


def of_model(name: str, revision: str | None, depth: int = 0) -> Origin:
    run = Path(name).parent
    if Path(name).name == names.RESULT and (run / names.RECORD).is_file() and depth < _MOST_RUNS:
        try:
            if record := RunRecord.parse((run / names.RECORD).read_bytes(), name):
                return of_run(load(str(run / names.CONFIG)), record, depth + 1)
        except ComposerExtError:  # Its config has been edited.
            pass
    return Origin.of(name, revision)


def of_run(config: Config, record: RunRecord, depth: int = 0) -> Origin:
    """Only settings that are numbers or names of ours are told."""
    origin = of_model(config.source, record.commits.get(config.hub_request(config.source)), depth)
    details = [str(record.shape)] if record.shape else []
    details += [f"a vocabulary of {len(record.kept_tokens):,}"] if record.kept_tokens else []
    details += ["LoRA"] if config.model.peft_config else []
    if not record.result_is_cut:
        how = "distilled" if config.teacher else "trained"
        duration = record.durations.get(config.max_duration, config.max_duration)
        details.append(f"{how} for {duration}, in batches of {config.global_train_batch_size}")
    return origin._replace(steps=[*origin.steps, f"The `{record.identity['recipe']}` recipe: {'; '.join(details)}"])

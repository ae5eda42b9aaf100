"""What a run keeps in its `save_folder`, by name."""

from composer_ext.checkpoint.folder import LATEST, LATEST_POINTER
from composer_ext.config.job import Job
from composer_ext.models.formats import Format
from composer_ext.report.history import EVENTS, METRICS, REPORT

RECORD = "summary.json"
RECORD_COPY = ".summary.json.copy"
CONFIG = "config.yaml"
RESULT = "huggingface"
ADAPTER = "adapter"
CUT = "cut"
EXPORTS = "exports"
ANSWERS = "answers"
# Hidden, and deleted once they have served.
CUTTING = ".cutting"
UNCUT = ".uncut"
TEACHER = ".teacher"
STUDENT = ".student"
EXPORTING = ".exporting"
OF_EVERY_RUN = (CONFIG, REPORT, METRICS, EVENTS, LATEST, LATEST_POINTER)


def of_round(number: int) -> str:
    return f"round-{number}"


def export(format: Format) -> str:
    return f"{EXPORTS}/{format.file_name}"


def results(job: Job) -> list[str]:
    """Return the models that a finished run leaves. Of several rounds, each merges its adapter."""
    keeps_adapter = job.config.model.peft_config is not None and job.recipe.rounds_key is None
    return [RESULT, ADAPTER] if keeps_adapter else [RESULT]


def written_by(job: Job) -> list[str]:
    """Return all that the job may write, apart from its record, its checkpoints and hidden scratch files."""
    names = [*OF_EVERY_RUN, *results(job), *map(export, job.formats)]
    if job.pruning is not None and not job.pruning.method.learned:
        names.append(CUT)
    if job.config.answers != "data":
        names.append(ANSWERS)
    if job.recipe.has_rounds:
        names += [of_round(number) for number in range(job.rounds + 1)]
    return names

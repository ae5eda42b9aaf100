"""Decide who scores each of `icl_tasks`: we, for the results table, or llm-foundry, during training."""

from typing import Any

from composer_ext import stack
from composer_ext.config.components import enabled
from composer_ext.config.schema import Config
from composer_ext.data.reading.tasks import Task, tasks_of, why_not_ours


def check_tasks(config: Config) -> tuple[list[Task], list[dict[str, Any]]]:
    """Return our tasks, whose files have been read, and llm-foundry's entries. An entry can be among both."""
    entries = config.icl_tasks or []
    others = [entry for entry in entries if why_not_ours(entry)]
    if others:
        stack.require("llmfoundry", f"icl_tasks: {others[0].get('label')}: {why_not_ours(others[0])}")
    tasks = [task for entry in entries if entry not in others for task in tasks_of(entry)]
    # llm-foundry crashes unless all the questions of a task have as many options.
    uneven = {task.label for task in tasks if len({len(question.options) for question in task.questions()}) > 1}
    wants_them_in_training = (
        config.eval_gauntlet
        or config.eval_interval != "1dur"
        or enabled(config.loggers)
        or config.model.foundry_arguments
    )
    if wants_them_in_training and stack.has("llmfoundry"):
        return tasks, [entry for entry in entries if entry in others or entry["label"] not in uneven]
    return tasks, others

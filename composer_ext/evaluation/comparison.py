"""Measure models side by side: on held-out data, on tasks, and by their answers."""

import functools
import math
from typing import Self

import torch
from transformers import PreTrainedModel

from composer_ext import scores
from composer_ext.config.job import Job
from composer_ext.evaluation.accuracy import accuracy
from composer_ext.evaluation.answers import Questions
from composer_ext.evaluation.metrics import HeldOutComparison
from composer_ext.loading import data_notes, sizing
from composer_ext.loading.data import Data
from composer_ext.loading.frozen import FrozenModels
from composer_ext.models import hub, wrappers
from composer_ext.models.architecture import Architecture
from composer_ext.models.labels import IGNORE
from composer_ext.parallel import collectives
from composer_ext.parallel.runtime import Runtime
from composer_ext.planning.budget import generation_room_here
from composer_ext.runs.record import MeasuredModel


class ModelComparison:
    """Each model is compared with the first. All ranks must call each method.

    A batch of answers may hold `room` tokens, or else as many as this machine has memory for.
    """

    def __init__(self, job: Job, data: Data, runtime: Runtime, room: int | None = None) -> None:
        self.questions = Questions(data, runtime, room or generation_room_here(job, runtime.precision))
        self.job, self.data, self.runtime = job, data, runtime
        self.held_out = HeldOutComparison(data.held_out, runtime, job.config.eval_subset_num_batches)

    def only_with_first(self) -> Self:
        """From now on, no model becomes the first. If there is none yet, none is compared."""
        self.held_out.takes_first = False
        return self

    @functools.cached_property
    def _bytes_a_token(self) -> dict[str, float]:
        """Of the held-out tokens that count, by domain."""
        found = {}
        for domain, evaluator in self.data.held_out.items():
            labels = (batch["labels"][:, 1:].cpu() for batch in self.held_out.microbatches(evaluator))
            rows = [row[row != IGNORE].tolist() for batch in labels for row in batch]
            sizes = [sum(len(self.data.tokenizer.decode(row).encode()) for row in rows), sum(map(len, rows))]
            size, tokens = collectives.sum_over_ranks(torch.tensor(sizes)).tolist()
            found[domain] = max(1, size) / max(1, tokens)
        return found

    def of(self, model: PreTrainedModel) -> tuple[MeasuredModel, float]:
        """Also return its tokens a second, the one figure that does not repeat."""
        config, metrics = self.job.config, self.held_out.add(model)
        most = config.icl_subset_num_batches and config.icl_subset_num_batches * config.device_eval_batch_size
        tasks = {}
        for task in self.job.tasks:
            length = task.max_seq_len or config.icl_seq_len or config.max_seq_len
            tasks[task.name] = accuracy(model, self.data.tokenizer, task, task.questions()[:most], length, self.runtime)
        figures = metrics._asdict()
        speed = round(figures.pop("tokens_per_second"), 1)
        answers = self.questions.answered_by(model)
        figures |= scores.means([answer.model_dump() for answer in answers])
        measured = MeasuredModel(**wrappers.sizes(model), **figures, tasks=tasks, answers=answers)
        measured.bits_per_byte = {
            name: loss / math.log(2) / self._bytes_a_token[name] for name, loss in measured.loss.items()
        }
        architecture = Architecture.if_known(model.config.to_dict(), model)
        if architecture is not None and architecture.active_parameters:
            measured.active_parameters = architecture.active_parameters
        return measured, speed


def of_jobs(jobs: list[Job]) -> list[tuple[MeasuredModel, float]]:
    """Measure each job's model. One whose tokenizer reads the data otherwise than the first's is not compared."""
    results, first = [], None
    runtimes = [Runtime.start(job.precision, job.config.dist_timeout) for job in jobs]
    for job, runtime in zip(sizing.with_one_length(jobs), runtimes, strict=True):
        comparison = ModelComparison(job, Data(job), runtime)
        if not (job.tasks or job.config.eval_prompts or comparison.data.held_out):
            comparison.data.require_held_out("eval")
        first = first or comparison
        data_notes.log_left_out(comparison.data.domains)
        if comparison.data.identity() == first.data.identity():
            comparison.held_out.first = first.held_out.first
        results.append(comparison.of(FrozenModels(job, runtime).load(job.config.source)))
        results[-1][0].bytes = hub.bytes_of_weights(job.config.source, job.commit_of(job.config.source))
    return results

"""Measure models side by side: on held-out data, on tasks, and by their answers to a few prompts."""

import functools
import logging
import math
from typing import Self

import numpy as np
import torch
from transformers import PreTrainedModel

from composer_ext.config.job import Job
from composer_ext.data.batching.loaders import evenly_spaced
from composer_ext.data.tokenizing import encoding
from composer_ext.data.tokenizing.examples import Example
from composer_ext.data.tokenizing.templating import Template, say
from composer_ext.errors import first_line
from composer_ext.evaluation.accuracy import accuracy
from composer_ext.evaluation.metrics import HeldOutComparison
from composer_ext.generation import sampler
from composer_ext.loading import data_notes
from composer_ext.loading.data import Data
from composer_ext.loading.frozen import FrozenModels
from composer_ext.models import hub, wrappers
from composer_ext.models.architecture import Architecture
from composer_ext.models.labels import IGNORE
from composer_ext.parallel import collectives
from composer_ext.parallel.runtime import Runtime
from composer_ext.runs.record import Answer, MeasuredModel

log = logging.getLogger(__name__)

_PROMPTS = 4
_TEXT_PROMPT_TOKENS = 24
_ANSWER_TOKENS = 48


class ModelComparison:
    """Each model is compared with the first. All ranks must call each method."""

    def __init__(self, job: Job, data: Data, runtime: Runtime) -> None:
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
        measured = MeasuredModel(**wrappers.sizes(model), **figures, tasks=tasks, answers=self._answers(model))
        measured.bits_per_byte = {
            name: loss / math.log(2) / self._bytes_a_token[name] for name, loss in measured.loss.items()
        }
        architecture = Architecture.if_known(model.config.to_dict(), model)
        if architecture is not None and architecture.active_parameters:
            measured.active_parameters = architecture.active_parameters
        return measured, speed

    def _answers(self, model: PreTrainedModel) -> list[Answer]:
        tokenizer = self.data.tokenizer
        longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        prompts = [(text, ids[-(longest - 1) :]) for text, ids in self._prompts()]
        if not prompts:
            return []
        limit = min(_ANSWER_TOKENS, longest - max(len(ids) for _, ids in prompts))
        try:
            stops = self.data.closing_tokens
            with self.runtime.autocast():
                ids, count = [ids for _, ids in prompts], len(prompts)
                answers = sampler.generate(model, ids, [[0]] * count, [limit] * count, stops, temperature=0, top_p=1)
        except Exception as error:  # A model's own code may not generate, which is no reason to lose its figures.
            log.warning("This model's answers cannot be shown: %s", first_line(error))
            return []
        return [
            Answer(prompt=text, answer=tokenizer.decode(answer, skip_special_tokens=True), stopped=answer[-1] in stops)
            for (text, _), answer in zip(prompts, answers, strict=True)
        ]

    def _prompts(self) -> list[tuple[str, np.ndarray]]:
        """Return each as it is shown, and as the model gets it."""
        tokenizer, prompts = self.data.tokenizer, []
        for text in self.job.config.eval_prompts:
            formatted = Template(tokenizer).prompt([say("user", text)]) if tokenizer.chat_template else text
            [ids] = encoding.encode([formatted], tokenizer, add_special_tokens=not tokenizer.chat_template)
            prompts.append((text, np.array(ids)))
        if prompts:
            return prompts
        domains = [domain for domain in self.data.domains.values() if domain.held_out][:_PROMPTS]
        for domain in domains:
            for index in evenly_spaced(len(domain.held_out), _PROMPTS // len(domains)):
                sample = domain.held_out[index]
                end = (
                    sample.is_answer.argmax()
                    if isinstance(sample, Example)
                    else min(_TEXT_PROMPT_TOKENS, len(sample) // 2)
                )
                start = Example.from_sample(sample).ids[:end]
                prompts.append((encoding.readable(start.tolist(), tokenizer), start))
        return prompts


def of_jobs(jobs: list[Job]) -> list[tuple[MeasuredModel, float]]:
    """Measure each job's model. One whose tokenizer reads the data otherwise than the first's is not compared."""
    results, first = [], None
    for job in jobs:
        runtime = Runtime.start(job.precision, job.config.dist_timeout)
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

"""Have the teacher answer the data's files of prompts, before anything else reads them."""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np

from composer_ext.data.reading import prompts
from composer_ext.data.reading.chats import chat_of, with_answer
from composer_ext.data.tokenizing.formatter import Formatter, start_of_last_answer, unflagged
from composer_ext.errors import ConfigError
from composer_ext.generation.answering import Answerer, Request
from composer_ext.loading.data import Data
from composer_ext.loading.frozen import FrozenModels
from composer_ext.parallel.runtime import Runtime
from composer_ext.planning.plan import Plan
from composer_ext.resumable.row_store import Row
from composer_ext.runs import identity, names
from composer_ext.runs.folder import RunFolder
from composer_ext.runs.record import RunRecord

log = logging.getLogger(__name__)


def stored_answers(folder: RunFolder, record: RunRecord) -> dict[int, str] | None:
    if record.prompt_answers is None:
        return None
    return {number: row["text"] for number, row in folder.row_store(record.prompt_answers).rows.items()}


def answer_all(plan: Plan, runtime: Runtime, folder: RunFolder, record: RunRecord) -> str:
    """Return the name of the folder that has the answers. They are greedy, and in the teacher's whole vocabulary."""
    job, length = replace(plan.job, kept_tokens=None), plan.job.config.max_seq_len
    if job.untaught_tokens:
        raise ConfigError(f"data_local: it has prompts with no answers, and {job.why_not_answers_of('teacher')}.")
    name = f"{names.ANSWERS}/prompts-{identity.of_teachers_answers(record.identity, with_data=False)}"
    data, store, requests = Data(job), folder.row_store(name), {}
    formatter = Formatter(data.tokenizer, length)
    for each in prompts.unanswered(job.domains):
        if (number := prompts.number_of(each)) not in store.rows:
            for sequence in formatter.sequences(chat_of(with_answer(each, "a")), Counter())[-1:]:
                prompt = unflagged(sequence[: start_of_last_answer(sequence)])
                if len(prompt) < length:
                    requests[number] = Request(np.array(prompt), limit=length - len(prompt))

    def row_of(number: int, ids: list[int]) -> Row:
        words = [id_ for id_ in ids if id_ not in data.closing_tokens]
        return {"text": data.tokenizer.decode(words, clean_up_tokenization_spaces=False)}

    if requests:
        log.info("The data has prompts with no answers, so the teacher gives them.")
        model = FrozenModels(job, runtime).load(str(job.config.teacher), key="distill.teacher")
        Answerer(runtime, data.closing_tokens, plan.generation_room).fill(store, model, requests, row_of)
    return name

"""A model's accuracy on a task."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from composer_ext.data.batching import microbatches
from composer_ext.data.reading.tasks import Question, Task
from composer_ext.data.tokenizing import encoding
from composer_ext.data.tokenizing.examples import Example
from composer_ext.memory.head import logits_of
from composer_ext.memory.loss import chunks
from composer_ext.models.labels import next_tokens
from composer_ext.parallel import collectives
from composer_ext.parallel.runtime import Runtime
from composer_ext.progress import reporting
from composer_ext.runs.record import Accuracy

_BATCH_TOKENS = 2048


@torch.no_grad()
def accuracy(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    task: Task,
    questions: Sequence[Question],
    length: int,
    runtime: Runtime,
) -> Accuracy:
    """The answer is the option with the highest log-probability per token, as in llm-foundry. A question with nothing
    to choose from is right if greedy decoding gives its continuation. All ranks must call this."""
    options = [_example(*option, tokenizer, length) for question in questions for option in question.options]
    mean_log_p, all_greedy = _scores(model, options, f"scoring {task.name}", runtime)
    right, first = 0, 0
    for question in questions:
        if task.icl_task_type == "language_modeling":
            right += bool(all_greedy[first])
        else:
            right += int(mean_log_p[first : first + len(question.options)].argmax()) == question.gold
        first += len(question.options)
    share = right / len(questions)
    error = math.sqrt(share * (1 - share) / max(1, len(questions) - 1))
    return Accuracy(accuracy=share, standard_error=error, questions=len(questions))


def _example(context: str, continuation: str, tokenizer: PreTrainedTokenizerBase, length: int) -> Example:
    """A context that is too long loses its start."""
    prompt, answer = encoding.encode([context, continuation], tokenizer, add_special_tokens=False)
    if tokenizer.decode(answer).startswith("  ") or tokenizer.convert_ids_to_tokens(answer[0]) == "\u2581":
        [answer] = encoding.encode([continuation[1:]], tokenizer, add_special_tokens=False)  # It adds its own space.
    bos = encoding.leading_bos(tokenizer)
    start = [bos] if bos is not None else [] if prompt else [tokenizer.eos_token_id]
    answer = answer[: length - len(start) - 1]
    room = length - len(start) - len(answer)
    return Example.of(np.array(start + prompt[-room:]), np.array(answer))


def _scores(model: PreTrainedModel, options: list[Example], doing: str, runtime: Runtime) -> torch.Tensor:
    """Return each continuation's mean log-probability, and whether greedy decoding gives it, as [2, options]."""
    longest_first = sorted(range(len(options)), key=lambda number: -len(options[number].ids))
    lengths = [len(options[number].ids) for number in longest_first]
    layout = microbatches.Layout(max(_BATCH_TOKENS, lengths[0]), rows=1, flexible=True)
    batches = [[longest_first[position] for (position,) in rows] for rows in layout.divide(lengths)]
    ranks, rank = collectives.world_size(), collectives.rank()
    scores = torch.zeros(2, len(options), dtype=torch.float64)
    for first in reporting(doing, range(0, len(batches), ranks)):
        numbers = batches[first + rank] if first + rank < len(batches) else []  # A sharded model needs every rank.
        batch = runtime.composer_device.batch_to_device(microbatches.collate([[options[number]] for number in numbers]))
        labels, width = next_tokens(batch["labels"]), batch["input_ids"].shape[1]
        sums = torch.zeros(3, len(batch["input_ids"]), device=runtime.device)
        with runtime.autocast():
            logits = logits_of(model, {"input_ids": batch["input_ids"]})
            for rows in chunks(logits, batch["predicting"]):
                log_p = logits.rows(rows).log_softmax(-1, dtype=torch.float32)
                wanted = log_p.gather(1, labels[rows, None])[:, 0]
                sums.index_add_(1, rows // width, torch.stack([wanted, log_p.argmax(1) == labels[rows], rows >= 0]))
        total, greedy, count = sums[:, : len(numbers)].double().cpu()
        scores[:, numbers] = torch.stack([total / count, greedy == count])
    return collectives.sum_over_ranks(scores)

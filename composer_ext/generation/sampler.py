"""Sample answers to a batch of prompts. An answer depends on its own seed, and not on the batch that it is in."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch import Tensor

from composer_ext.models.placement import placement_of

# A token of a prompt costs about this share of one that is generated.
_READING = 0.2


class _Sampler(transformers.LogitsProcessor):
    """Draws each row's token with that row's own random numbers, and leaves it as the only one to choose."""

    def __init__(self, uniforms: Tensor, temperature: float, top_p: float) -> None:
        self.uniforms_by_step = iter(uniforms.T)
        self.temperature = temperature
        self.top_p_filter = transformers.TopPLogitsWarper(top_p) if top_p < 1 else None

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if not self.temperature:
            return scores
        logits = scores / self.temperature
        if self.top_p_filter is not None:
            logits = self.top_p_filter(ids, logits)
        # Inverse transform sampling: the first token whose cumulative probability exceeds the row's random number.
        cumulative = logits.double().softmax(1).cumsum(1)
        thresholds = next(self.uniforms_by_step)[:, None] * cumulative[:, -1:]
        drawn = torch.searchsorted(cumulative, thresholds, right=True).clamp_max(scores.shape[1] - 1)
        return torch.full_like(scores, -torch.inf).scatter_(1, drawn, 0)


class _Rows(transformers.StoppingCriteria):
    """A row that has ended is computed along with the rest. So all stop, once that has cost more than starting anew."""

    def __init__(self, width: int, limits: Tensor, stops: Tensor) -> None:
        self.lengths, self.stops = width + limits, stops
        self.ended, self.wasted = torch.zeros_like(limits, dtype=torch.bool), limits.new_zeros(())

    def __call__(self, ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        self.wasted += self.ended.sum()
        self.ended |= torch.isin(ids[:, -1], self.stops) | (ids.shape[1] >= self.lengths)
        return self.ended | (self.wasted > _READING * (~self.ended).sum() * ids.shape[1])


def _contiguous_inputs(head: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Given a strided slice of the last positions, a CPU copies a 16-bit output layer once for each row."""
    return (inputs[0].contiguous(), *inputs[1:])


def generate(
    model: Any,
    prompts: Sequence[np.ndarray],
    seeds: Sequence[Sequence[int]],
    limits: Sequence[int],
    stops: Collection[int],
    temperature: float,
    top_p: float,
) -> list[list[int]]:
    """Return each answer, up to and with its first token in `stops`, or cut off at its limit."""
    answers: list[list[int]] = [[] for _ in prompts]
    uniforms = np.stack([np.random.default_rng(seed).random(max(limits)) for seed in seeds])
    running = list(range(len(prompts)))
    while running:
        done = len(answers[running[0]])
        texts = [[*prompts[row].tolist(), *answers[row]] for row in running]
        sampler = _Sampler(torch.from_numpy(uniforms[running, done:]).to(placement_of(model)[0]), temperature, top_p)
        written = _go_on(model, texts, [limits[row] - done for row in running], stops, sampler)
        for row, tokens in zip(running, written, strict=True):
            end = next((position + 1 for position, token in enumerate(tokens) if token in stops), len(tokens))
            answers[row] = [*answers[row], *tokens[:end]][: limits[row]]
        running = [row for row in running if len(answers[row]) < limits[row] and answers[row][-1] not in stops]
    return answers


def _go_on(
    model: Any, texts: list[list[int]], limits: list[int], stops: Collection[int], sampler: _Sampler
) -> list[list[int]]:
    """Return as many more tokens for each text."""
    width = max(map(len, texts))
    ids, mask = torch.zeros(2, len(texts), width, dtype=torch.long)
    for row, text in enumerate(texts):
        ids[row, -len(text) :], mask[row, -len(text) :] = torch.tensor(text), 1
    # The model's own settings, such as a repetition penalty, would sample from another distribution than it scores.
    settings = transformers.GenerationConfig(
        max_new_tokens=max(limits), eos_token_id=list(stops), pad_token_id=min(stops)
    )
    device, dtype = placement_of(model)
    rows = _Rows(width, torch.tensor(limits, device=device), torch.tensor(list(stops), device=device))
    head = model.get_output_embeddings()
    with (
        patch.object(model, "generation_config", settings),  # As an argument, it would be filled up from the model's.
        patch.multiple(type(model), device=device, dtype=dtype),  # It would look at offloaded weights for these.
        head.register_forward_pre_hook(_contiguous_inputs) if head is not None else nullcontext(),
    ):
        output = model.generate(
            input_ids=ids.to(device),
            attention_mask=mask.to(device),
            logits_processor=transformers.LogitsProcessorList([sampler]),
            stopping_criteria=transformers.StoppingCriteriaList([rows]),
            synced_gpus=False,
        )
    return output[:, width:].tolist()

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
    width = max(map(len, prompts))
    longest = max(limits)
    ids, mask = torch.zeros(2, len(prompts), width, dtype=torch.long)
    for row, prompt in enumerate(prompts):
        left_padding = width - len(prompt)
        ids[row, left_padding:] = torch.from_numpy(prompt)
        mask[row, left_padding:] = 1
    uniforms = torch.from_numpy(np.stack([np.random.default_rng(seed).random(longest) for seed in seeds]))
    # The model's own settings, such as a repetition penalty, would sample from another distribution than it scores.
    settings = transformers.GenerationConfig(max_new_tokens=longest, eos_token_id=list(stops), pad_token_id=min(stops))
    device, dtype = placement_of(model)
    sampler = _Sampler(uniforms.to(device), temperature, top_p)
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
            synced_gpus=False,
        )

    answers = []
    for row, limit in zip(output[:, width:].tolist(), limits, strict=True):
        end = next((position + 1 for position, token in enumerate(row) if token in stops), limit)
        answers.append(row[: min(end, limit)])
    return answers

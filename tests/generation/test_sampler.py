"""Answers are drawn from the model's own distribution, whatever their batch."""

import numpy as np
import pytest
import torch

from composer_ext.generation.sampler import generate
from tests.support.models import VOCABULARY, tiny_model


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_answer_depends_on_its_seed_and_not_on_its_batch(family):
    model, rng = tiny_model(family), np.random.default_rng(0)
    model.generation_config.repetition_penalty = 50.0
    prompts, seeds, limits = [rng.integers(1, 300, size) for size in (9, 5, 2)], [[0], [1], [2]], [4, 12, 12]
    stops = set(range(20))
    together = generate(model, prompts, seeds, limits, stops, 0.8, 0.9)
    assert together == [
        generate(model, [p], [s], [n], stops, 0.8, 0.9)[0] for p, s, n in zip(prompts, seeds, limits, strict=True)
    ]
    assert together != generate(model, prompts, seeds[::-1], limits, stops, 0.8, 0.9)
    for answer, limit in zip(together, limits, strict=True):
        assert not stops & set(answer[:-1]) and (answer[-1] in stops or len(answer) == limit)


def test_rows_that_have_ended_are_not_computed_for_long():
    model, rows = tiny_model(), []
    model.register_forward_pre_hook(lambda _, __, inputs: rows.append(len(inputs["input_ids"])), with_kwargs=True)
    answers = generate(model, [np.array([1, 2])] * 8, [[0]] * 8, [40] + [3] * 7, {VOCABULARY}, 1.0, 1.0)
    assert list(map(len, answers)) == [40] + [3] * 7 and answers[0][:3] == answers[1]
    assert rows == [8] * 4 + [1] * 36


def test_tokens_are_drawn_as_often_as_the_model_expects_them():
    model, prompt = tiny_model(initializer_range=0.4), np.array([5, 6, 7])
    model.generation_config.update(do_sample=True, repetition_penalty=50.0, top_k=1)
    drawn = generate(model, [prompt] * 3000, [[seed] for seed in range(3000)], [1] * 3000, {0}, 1.0, 1.0)
    expected = model(torch.from_numpy(prompt)[None]).logits[0, -1].softmax(0)
    torch.testing.assert_close(torch.tensor(drawn)[:, 0].bincount(minlength=300) / 3000, expected, atol=0.025, rtol=0)


def test_generating_does_not_copy_the_output_layer_for_each_prompt():
    model = tiny_model(vocab_size=20_000).bfloat16().requires_grad_(False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        generate(model, [np.array([5, 6, 7])] * 8, [[0]] * 8, [1] * 8, {0}, 0, 1)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 2 * model.lm_head.weight.nbytes
    assert not model.lm_head._forward_pre_hooks

"""The loss and the sampler."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from composer_ext.config.schema import Spin
from composer_ext.data.tokenizing.examples import Example
from composer_ext.generation.sampler import generate
from composer_ext.memory import loss
from composer_ext.objectives.pairs import Pair, Policy, answer_scores, collate_pairs
from composer_ext.parallel.runtime import Runtime
from tests.support.models import tiny_model
from tests.support.two_models import two_model_loss


def random_pairs(rng, count):
    def tokens():
        return rng.integers(1, 300, rng.integers(1, 12))

    prompts = [tokens() for _ in range(count)]
    return [[Pair(Example.of(prompt, tokens()), Example.of(prompt, tokens()))] for prompt in prompts]


@pytest.mark.parametrize("family", ["llama", "phi", "gemma2"])  # Tied; with a bias; with capped logits.
@pytest.mark.parametrize(("kind", "supervised"), [("sigmoid", 0.0), ("hinge", 0.0), ("sigmoid", 0.3)])
def test_loss_and_gradients_equal_two_models(family, kind, supervised):
    sizes = {"num_key_value_heads": 2, "head_dim": 8} if family == "gemma2" else {}
    opponent, ours, theirs = (tiny_model(family, seed, **sizes) for seed in (0, 1, 1))
    batch = collate_pairs(random_pairs(np.random.default_rng(0), 5))
    expected = two_model_loss(theirs, opponent, batch, 0.2, kind, supervised)
    expected.backward()

    policy = Policy(ours, None, Runtime.start("fp32"), Spin(beta=0.2, loss=kind, supervised_weight=supervised))
    with patch.dict(loss.LOGITS_AT_ONCE, cpu=2000):
        with torch.no_grad():
            batch["opponent"] = answer_scores(opponent, batch)
        found = policy.loss(policy(batch), batch)["total"]
        found.backward()
    assert found.item() == pytest.approx(expected.item(), abs=1e-5)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, other.grad, atol=1e-5, rtol=0)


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


def test_tokens_are_drawn_as_often_as_the_model_expects_them():
    model, prompt = tiny_model(initializer_range=0.4), np.array([5, 6, 7])
    model.generation_config.update(repetition_penalty=50.0, top_k=1)
    drawn = generate(model, [prompt] * 3000, [[seed] for seed in range(3000)], [1] * 3000, {0}, 1.0, 1.0)
    expected = model(torch.from_numpy(prompt)[None]).logits[0, -1].softmax(0)
    torch.testing.assert_close(torch.tensor(drawn)[:, 0].bincount(minlength=300) / 3000, expected, atol=0.025, rtol=0)


def test_generating_does_not_copy_the_output_layer_for_each_prompt():
    model = tiny_model(vocab_size=20_000).bfloat16().requires_grad_(False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        generate(model, [np.array([5, 6, 7])] * 8, [[0]] * 8, [1] * 8, {0}, 0, 1)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 2 * model.lm_head.weight.nbytes
    assert not model.lm_head._forward_pre_hooks

"""The loss and the sampler."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from composer_ext.config.schema import Spin
from composer_ext.data.tokenizing.examples import Example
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
    reference, ours, theirs = (tiny_model(family, seed, **sizes) for seed in (0, 1, 1))
    batch = collate_pairs(random_pairs(np.random.default_rng(0), 5))
    expected = two_model_loss(theirs, reference, batch, 0.2, kind, supervised)
    expected.backward()

    policy = Policy(ours, None, Runtime.start("fp32"), Spin(beta=0.2, loss=kind, supervised_weight=supervised))
    with patch.dict(loss.LOGITS_AT_ONCE, cpu=2000):
        with torch.no_grad():
            batch["reference"] = answer_scores(reference, batch)
        found = policy.loss(policy(batch), batch)["total"]
        found.backward()
    assert found.item() == pytest.approx(expected.item(), abs=1e-5)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, other.grad, atol=1e-5, rtol=0)

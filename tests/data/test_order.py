import collections
import logging
import random

import numpy as np
import pytest

from composer_ext.data.batching import mixture, order
from composer_ext.data.batching.order import SampleOrder, shuffled


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_shuffling_is_a_permutation(size):
    assert sorted(shuffled(index, size, "key") for index in range(size)) == list(range(size))


def test_proportions_hold_and_a_small_domain_wraps_and_says_so(monkeypatch):
    said = []
    monkeypatch.setattr(
        order.log,
        "info",
        lambda *parts: said.append(logging.LogRecord("", 0, "", 0, parts[0], parts[1:], None).getMessage()),
    )
    samples = SampleOrder(
        {"big": range(500), "small": range(10), "unused": range(5)}, {"big": 3, "small": 1, "unused": 0}, 0
    )
    drawn = [samples.draw() for _ in range(120)]
    assert collections.Counter(name for name, _ in drawn) == {"big": 90, "small": 30}
    laps = np.array([index for name, index in drawn if name == "small"]).reshape(3, 10)
    assert (np.sort(laps) == np.arange(10)).all()
    assert (laps[0] != laps[1]).any()
    assert said == ["Domain small has run out after 10 sequences; it repeats in a new order."]


def test_the_order_follows_the_seed_and_resumes():
    first, second, other = (SampleOrder({"a": range(50), "b": range(70)}, {"a": 1, "b": 2}, seed) for seed in (1, 1, 2))
    assert [first.draw() for _ in range(7)] != [other.draw() for _ in range(7)]
    second.load_state_dict(first.state_dict())
    assert [first.draw() for _ in range(200)] == [second.draw() for _ in range(200)]


def test_reweighing_is_the_published_update():
    weights = mixture.reweigh({"a": 0.75, "b": 0.25}, {"a": 2.0, "b": 3.5}, {"a": 2.5, "b": 3.0}, eta=1)
    share = 0.25 * np.exp(0.5) / (0.75 + 0.25 * np.exp(0.5))
    assert weights["b"] == pytest.approx((1 - 1e-4) * share + 1e-4 / 2)


def test_no_domain_takes_over():
    rng = random.Random(0)
    for _ in range(50):
        start = np.random.default_rng(rng.randrange(99)).dirichlet(np.ones(rng.randint(1, 6)))
        weights = initial = dict(enumerate(start))
        for _ in range(5):
            losses = {name: rng.uniform(0, 30) for name in initial}
            weights = mixture.bounded(mixture.reweigh(weights, losses, dict.fromkeys(initial, 1), 1), initial, 0.2, 3)
            assert sum(weights.values()) == pytest.approx(1)
            assert all(0.2 - 1e-9 <= weights[name] / initial[name] <= 3 + 1e-9 for name in initial)


def test_the_scaling_fit_gives_the_published_losses():
    sizes, losses = [6_738_415_616, 13_015_864_320, 68_976_648_192], [1.7520, 1.6680, 1.4621]
    predicted = [mixture.predict_loss(sizes, losses, size) for size in (2_701_560_320, 1_345_423_360, 373_867_520)]
    assert predicted == pytest.approx([1.8712, 1.9643, 2.1401], abs=1e-4)


def test_new_proportions_outrank_saved_weights():
    old, new = (SampleOrder({"a": range(50), "b": range(70)}, {"a": 1, "b": b}, 0) for b in (1, 3))
    old.draw()
    new.load_state_dict(old.state_dict())
    assert (new.weights, new.drawn) == ({"a": 0.25, "b": 0.75}, {"a": 1, "b": 0})

"""The helpers that many tests rest on can fail."""

import pytest
import torch

from benchmarks import shapes
from tests.support.models import largest_difference

WEIGHTS = {"a": torch.zeros(2), "b": torch.ones(2)}


@pytest.mark.parametrize("other", [torch.tensor([1, torch.nan]), torch.tensor([torch.inf, 1]), torch.ones(1)])
def test_weights_that_cannot_be_compared_fail(other):
    with pytest.raises(AssertionError, match="b"):
        largest_difference(WEIGHTS, {**WEIGHTS, "b": other})


def test_a_difference_in_any_weight_counts():
    assert largest_difference(WEIGHTS, {**WEIGHTS, "b": torch.tensor([1, 1.5])}) == 0.5


def test_the_benchmarks_examples_can_be_made(tmp_path):
    """`make gpu-check` needs them, and CI does not run that."""
    assert shapes.long_examples(tmp_path) == f"data_local={tmp_path / 'long-64.jsonl'}"
    assert len((tmp_path / "long-64.jsonl").read_text().splitlines()) == 64

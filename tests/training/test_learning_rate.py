"""`optimizer.lr: auto`."""

import shutil

import pytest

from composer_ext.training.learning_rate import RATES, chosen_rate
from tests.support.models import largest_difference
from tests.support.ranks import on_ranks
from tests.support.recipes import assert_trained, loaded_batches, run_all, said_by, summary, tiny, weights
from tests.support.shared import made_once

AUTO = "optimizer.lr=auto"


MIXED = "distill={weight: 0.5, hidden_weight: 0.1}"  # A random teacher alone teaches nothing about the data.


@pytest.fixture(scope="module")
def with_found_rate(source, corpus, tmp_path_factory):
    def run(folder):
        on_ranks(1, run_all, tiny("prune", source, corpus, folder, MIXED, AUTO, "fsdp_config=null"))
        assert_trained(folder, start=folder / "cut")

    return made_once(tmp_path_factory, "with_found_rate", run)


def test_the_rate_stays_below_the_first_that_does_harm():
    for harmful in range(1, len(RATES)):
        losses = [3.0 - 0.1 * step for step in range(harmful + 1)]
        assert chosen_rate([*losses, float("inf")]) == chosen_rate([*losses, 3.5]) == RATES[harmful - 1]
    assert chosen_rate([3.0, 9.0]) == RATES[0]


def test_noise_in_the_small_loss_of_a_tuned_model_is_no_harm():
    assert chosen_rate([0.043, 0.044, 0.043, 0.042, 0.06]) == RATES[2]


def test_the_finder_leaves_no_trace_but_its_rate(with_found_rate, source, corpus, tmp_path):
    rate = summary(with_found_rate)["learning_rate"]
    assert f"# The learning rate finder chose: optimizer.lr={rate}" in (with_found_rate / "config.yaml").read_text()
    on_ranks(1, run_all, tiny("prune", source, corpus, tmp_path, MIXED, f"optimizer.lr={rate}", "fsdp_config=null"))
    assert largest_difference(weights(tmp_path), weights(with_found_rate)) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(2, []), (3, ["fsdp_config=null"]), (1, ["memory.offload=disk", "device_train_microbatch_size=1"])],
)
def test_the_finder_finds_the_same_rate_on_any_ranks(ranks, settings, with_found_rate, source, corpus, tmp_path):
    on_ranks(ranks, run_all, tiny("prune", source, corpus, tmp_path, MIXED, AUTO, *settings))
    assert summary(tmp_path)["learning_rate"] == summary(with_found_rate)["learning_rate"]
    assert largest_difference(weights(tmp_path), weights(with_found_rate)) < 1e-3


@pytest.mark.slow
def test_a_resumed_run_keeps_its_rate(with_found_rate, source, corpus, tmp_path):
    folder = shutil.copytree(with_found_rate, tmp_path / "run", symlinks=True)
    [(code, output)] = on_ranks(1, said_by, tiny("prune", source, corpus, folder, MIXED, AUTO, "max_duration=8ba"))
    assert code == 0 and "Finding a learning" not in output and loaded_batches(folder) == [6]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("finetune", ["model.peft_config.r=2"]),
        ("continue_pretrain", ["optimizer.name=decoupled_adamw", "optimizer.weight_decay=1e-5"]),
        ("shear", []),
    ],
)
def test_auto_works_in_the_other_recipes(recipe, settings, source, corpus, examples, tmp_path):
    data = examples if recipe == "finetune" else corpus
    for ranks in (1, 2):
        on_ranks(ranks, run_all, tiny(recipe, source, data, tmp_path / str(ranks), AUTO, *settings))
    assert summary(tmp_path / "1")["learning_rate"] == summary(tmp_path / "2")["learning_rate"] > 1e-4


def test_a_longer_recovery_takes_a_higher_rate(source, corpus, tmp_path):
    def rate(batches):
        settings = ["optimizer.lr=auto", f"max_duration={batches}ba", "save_interval=999ba", "fsdp_config=null"]
        on_ranks(1, run_all, tiny("prune", source, corpus, tmp_path / str(batches), *settings))
        return summary(tmp_path / str(batches))["learning_rate"]

    assert rate(100) == pytest.approx(2 * rate(2))

"""`optimizer.lr: auto`, runs that diverge or do harm, and a cut with no training."""

import pytest
from safetensors.torch import load_file

from tests.support.models import largest_difference
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, said_by, summary, tiny, weights

MIXED = "distill={weight: 0.5, hidden_weight: 0.1}"  # A random teacher alone teaches nothing about the data.


def cut_weights(folder):
    return load_file(folder / "cut" / "model.safetensors")


def test_a_run_that_diverges_stops_early_and_names_the_cut(source, corpus, tmp_path):
    command = tiny("prune", source, corpus, tmp_path, "optimizer.lr=10", "max_duration=200ba", "save_interval=99ba")
    [(code, output)] = on_ranks(1, said_by, command)
    assert code == 1 and "The run has diverged" in output and f"The cut model is whole, in {tmp_path}/cut" in output
    assert not (tmp_path / "huggingface").exists() and not list(tmp_path.glob("ep*"))


def test_the_cut_is_the_result_if_training_does_harm(source, corpus, tmp_path):
    [(code, output)] = on_ranks(1, said_by, tiny("prune", source, corpus, tmp_path, "optimizer.lr=1"))
    assert code == 0 and "Training made the model worse, and is discarded. The result is the cut." in output
    assert (
        "recovered" not in output.partition("Held-out loss\n")[2]
        and largest_difference(weights(tmp_path), cut_weights(tmp_path)) == 0
    )
    models = summary(tmp_path)["models"]
    assert models["recovered"] == models["cut"] and models["discarded"]["loss"]["pets"] > models["cut"]["loss"]["pets"]


def test_0ba_exports_the_cut_and_can_be_trained_on(pruned, source, corpus, tmp_path):
    def command(*overrides):
        return tiny("prune", source, corpus, tmp_path, "fsdp_config=null", *overrides)

    on_ranks(1, run_all, command("max_duration=0ba"))
    assert largest_difference(weights(tmp_path), cut_weights(pruned)) == 0 and not list(tmp_path.glob("ep*"))
    on_ranks(1, run_all, command())
    assert largest_difference(weights(tmp_path), weights(pruned)) == 0 and not summary(tmp_path)["result_is_cut"]
    [(code, output)] = on_ranks(1, said_by, command("max_duration=0ba"))
    assert code == 2 and "has trained already" in output


@pytest.mark.parametrize(
    ("recipe", "override"),
    [("shear", "max_duration=0ba"), ("finetune", "max_duration=0ba"), ("spin", "optimizer.lr=auto")],
)
def test_what_a_recipe_cannot_honour_is_refused(recipe, override, source, corpus, tmp_path):
    code, output = said_by(tiny(recipe, source, corpus, tmp_path, override))
    assert code == 2 and output.startswith(override.partition("=")[0])


@pytest.mark.slow
def test_shear_refits_its_cut_if_that_helps(source, corpus, tmp_path):
    def train(name, *overrides):
        command = tiny("shear", trained, corpus, tmp_path / name, "prune.target.intermediate_size=8", *overrides)
        [(code, output)] = on_ranks(1, said_by, command)
        assert code == 0, output
        return output, sum(summary(tmp_path / name)["models"]["cut"]["loss"].values())

    longer = ["max_duration=60ba", "save_interval=60ba", "optimizer.lr=1e-2"]
    on_ranks(1, run_all, tiny("continue_pretrain", source, corpus, tmp_path / "source", *longer))
    trained = tmp_path / "source" / "huggingface"
    (output, refitted), (_, plain) = train("refit"), train("plain", "prune.refit=false")
    assert "so it is kept" in output and refitted < plain - 0.05
    trained = source  # Training soon does better than a random source.
    assert "so it is dropped" in train("better", *longer)[0]

"""Every family goes through whole runs: by both methods, on one rank and two, sharded and offloaded."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from composer_ext import recipes
from composer_ext.config.load import load
from composer_ext.parallel import compat
from composer_ext.planning.search import planner_for
from tests.support.models import KNOWN_FAMILIES, largest_difference, save_model, tiny_model
from tests.support.ranks import on_ranks
from tests.support.recipes import assert_trained, run_all, said_by, summary, tiny, weights


def every_axis(family):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 24, "hidden_size": 24}
    sizes["num_key_value_heads"] = 1 if family.grouped_queries else 3
    return f"prune.target={json.dumps(sizes | ({'num_experts': 4} if family.experts else {}))}"


@pytest.mark.slow
@pytest.mark.each_stack
@pytest.mark.parametrize("name", KNOWN_FAMILIES)
def test_one_rank_and_two_give_the_same_model(name, corpus, tmp_path):
    """The rank that is alone has its weights offloaded. They are stored in bfloat16, so none can be used unfetched."""
    source = save_model(tmp_path / "source", name)
    tiny_model(name).bfloat16().save_pretrained(source)
    settings = [every_axis(KNOWN_FAMILIES[name]), "max_duration=3ba", "eval_sequences=2", "prune.shear.lr=0.3"]
    settings += ["distill={weight: 0.5, hidden_weight: 0.1}"]

    def commands(ranks, *overrides):
        return [
            tiny(each, source, corpus, tmp_path / f"{each}{ranks}", *settings, *overrides)
            for each in ("prune", "shear")
        ]

    on_ranks(1, run_all, *commands(1, "memory.offload_weights=true"))
    on_ranks(2, run_all, *commands(2))
    assert_trained(tmp_path / "prune1", start=tmp_path / "prune1" / "cut")
    for recipe in ("prune", "shear"):
        assert largest_difference(weights(tmp_path / f"{recipe}1"), weights(tmp_path / f"{recipe}2")) < 2e-4, recipe
        folder = tmp_path / f"{recipe}2"
        model, problems = AutoModelForCausalLM.from_pretrained(folder / "huggingface", output_loading_info=True)
        measured = summary(folder)["models"]["cut"]
        assert not any(problems.values()) and model.num_parameters() == measured["parameters"]
        assert all(
            len(each["answers"]) == 4 for each in summary(tmp_path / f"{recipe}1")["models"].values() if each.get("kl")
        )


def test_a_run_shows_its_experts_and_active_parameters(corpus, tmp_path):
    source = save_model(tmp_path / "source", "qwen3_moe")
    command = tiny("prune", source, corpus, tmp_path / "run", "prune.target.num_experts=3", "max_duration=0ba")
    [(code, output)] = on_ranks(1, said_by, command)
    record = summary(tmp_path / "run")
    assert code == 0 and f"{record['models']['cut']['active_parameters']:,}" in output and "rough guess" not in output
    assert [len(kept) for kept in record["kept"]["experts"]] == [3, 3] and record["shape"]["num_experts"] == 3
    assert "Experts that were kept" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.each_stack
@pytest.mark.parametrize("name", ["mixtral", "granitemoe"])
def test_experts_that_get_no_token_on_a_rank_train_and_resume_alike(name, corpus, tmp_path):
    """Three tokens a rank reach at most six of the sixteen. With two, queries and keys would learn only noise."""
    source = save_model(tmp_path / "source", name, num_local_experts=16)
    settings = ["max_seq_len=3", "global_train_batch_size=2", "scheduler=null"]

    def command(folder, *overrides):
        return tiny("continue_pretrain", source, corpus, tmp_path / folder, *settings, *overrides)

    on_ranks(1, run_all, command("one", "fsdp_config=null"))
    options = {"sharded": [], "whole": ["fsdp_config=null"], "offloaded": ["fsdp_config=null", "memory.offload=disk"]}
    halves = [command(folder, *options[folder], f"max_duration={end}ba") for folder in options for end in (3, 6)]
    on_ranks(2, run_all, *halves)
    assert_trained(tmp_path / "one", start=source)
    for folder in options:
        assert largest_difference(weights(tmp_path / folder), weights(tmp_path / "one")) < 1e-4, folder


@pytest.mark.parametrize("name", [name for name, family in KNOWN_FAMILIES.items() if family.experts])
def test_the_plan_traces_a_mixture_to_a_little_more_than_it_keeps(name, corpus, tmp_path, caplog, monkeypatch):
    sizes = {"hidden_size": 64, "max_position_embeddings": 256, "initializer_range": 0.02}
    source = save_model(tmp_path, name, **sizes)
    settings = tiny("continue_pretrain", source, corpus, tmp_path / "run", "max_seq_len=256")[2:]
    planned = planner_for(recipes.check(load("continue_pretrain", settings), 1), None, 1 << 40).as_written()
    assert "rough guess" not in caplog.text

    model, kept = tiny_model(name, **sizes).train(), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with (
        compat.repeated_key_value_heads(torch.device("cpu"), torch.float32),
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
    ):
        output = model.base_model(torch.randint(300, (4, 256)), use_cache=False)
    real = sum(kept.values()) - 4 * model.base_model.num_parameters(exclude_embeddings=True)
    assert output.last_hidden_state.requires_grad
    assert 0.95 < planned.estimate.work.activations.kept / real < 1.3

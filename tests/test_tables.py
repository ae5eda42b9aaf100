"""A recipe, a pruning method or a family is one module and one table entry."""

import json
import re
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from composer_ext import prune, recipes
from composer_ext.config.load import load
from composer_ext.config.recipe import Recipe
from composer_ext.pruning.methods import METHODS, Method
from composer_ext.pruning.selection import Units, select
from composer_ext.runs.record import RunRecord
from tests.support.models import tiny_model
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, summary, tiny

ROOT = Path(__file__).parents[1]


def choose_units(source, shapes, calibration):
    """This module serves as a method, which keeps the first units on every axis."""
    return select(Units.full(source.shape, 0.0), source.shape, shapes[0])


def test_a_new_method_needs_only_its_entry():
    model = tiny_model()
    with pytest.raises(ValueError, match="'first' is not known"):
        prune(model, {"intermediate_size": 5}, method="first")
    with patch.dict(METHODS, first=Method(__name__)):
        smaller = prune(model, {"intermediate_size": 5}, method="first")
    assert torch.equal(smaller.model.layers[2].mlp.up_proj.weight, model.model.layers[2].mlp.up_proj.weight[:5])


def train(run):
    """This module serves as a recipe too, which only measures."""
    run.record_model("measured", run.measure(run.config.source))


def with_our_recipe(command):
    with patch.object(recipes, "RECIPES", [Recipe("measure", __name__, section="finetune", reads="chats")]):
        run_all(command)


def test_a_new_recipe_needs_only_its_entry(source, examples, tmp_path):
    on_ranks(1, with_our_recipe, tiny("finetune", source, examples, tmp_path))
    assert list(summary(tmp_path)["models"]) == ["measured"] and summary(tmp_path)["examples"]["read"] == 100
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize("recipe", recipes.RECIPES, ids=lambda recipe: recipe.section)
def test_the_keys_in_the_recipe_table_exist(recipe):
    config = load(recipe.section)
    assert recipes.recipe_for(config) is recipe
    assert not any(config.is_set(key) for key in recipe.refused)
    for key in (*recipe.fixed_keys, recipe.goal_key, recipe.generation_batch_key or "seed"):
        config.lookup(key)


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("prune", "spin.rounds=1", "spin: it does not go with prune"),
        ("prune", "model.peft_config.r=4", "model.peft_config: pruning trains all weights"),
        ("spin", "finetune.packing=false", "finetune: it does not go with spin"),
        ("spin", "eval_first=false", "eval_first: spin and dpo evaluate"),
        ("spin", "model.pretrained=false", "spin: it needs a pretrained"),
    ],
)
def test_what_a_recipe_cannot_honour_is_refused(recipe, override, message):
    with pytest.raises(ValueError, match=message):
        recipes.check(load(recipe, [override]), 1)


def test_the_record_writes_what_it_read(pruned):
    assert json.loads(RunRecord.parse((pruned / "summary.json").read_bytes(), "").text()) == summary(pruned)


def test_the_contract_the_manual_and_the_folders_agree():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    contract = [layer.split(" | ") for layer in settings["importlinter"]["contracts"][0]["layers"]]
    page = (ROOT / "docs" / "architecture.md").read_text()
    layout, private = page.split("## Layout")[1].split("\n## ")[0], page.split("## Private APIs")[1].split("\n## ")[0]
    assert [re.findall(r"`(\w+)`", row) for row in re.findall(r"(?m)^\| (`.*?) \|", layout)] == contract
    assert {path.stem for path in (ROOT / "composer_ext").glob("[a-z]*")} - {"py"} == {*sum(contract, [])}  # noqa: RUF017

    ignored = settings["ruff"]["lint"]["per-file-ignores"]
    allowed = [path.removeprefix("composer_ext/") for path in ignored if path.startswith("composer_ext/")]
    assert [path for path in allowed if f"`{path.removesuffix('*')}`" not in private] == []


def test_the_list_for_an_environment_with_its_own_torch_has_every_dependency():
    def names(lines):
        return {re.match(r"[\w-]*", line)[0] for line in lines}

    needed = names(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    left_out = {"torch", "mosaicml", "boto3", "datasets"}
    assert needed - names((ROOT / "stacks" / "beside-torch.txt").read_text().splitlines()) == left_out

"""The table of recipes. It imports no torch, so that a config can be checked against it at once."""

import importlib
from dataclasses import replace
from typing import Any

from composer_ext.config import checks
from composer_ext.config.job import CALIBRATION_KEY, Job
from composer_ext.config.load import overridden
from composer_ext.config.recipe import Recipe
from composer_ext.config.schema import Config
from composer_ext.errors import ConfigError
from composer_ext.runs.record import RunRecord

_NOT_WITH_PAIRS = {
    **dict.fromkeys(
        ("distill", "train_loader", "eval_loader", "icl_tasks", "eval_gauntlet", "eval_prompts", "load_path"),
        "it does not go with spin or dpo in one run. Set it to null.",
    ),
    **dict.fromkeys(
        ("mixture.dynamic", "eval_interval", "eval_first"),
        "spin and dpo evaluate at the start and after each round. Remove this key.",
    ),
}
RECIPES = [
    Recipe(
        "prune",
        "composer_ext.recipes.prune",
        section="prune",
        refused={"model.peft_config": "pruning trains all weights. Add adapters in a later stage."},
        needs_pretrained=True,
        fixed_keys=("prune",),
        extra_exports=1,  # The cut model, or for a learned method the uncut one.
    ),
    Recipe(
        "spin",
        "composer_ext.recipes.spin",
        section="spin",
        refused=_NOT_WITH_PAIRS,
        needs_pretrained=True,
        reads="chats",
        fixed_keys=(
            "spin.prompts",
            "spin.beta",
            "spin.loss",
            "spin.supervised_weight",
            "spin.mix_previous",
            "spin.max_new_tokens",
            "spin.temperature",
            "spin.top_p",
            "max_duration",  # A round that is done cannot be trained on.
        ),
        has_rounds=True,
        rounds_key="spin.rounds",
        sequences_per_sample=2,
        has_dropout=False,
        generation_batch_key="spin.generation_batch_size",
        extra_exports=1,  # The copy of the best round.
    ),
    Recipe(
        "dpo",
        "composer_ext.recipes.dpo",
        section="dpo",
        refused=_NOT_WITH_PAIRS,
        needs_pretrained=True,
        reads="pairs",
        fixed_keys=("dpo", "max_duration"),
        has_rounds=True,
        sequences_per_sample=2,
        has_dropout=False,
        extra_exports=1,
    ),
    Recipe("finetune", "composer_ext.recipes.finetune", section="finetune", reads="chats"),
]
# For a config with none of those sections.
CONTINUE_PRETRAIN = Recipe("continue_pretrain", "composer_ext.recipes.continue_pretrain")


def recipe_for(config: Config) -> Recipe:
    named = [recipe for recipe in RECIPES if recipe.section and config.is_set(recipe.section)]
    if len(named) > 1:
        first, second = named[0].section, named[1].section
        raise ConfigError(f"{second}: it does not go with {first} in one run. Set one of them to null.")
    return named[0] if named else CONTINUE_PRETRAIN


def check(config: Config, world_size: int, resumed: RunRecord | None = None, download: bool = True) -> Job:
    """A `resumed` run keeps to its hub commits, shape and tokens. Without `download`, remote data is only listed."""
    commits, shape, tokens = (resumed.commits, resumed.shape, resumed.kept_tokens) if resumed else ({}, None, None)
    settled = overridden(config, _chosen_earlier(config, resumed)) if resumed else config
    job = checks.check(settled, recipe_for(config), world_size, commits, download, shape, tokens)
    if resumed and job.chooses_calibration and CALIBRATION_KEY in resumed.identity:
        job = checks.with_overrides(job, {CALIBRATION_KEY: resumed.identity[CALIBRATION_KEY]})
    return replace(job, without_towers=bool(resumed and resumed.without_towers), seconds=config.seconds)


def _chosen_earlier(config: Config, resumed: RunRecord) -> dict[str, Any]:
    """A run keeps to what `auto` or a time became, on any hardware."""
    chosen = {key: resumed.identity[key] for key in config.open_keys if key in resumed.identity}
    return {**chosen, "max_duration": resumed.durations.get(config.max_duration, config.max_duration)}


def train(job: Job) -> RunRecord:
    """Run the job, or resume it, and return the finished run's record."""
    from composer_ext.recipes import exports
    from composer_ext.training.lifecycle import execute

    return execute(job, importlib.import_module(job.recipe.module).train, exports.write)

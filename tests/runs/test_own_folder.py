"""A run touches only what it made, and checks all that it reads back."""

import json
import random
import shutil

import pytest
from safetensors.torch import load_file

from composer_ext.cli import main
from composer_ext.config.load import bundled_recipes
from composer_ext.data.reading import sources
from composer_ext.runs import config_file
from composer_ext.storage import checked
from tests.support.faults import Trials, damage
from tests.support.models import largest_difference
from tests.support.ranks import on_ranks
from tests.support.recipes import loaded_batches, run_all, said_by, summary, tiny, weights


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def remove_checkpoints(folder):
    for path in folder.glob("ep*"):
        path.unlink()


@pytest.fixture
def run(pruned, tmp_path):
    return shutil.copytree(pruned, tmp_path / "run", symlinks=True)


@pytest.fixture
def start(source, corpus, run):
    def start(*overrides):
        return on_ranks(1, said_by, tiny("prune", source, corpus, run, "fsdp_config=null", *overrides))[0]

    return start


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        *(("prune", name) for name in ("cut/a.txt", "config.yaml", "report.html", "metrics.jsonl", "events.jsonl")),
        ("prune", "summary.json"),
        ("finetune", "adapter/a.txt"),
        ("spin", "round-1/a.txt"),
    ],
)
def test_the_users_own_files_are_refused_before_any_writing(recipe, name, source, corpus, examples, tmp_path, capsys):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    command = tiny(recipe, source, corpus if recipe == "prune" else examples, tmp_path)
    assert main([*command, "model.peft_config.r=2"] if recipe == "finetune" else command) == 2
    assert name.split("/")[0] in capsys.readouterr().err
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_a_recipe_in_its_own_save_folder_is_not_overwritten(source, corpus, tmp_path, capsys):
    recipe = shutil.copy(bundled_recipes()["prune"], tmp_path / "config.yaml")
    before = contents(tmp_path)
    assert main(["train", str(recipe), *tiny("prune", source, corpus, tmp_path)[2:]]) == 2
    assert "config.yaml, which this run did not make" in capsys.readouterr().err and contents(tmp_path) == before


def test_what_the_user_added_to_a_run_is_kept_when_it_trains_on(start, run):
    (run / "huggingface" / "README.md").write_text("mine")
    (run / "config.yaml").write_text((run / "config.yaml").read_text() + "# My note.\n")
    code, output = start("max_duration=7ba")
    assert code == 0 and "kept as huggingface.replaced-1" in output
    assert (run / "huggingface.replaced-1" / "README.md").read_text() == "mine"
    assert (run / "config.yaml.replaced-1").read_text().endswith("# My note.\n")
    assert start("max_duration=8ba")[0] == 0 and not list(run.glob("*.replaced-2"))


@pytest.mark.parametrize("change", ["raised", "damaged"])
def test_a_result_is_not_replaced_from_batch_0(change, start, run):
    remove_checkpoints(run)
    if change == "damaged":
        damage(run / "huggingface" / "model.safetensors", "zero half", random.Random(0))
    before = contents(run / "huggingface")
    code, output = start("max_duration=9ba" if change == "raised" else "max_duration=6ba")
    assert code == 2 and "its checkpoints are gone" in output and f"={run}/huggingface" in output
    assert contents(run / "huggingface") == before


def test_an_adapter_is_not_replaced_from_batch_0(source, examples, tmp_path):
    command = tiny("finetune", source, examples, tmp_path, "model.peft_config.r=2")
    on_ranks(1, run_all, [*command, "max_duration=1ba"])
    remove_checkpoints(tmp_path)
    shutil.rmtree(tmp_path / "huggingface")
    [(code, output)] = on_ranks(1, said_by, command)
    assert code == 2 and f"move {tmp_path}/adapter away" in output


def test_self_play_does_not_start_over_when_its_rounds_are_gone(source, examples, tmp_path):
    command = tiny("spin", source, examples, tmp_path, "max_duration=1ba")
    on_ranks(1, run_all, [*command, "spin.rounds=1"])
    shutil.rmtree(tmp_path / "round-1")
    [(code, output)] = on_ranks(1, said_by, [*command, "spin.rounds=2"])
    assert code == 2 and "spin.rounds is now 2" in output


def test_a_run_trains_on_from_a_backup_of_its_checkpoint(start, run, pruned):
    remove_checkpoints(run)
    code, output = start("max_duration=7ba", f"load_path={pruned}")
    assert code == 0 and "ignored" not in output and "batch 0" not in output and loaded_batches(run) == [6]
    assert f"load_path: {pruned}" in (run / "config.yaml").read_text()


def test_an_edited_result_with_no_checkpoints_is_still_finished(start, run):
    remove_checkpoints(run)
    (run / "huggingface" / "generation_config.json").write_text('{"max_length": 5}')
    code, output = start()
    assert code == 0 and "generation_config.json" in output and "already finished" in output


def test_a_damaged_cut_is_made_again_and_starting_over_is_announced(start, run, pruned):
    remove_checkpoints(run)
    shutil.rmtree(run / "huggingface")
    damage(run / "cut" / "model.safetensors", "zero half", random.Random(0))
    code, output = start()
    assert code == 0 and "cut is damaged" in output and "training begins at batch 0" in output
    assert largest_difference(weights(run), weights(pruned)) == 0


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("huggingface/model.safetensors", "truncate"),
        ("huggingface/tokenizer.json", "delete"),
        ("report.html", "delete"),
        ("config.yaml", "truncate"),
        ("summary.json", "change a digit"),
        ("summary.json", "delete"),
    ],
)
def test_a_finished_run_mends_itself(name, how, start, run, pruned):
    damage(run / name, how, random.Random(0))
    code, output = start()
    assert code == 0, output
    for path in (pruned / "huggingface").iterdir():
        assert (run / "huggingface" / path.name).read_bytes() == path.read_bytes()
    assert "Finished" in (run / "report.html").read_text() and summary(run)["models"] == summary(pruned)["models"]
    assert summary(run)["identity"] == summary(pruned)["identity"]
    assert checked.read(run / "summary.json") and config_file.is_unedited((run / "config.yaml").read_bytes())


def test_a_damaged_cache_is_made_again(source, corpus, pruned, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first, second = (tiny("prune", source, corpus, tmp_path / name, "fsdp_config=null") for name in "ab")
    on_ranks(1, run_all, [*first, "max_duration=1ba"])
    cache = tmp_path / "cache" / "composer-ext"
    for folder, name in zip(cache.glob("tokens/*/"), ["tokens", "tokens", "offsets", "index.json"], strict=True):
        damage(folder / name, "change a digit" if name == "index.json" else "zero half", random.Random(0))
    for trace in cache.glob("traces/*"):
        trace.write_text(trace.read_text().replace("1", "19"))
    [(code, output)] = on_ranks(1, said_by, second)
    assert code == 0 and output.count("The cached tokens are damaged") == 4
    assert summary(tmp_path / "b")["models"] == summary(pruned)["models"]
    assert (
        summary(tmp_path / "b")["memory"]["plan"]["host"]["peak"] == summary(pruned)["memory"]["plan"]["host"]["peak"]
    )


@pytest.mark.slow
def test_self_play_makes_damaged_answers_and_models_again(source, examples, tmp_path):
    settings = ["spin.mix_previous=true", "spin.generation_batch_size=1"]
    unbroken, broken = (tiny("spin", source, examples, tmp_path / name, *settings) for name in ("unbroken", "broken"))
    on_ranks(1, run_all, unbroken, [*broken, "spin.rounds=1"])
    round_1 = tmp_path / "broken" / "round-1"
    missing, changed, *_ = sorted((round_1 / "answers").iterdir())
    missing.unlink()
    row = json.loads(changed.read_text().splitlines()[0])
    changed.write_text(json.dumps({**row, "generated": [5, 6, 7]}) + "\n")
    damage(round_1 / "huggingface" / "model.safetensors", "zero half", random.Random(0))
    on_ranks(1, run_all, broken)
    last = (
        load_file(tmp_path / name / "round-2" / "huggingface" / "model.safetensors") for name in ("unbroken", "broken")
    )
    assert largest_difference(*last) == 0


def test_runs_inside_the_data_are_not_data(source, corpus, pruned, tmp_path, capsys):
    data = shutil.copytree(corpus, tmp_path / "data")
    shutil.copytree(pruned, data / "runs" / "earlier", symlinks=True)
    assert [domain.name for domain in sources.find_domains(str(data))] == ["pets", "sums"]
    command = tiny("prune", source, data, data / "pets" / "run", "fsdp_config=null", "scheduler=null")
    on_ranks(1, run_all, [*command, "max_duration=1ba"], [*command, "max_duration=2ba"])
    assert summary(data / "pets" / "run")["identity"]["data_local"] == summary(pruned)["identity"]["data_local"]
    assert main(tiny("prune", source, data, data)) == 2 and "this is data_local itself" in capsys.readouterr().err
    assert main(tiny("prune", source, data, data / "sums")) == 2 and "holds data" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["prune", "finetune", "spin"])
def test_after_a_kill_or_damage_the_same_command_is_right_or_says_why(recipe, source, corpus, examples, tmp_path):
    (tmp_path / "root").mkdir()
    trials = Trials(recipe, [], 1, source, corpus if recipe == "prune" else examples, tmp_path / "root", tmp_path)
    rng = random.Random(recipe)
    outcomes = [trials.kill(rng) for _ in range(4)] + [trials.damage(rng) for _ in range(8)]
    assert [outcome for outcome in outcomes if outcome.verdict == "other"] == []

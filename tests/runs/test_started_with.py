"""A run knows what it was started with."""

import json
import os
import shutil
from unittest.mock import patch

import pytest
import yaml

from composer_ext.cli import main
from composer_ext.config.load import load
from tests.support.data import file_of, first_domain
from tests.support.models import documents, largest_difference, save_model, write_jsonl
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, said_by, summary, tiny, weights

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def repository(tmp_path):
    """The hub's cache of owner/model, with two commits that have other weights."""
    folder = tmp_path / "hub" / "models--owner--model"
    for seed, commit in enumerate((FIRST, SECOND)):
        save_model(folder / "snapshots" / commit, seed=seed)
    (folder / "refs").mkdir()
    for name in ("main", "v1"):
        (folder / "refs" / name).write_text(FIRST)
    return folder


def offline(repository, *commands):
    import huggingface_hub.constants
    import transformers.utils.hub

    cache = str(repository.parent)
    with (
        patch.multiple(huggingface_hub.constants, HF_HUB_CACHE=cache, HF_HUB_OFFLINE=True),
        patch.multiple(transformers.utils.hub, TRANSFORMERS_CACHE=cache, _is_offline_mode=True, create=True),
    ):
        return [said_by(command) for command in commands]


@pytest.mark.parametrize("version", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_run_keeps_to_its_commit(version, repository, corpus, tmp_path):
    def command(name, *overrides):
        return tiny("prune", "owner/model", corpus, tmp_path / name, "scheduler=null", *overrides)

    on_ranks(1, offline, repository, command("run", "max_duration=2ba"))
    if version == 1:  # It has only the start of the commit, in the identity.
        record = {key: value for key, value in summary(tmp_path / "run").items() if key not in ("commits", "checksum")}
        (tmp_path / "run" / "summary.json").write_text(json.dumps({**record, "version": 1}))
    (repository / "refs" / "main").write_text(SECOND)
    commands = [command("run"), command("tag", "model.revision=v1"), command("run", f"model.revision={SECOND}")]
    [[resumed, tagged, changed]] = on_ranks(1, offline, repository, *commands)
    assert (resumed[0], tagged[0]) == (0, 0), (resumed, tagged)
    assert largest_difference(weights(tmp_path / "run"), weights(tmp_path / "tag")) == 0
    assert summary(tmp_path / "run")["commits"] == {"owner/model": FIRST}
    assert changed[0] == 2 and "started with owner/model@aaaaaaaaaaaa, not owner/model@bbbbbbbbbbbb" in changed[1]


def test_a_folder_has_no_revision(source, corpus, tmp_path, capsys):
    assert main(tiny("prune", source, corpus, tmp_path, "model.revision=main")) == 2
    assert "model.revision: only a model on the hub" in capsys.readouterr().err


def edit_in_place(path, old, new):
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


def digest(location, tokenizer):
    return file_of(first_domain(location, tokenizer, 8, 0).train).digest


def test_an_edit_that_keeps_size_and_time_is_seen(bucket, tokenizer, tmp_path):
    path, found = write_jsonl(tmp_path / "a.jsonl", documents("pets", 30)), []
    for _ in range(2):
        bucket.upload_file(str(path), "data/a.jsonl")
        found.append((digest(path, tokenizer), digest(f"s3://{bucket.name}/data", tokenizer)))
        edit_in_place(path, b"cat", b"rat")
    assert found[0][0] == found[0][1] != found[1][0] == found[1][1]


def test_a_damaged_copy_of_remote_data_is_fetched_again_and_runs_are_not(bucket, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = write_jsonl(tmp_path / "a.jsonl", documents("pets", 30))
    for key in ("a.jsonl", "run/summary.json", "run/metrics.jsonl", "run/ep0-ba1/index.json"):
        bucket.upload_file(str(path), f"data/{key}")
    expected = digest(f"s3://{bucket.name}/data", tokenizer)
    [copy] = (tmp_path / "cache").rglob("data/*/data/*")
    edit_in_place(copy, b"cat", b"rat")
    assert digest(f"s3://{bucket.name}/data", tokenizer) == expected == digest(path, tokenizer)


def test_an_edit_to_any_byte_of_the_source_is_seen(corpus, tmp_path):
    source = save_model(tmp_path / "source", vocab_size=50_000)  # Too large to be sampled whole.
    command = tiny("continue_pretrain", source, corpus, tmp_path / "run", "max_duration=1ba", "eval_sequences=1")
    on_ranks(1, run_all, command)
    data = bytearray((source / "model.safetensors").read_bytes())
    data[len(data) // 64 - 100] ^= 1
    (source / "model.safetensors").write_bytes(data)
    [(code, output)] = on_ranks(1, said_by, command)
    assert code == 2 and "was started with other weights" in output


@pytest.mark.parametrize(
    "change", ["train_subset_num_batches=2", pytest.param("eval_loader={name: text}", marks=pytest.mark.foundry)]
)
def test_other_changes_to_a_run_are_refused(change, source, corpus, pruned, capsys):
    assert main(["check", *tiny("prune", source, corpus, pruned, change)[1:]]) == 2
    assert capsys.readouterr().err.startswith(f"{change.partition('=')[0]}: the run in")


def test_the_saved_config_has_only_what_was_applied(source, corpus, pruned, tmp_path):
    run = shutil.copytree(pruned, tmp_path / "run", symlinks=True)
    late = [
        "max_duration=3ba",
        f"load_path={pruned}",
        "prune.shear.lr=0.3",
        "mixture.reference_losses={pets: 1, sums: 1}",
    ]
    [(code, output)] = on_ranks(1, said_by, tiny("prune", source, corpus, run, *late))
    assert code == 0
    for warning in (
        "max_duration: the run is past 3ba already, so its result is the model of batch 6",
        "load_path: ignored",
        "prune.shear: ignored, since prune.method is activation",
        "mixture.reference_losses: ignored, since mixture.dynamic is false",
    ):
        assert warning in output
    saved = yaml.safe_load((run / "config.yaml").read_text())
    assert (saved["max_duration"], saved["load_path"]) == ("6ba", None)
    assert "shear" not in saved["prune"] and "reference_losses" not in saved["mixture"]


def test_a_loaded_optimizer_is_said_to_outrank_the_config(source, corpus, pruned, tmp_path):
    command = tiny("prune", source, corpus, tmp_path, f"load_path={pruned}", "optimizer.lr=5e-3", "max_duration=7ba")
    [(code, output)] = on_ranks(1, said_by, command)
    assert code == 0 and "optimizer.lr: ignored, since load_path brings its own, 0.001" in output
    assert "optimizer.betas" not in output
    assert "# load_path brought its own: optimizer.lr=0.001\n" in (tmp_path / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        ("prune", [], ""),
        ("shear", [], ""),
        (
            "prune",
            ["prune.refit=true", "prune.method=magnitude"],
            "prune.refit: ignored, since prune.method is magnitude.\n",
        ),
        ("prune", ["prune.search.multiple_of=8"], "prune.search: ignored, since prune.target names the sizes.\n"),
        ("shear", ["prune.method=magnitude"], "prune.shear: ignored, since prune.method is magnitude.\n"),
    ],
)
def test_check_warns_of_keys_that_do_not_apply(recipe, overrides, expected, source, corpus, tmp_path, capsys):
    assert main(["check", *tiny(recipe, source, corpus, tmp_path, *overrides)[1:]]) == 0
    assert capsys.readouterr().err == expected


@pytest.mark.parametrize("name", ["1.10", "0123", "1e5", "1_000", "12:30", "no", "0x1F"])
def test_names_stay_as_they_were_typed(name, tmp_path):
    assert load("prune", [f"run_name={name}"]).folder == f"runs/{name}"
    assert load("prune", [f"variables.name={name}", "run_name=${variables.name}"]).folder == f"runs/{name}"
    assert load("prune", [f"mixture.proportions={{{name}: 2e-1}}"]).mixture.proportions == {name: 0.2}
    (tmp_path / "a.yaml").write_text(
        f"{yaml.safe_dump(load('prune').model_dump(exclude={'save_folder'}))}save_folder: {name}"
    )
    assert load(str(tmp_path / "a.yaml")).folder == name


@pytest.mark.parametrize("rate", ["1e-4", "1.0e-4", "0.0001"])
def test_a_name_made_of_a_setting_does_not_depend_on_its_spelling(rate):
    assert load("prune", [f"optimizer.lr={rate}", "save_folder=lr${optimizer.lr}"]).folder == "lr0.0001"
    assert load("prune", [f"optimizer.lr={rate}", "run_name=${optimizer.lr}"]).folder == "runs/0.0001"


def test_a_revision_that_looks_like_a_number_stays_text():
    assert load("prune", ["model.revision=1234e56"]).model.revision == "1234e56"


def test_the_home_folder_is_expanded_in_a_models_path(source, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(source.parent))
    names = [f"{key}=~/{source.name}" for key in ("distill.teacher", "tokenizer.name")]
    assert main(["check", *tiny("prune", f"~/{source.name}", corpus, tmp_path, *names)[1:]]) == 0


def test_a_saved_config_with_a_literal_reference_runs(source, corpus, tmp_path):
    template = r"tokenizer.kwargs.chat_template='\${x} and \\\${y}'"
    command = tiny("continue_pretrain", source, corpus, tmp_path, "max_duration=1ba", template)
    on_ranks(1, run_all, command, ["train", str(tmp_path / "config.yaml")])
    assert load(str(tmp_path / "config.yaml")).tokenizer.kwargs == {"chat_template": r"${x} and \${y}"}

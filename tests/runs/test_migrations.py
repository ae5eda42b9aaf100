"""What a release stored must open in every later one. Never rewrite an archive: add one for a new version.

`v1*` are from release 08af28f and `v2` from 2ea0a17. `v2-killed` is from between the two. `v1` was made on two ranks,
and has its results but only the checkpoints from half-way. The others were killed inside the save of batch 4, and
`cutting` in its second layer. `expected/` has the weights of unbroken runs, and `exported/` the release's own exports.
"""

import json
import shutil
import tarfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import yaml
from safetensors.torch import load_file

from composer_ext.checkpoint import reader
from composer_ext.checkpoint.saver import SafeCheckpointSaver
from composer_ext.checkpoint.tree import materialize
from composer_ext.report.history import read_lines
from composer_ext.runs.result import find
from composer_ext.storage import checked
from tests.support.models import documents, largest_difference, write_jsonl
from tests.support.ranks import in_folder, on_ranks
from tests.support.recipes import loaded_batches, run_all, said_by, summary, weights

slow = pytest.mark.slow


def unpack(name, folder):
    with tarfile.open(Path(__file__).parents[1] / "stored" / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


def resume(folder, run, *overrides):
    on_ranks(1, in_folder, folder, run_all, ["train", f"{run}/config.yaml", *overrides])


def trained_weights(run):
    """Today a cut is the result if training did it harm. Then the trained weights are only in the checkpoint."""
    if not summary(run).get("result_is_cut"):
        return weights(run)
    run_all(["export", str(run / "latest-rank0.pt"), str(run / "trained")])
    return load_file(run / "trained" / "model.safetensors")


def warnings_of(run):
    return [event["text"] for event in read_lines(run / "events.jsonl") if event["level"] == "warning"]


@pytest.mark.parametrize("run", ["full", pytest.param("sharded", marks=slow), pytest.param("local", marks=slow)])
def test_a_version_1_run_trains_on_from_half_way(run, tmp_path):
    unpack("v1", tmp_path)
    reached = weights(tmp_path / run)
    shutil.rmtree(tmp_path / run / "huggingface")
    resume(tmp_path, run)
    assert loaded_batches(tmp_path / run) == [2]
    if run == "local":  # It shears, and its gates now settle.
        assert all(weights(tmp_path / run)[name].shape == weight.shape for name, weight in reached.items())
    else:
        assert largest_difference(trained_weights(tmp_path / run), reached) < 1e-5


@pytest.mark.parametrize(
    ("archive", "run"),
    [
        ("v1-killed", "lora"),
        ("v2", "prune"),
        pytest.param("v1-killed", "spin", marks=slow),
        *(pytest.param("v2-killed", run, marks=slow) for run in ("lora", "spin", "prune")),
        *(pytest.param("v2", run, marks=slow) for run in ("shear", "experts", "lora", "spin", "dpo")),
    ],
)
def test_where_the_rules_are_the_same_a_killed_run_resumes_to_the_unbroken_runs_weights(archive, run, tmp_path):
    unpack(archive, tmp_path)
    [(code, output)] = on_ranks(1, in_folder, tmp_path, said_by, ["train", f"{run}/config.yaml"])
    assert code == 0, output
    assert loaded_batches(tmp_path / run) == [2]
    expected = load_file(tmp_path / "expected" / f"{run}.safetensors")
    assert largest_difference((weights if archive == "v2" else trained_weights)(tmp_path / run), expected) < 1e-5


@slow
def test_a_version_2_cut_goes_on_with_the_layers_that_it_had_refitted(tmp_path):
    unpack("v2", tmp_path)
    [done] = map(load_file, tmp_path.glob("cutting/.cutting/*/layer-0/*.safetensors"))
    [(code, output)] = on_ranks(1, in_folder, tmp_path, said_by, ["train", "cutting/config.yaml"])
    assert code == 0 and "Going on with the cut" in output, output
    cut = load_file(tmp_path / "cutting" / "cut" / "model.safetensors")
    assert largest_difference(done, {name: cut[name] for name in done}) == 0


@pytest.mark.parametrize("archive", ["v1-other-tokens", "v2"])
def test_each_checkpoint_exports_the_weights_that_its_release_exported(archive, tmp_path):
    unpack(archive, tmp_path)
    exports = sorted((tmp_path / "exported").iterdir())
    assert len(exports) >= 4
    for expected in exports:
        out = tmp_path / "today" / expected.stem
        run_all(["export", str(tmp_path / expected.stem), str(out)])
        tolerance = 1e-7 if expected.stem == "lora" else 0  # A merge multiplies, and processors round differently.
        assert largest_difference(load_file(out / "model.safetensors"), load_file(expected)) <= tolerance


def saving_what_it_loaded(command):
    """Return the state that the run would save before its first step."""
    start, found = SafeCheckpointSaver.fit_start, []

    def save_first(saver, state, logger):
        start(saver, state, logger)
        if not found:
            saver._save_checkpoint(state, logger)
            saver.wait()
            found.append(materialize(reader.read(reader.locate(saver.folder))["state"]))

    with patch.object(SafeCheckpointSaver, "fit_start", save_first):
        run_all(command)
    return found[0]


def elements(tree):
    """Return the values of all tensors in it, sorted, since the stacks name and stack experts differently."""
    if isinstance(tree, dict):
        return torch.cat([torch.zeros(0), *map(elements, tree.values())]).sort().values
    return tree.flatten().float() if isinstance(tree, torch.Tensor) else torch.zeros(0)


@pytest.mark.parametrize(
    "run", ["experts", "spin", pytest.param("lora", marks=slow), pytest.param("shear", marks=slow)]
)
def test_a_version_1_run_whose_tokens_have_changed_loads_whole_and_goes_on(run, tmp_path):
    """The tokenizer has a BOS, and half of the chats have a false label, which that release trained on."""
    unpack("v1-other-tokens", tmp_path)
    stored = materialize(reader.read(find(str(tmp_path / run)).checkpoint)["state"])
    [loaded] = on_ranks(1, in_folder, tmp_path, saving_what_it_loaded, ["train", f"{run}/config.yaml"])

    def moments(state):
        [group] = state["optimizers"]["AdamMini"]["param_groups"]
        return elements(group["adam_mini"]).unique()

    for part in ("model", "algorithms"):
        assert torch.equal(elements(dict(loaded[part])), elements(dict(stored[part])))
    assert torch.equal(*(elements(state["optimizers"]["AdamMini"]["state"]) for state in (loaded, stored)))
    assert len(moments(stored)) > 10 and torch.equal(moments(loaded), moments(stored))
    assert loaded["timestamp"]["Timestamp"]["batch"] == 2
    assert loaded["dataset_state"]["train"] == stored["dataset_state"]["train"]
    if run != "shear":  # Its result has another shape.
        assert (
            largest_difference(weights(tmp_path / run), load_file(tmp_path / "exported" / f"{run}.safetensors")) > 1e-4
        )

    assert summary(tmp_path / run)["finished"] and "semantics" not in summary(tmp_path / run)
    assert sum("today's rules" in warning for warning in warnings_of(tmp_path / run)) == 1
    if run == "spin":
        examples = summary(tmp_path / run)["examples"]
        for name, is_todays in (("pairs", True), ("pairs.replaced-1", False)):
            rows = [row for file in (tmp_path / run / "round-2" / name).iterdir() for row in read_lines(file)]
            assert all(row["index"] < examples["read"] - examples["marked_bad"] for row in rows) == is_todays


@slow
def test_todays_rules_are_announced_once_and_then_the_data_is_held_to_its_digests(tmp_path):
    unpack("v1-other-tokens", tmp_path)
    resume(tmp_path, "lora")
    resume(tmp_path, "lora", "max_duration=8ba")
    assert sum("today's rules" in warning for warning in warnings_of(tmp_path / "lora")) == 1
    with (tmp_path / "chats.jsonl").open("a") as chats:
        chats.write('{"prompt": "a", "response": "b"}\n')
    [(code, output)] = on_ranks(1, in_folder, tmp_path, said_by, ["train", "lora/config.yaml", "max_duration=9ba"])
    assert code == 2 and "was started on other data" in output


def test_a_finished_version_2_run_is_still_finished(tmp_path):
    unpack("v2", tmp_path)
    before = weights(tmp_path / "finished")
    assert checked.is_intact(json.loads((tmp_path / "finished" / "summary.json").read_text()))
    [(code, output)] = on_ranks(1, in_folder, tmp_path, said_by, ["train", "finished/config.yaml"])
    assert code == 0 and "already finished" in output and "today's rules" not in output
    assert largest_difference(weights(tmp_path / "finished"), before) == 0


def test_a_version_1_cut_is_exported_unless_its_run_diverged(tmp_path):
    unpack("v1", tmp_path)
    run = tmp_path / "local"
    run_all(["export", str(run), str(tmp_path / "out")])
    assert largest_difference(load_file(tmp_path / "out" / "model.safetensors"), weights(run)) == 0
    record = summary(run)
    record["models"]["cut"]["loss"] = dict.fromkeys(record["models"]["cut"]["loss"], float("nan"))
    (run / "summary.json").write_text(json.dumps(record))
    code, said = said_by(["export", str(run), str(tmp_path / "broken")])
    assert code == 1 and "diverged" in said and not (tmp_path / "broken").exists()


def as_if_started_with(run, **changes):
    record = {key: value for key, value in summary(run).items() if key != checked.KEY}
    record["identity"].update(changes)
    (run / "summary.json").write_text(json.dumps(checked.with_checksum(record)))


def test_a_version_2_run_keeps_the_shape_that_it_chose_for_a_target_that_is_now_refused(tmp_path):
    unpack("v2", tmp_path)
    as_if_started_with(tmp_path / "prune", **{"prune.target.parameters": "7,5%"})
    resume(tmp_path, "prune", "prune.target.parameters='7,5%'")
    assert (
        largest_difference(weights(tmp_path / "prune"), load_file(tmp_path / "expected" / "prune.safetensors")) < 1e-5
    )


@pytest.mark.parametrize("run", ["lora", pytest.param("dpo", marks=slow)])
def test_a_version_2_run_whose_chats_now_give_other_tokens_goes_on(run, tmp_path):
    unpack("v2", tmp_path)
    digests = summary(tmp_path / run)["identity"]["data_local"]
    as_if_started_with(tmp_path / run, data_local={name: ["0", "0"] for name in digests})
    resume(tmp_path, run)
    assert loaded_batches(tmp_path / run) == [2] and summary(tmp_path / run)["identity"]["data_local"] == digests
    assert sum("today's rules" in warning for warning in warnings_of(tmp_path / run)) == 1


def test_a_version_2_run_gains_a_domain_of_markdown_but_takes_no_other_text(tmp_path):
    unpack("v2", tmp_path)
    corpus = tmp_path / yaml.safe_load((tmp_path / "prune" / "config.yaml").read_text())["data_local"]
    write_jsonl(corpus / "notes" / "a.jsonl", documents("pets", 40, seed=2))
    [(code, output)] = on_ranks(1, in_folder, tmp_path, said_by, ["train", "prune/config.yaml"])
    assert code == 2 and "was started on other data" in output
    (corpus / "notes" / "a.jsonl").unlink()
    for name, text in enumerate(documents("pets", 4, seed=2)):
        (corpus / "notes" / f"{name}.md").write_text(text)
    resume(tmp_path, "prune")
    assert loaded_batches(tmp_path / "prune") == [2] and "notes" in summary(tmp_path / "prune")["proportions"]

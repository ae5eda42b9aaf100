"""`auto` sizes, and a `max_duration` that is a time: what they become, and that a run keeps to that."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import yaml

from composer_ext import recipes
from composer_ext.checkpoint.folder import Folder
from composer_ext.config.load import load
from composer_ext.errors import ConfigError
from composer_ext.loading import sizing
from composer_ext.runs.saved import SavedRun
from composer_ext.training import pace
from composer_ext.training.callbacks.peak_memory import PeakMemory
from tests.support.models import documents, largest_difference, questions, save_model, write_records
from tests.support.ranks import on_ranks
from tests.support.recipes import assert_trained, run_all, said_by, summary, tiny, weights

AUTO = [f"{key}=auto" for key in ("max_seq_len", "global_train_batch_size", "max_duration", "save_interval")]
RARELY = ["save_interval=99ba", "compile_config=false"]
KEYS = ("max_seq_len", "global_train_batch_size", "max_duration")


@pytest.mark.parametrize(
    ("text", "seconds"), [("8h", 28800), ("30 min", 1800), ("1.5H", 5400), ("90s", 90), ("5sp", None)]
)
def test_times(text, seconds):
    assert load("prune", [f"max_duration={text}"]).seconds == seconds


@pytest.mark.parametrize("text", ["30m", "-1h", "h", "1e999h"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(ConfigError, match=r"max_duration: .* min, h, d"):
        load("prune", [f"max_duration={text}"])


def sizes(recipe, model, data, gibibytes, ranks, *overrides):
    settings = [f"model.pretrained_model_name_or_path={model}", f"data_local={data}", *overrides]
    job = sizing.with_sizes(recipes.check(load(recipe, settings), ranks), gibibytes and gibibytes << 30)
    return [job.config.lookup(key) for key in KEYS]


def test_auto_goes_by_the_data_and_the_device_and_not_by_the_ranks(corpus, examples, tmp_path):
    model = save_model(tmp_path, max_position_embeddings=8192)
    assert sizes("continue_pretrain", model, "null", None, 1) == [256, 2, "150ba"]
    on_gpu = sizes("continue_pretrain", model, "null", 24, 1)
    assert on_gpu[0] == 2048 and on_gpu[1] > 2 and int(on_gpu[2].removesuffix("ba")) > 150
    assert sizes("continue_pretrain", model, "null", 24, 8, "memory.activation_checkpointing=true") == on_gpu
    assert sizes("continue_pretrain", model, corpus, 80, 1)[0] <= 128  # It holds out only some hundred tokens.
    assert sizes("finetune", model, examples, None, 1) == [64, 2, "3ep"]
    assert sizes("finetune", model, examples, 80, 1, "max_seq_len=40", "global_train_batch_size=7") == [40, 7, "3ep"]


@pytest.mark.parametrize(
    ("duration", "sequences"),
    [("32ba", 96), ("1min", 96), ("102400tok", 384), ("9ep", 384), ("1h", 384)],
)
def test_a_longer_recovery_gets_a_cut_on_more_text(duration, sequences, tmp_path):
    settings = [f"model.pretrained_model_name_or_path={save_model(tmp_path, max_position_embeddings=256)}"]
    settings += [f"max_duration={duration}", "prune.target.num_hidden_layers=2"]
    assert sizing.with_sizes(recipes.check(load("prune", settings), 1), None).calibration_sequences == sequences


def test_a_run_keeps_to_its_cut_when_it_trains_on(source, corpus, tmp_path):
    command = tiny("prune", source, corpus, tmp_path, "max_duration=0ba")
    on_ranks(1, run_all, command)
    record = SavedRun.read(Folder(str(tmp_path))).record
    job = sizing.with_sizes(recipes.check(load("prune", [*command[2:], "max_duration=9000ba"]), 1, record), None)
    assert job.calibration_sequences == record.identity["prune.calibration_sequences"] == 96


MANY = questions(1100)
LONG = [{**each, "response": "the cat 7 " * 30} for each in MANY]
PROMPTS = [{"prompt": each["prompt"]} for each in MANY]
TEXT = [{"text": text} for text in documents("pets", 50)]


@pytest.mark.parametrize(
    ("files", "settings", "weight"),
    [
        ([MANY], [], 0),
        ([MANY], ["distill.precompute=true"], 0),
        ([MANY[:500]], [], 0.5),
        ([LONG], [], 0.5),
        ([PROMPTS], [], 0.5),
        ([MANY, TEXT], [], 0.5),
        ([MANY], ["distill.answers=student"], 0.5),
        ([MANY], ["distill.weight=0.9"], 0.9),
        ([TEXT], [], 1),
    ],
)
def test_only_many_short_answers_do_without_the_teacher(files, settings, weight, tmp_path):
    for number, records in enumerate(files):
        write_records(tmp_path / "data" / f"{number}.jsonl", records)
    model = save_model(tmp_path / "model", max_position_embeddings=256)
    given = [f"model.pretrained_model_name_or_path={model}", f"data_local={tmp_path / 'data'}"]
    job = recipes.check(load("prune", [*given, "prune.target.num_hidden_layers=2", *settings]), 1)
    assert sizing.with_sizes(job, None).config.distill.weight == weight


def test_a_recovery_on_many_short_answers_trains_on_labels_and_resumes_so(source, tmp_path):
    data = write_records(tmp_path / "many.jsonl", MANY)
    chosen, named = (tiny("prune", source, data, tmp_path / name, "max_seq_len=64") for name in ("chosen", "named"))
    on_ranks(1, run_all, chosen, [*named, "distill=null"])
    assert_trained(tmp_path / "chosen", tmp_path / "chosen" / "cut")
    assert largest_difference(weights(tmp_path / "chosen"), weights(tmp_path / "named")) == 0
    for again in (chosen, ["train", str(tmp_path / "chosen" / "config.yaml")]):
        [(code, said)] = on_ranks(1, said_by, again)
        assert code == 0 and "already finished" in said


def on_a_gpu_of(memory, command):
    with patch.object(sizing, "gpu_memory", lambda: memory):
        return said_by(command)


def test_a_run_says_what_it_chose_and_keeps_to_it_on_other_hardware(source, examples, tmp_path):
    command = tiny("distill", source, examples, tmp_path, f"distill.teacher={source}", *AUTO)
    [(code, said)] = on_ranks(1, short_runs, command)
    chosen = "max_seq_len=64 global_train_batch_size=2 max_duration=32ba"
    assert code == 0 and said.index(chosen) < said.index("batch 1,")
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert [config[key] for key in KEYS] == [64, 2, "32ba"] and summary(tmp_path)["durations"] == {"auto": "32ba"}
    for again in (command, ["train", str(tmp_path / "config.yaml")]):
        [(code, said)] = on_ranks(1, on_a_gpu_of, 80 << 30, again)
        assert code == 0 and "already finished" in said


def short_runs(command):
    with patch.object(sizing, "_CPU", sizing._CPU._replace(seconds=0)):
        return said_by(command)


def with_steps_of(seconds, command, first_steps=()):
    """The clock moves only as a step ends. Return where it stands at the end."""
    clock, first_steps = [0.0], iter(first_steps)

    def batch_end(self, state, logger):
        clock[0] += next(first_steps, seconds)

    with (
        patch.object(PeakMemory, "batch_end", batch_end),
        patch.object(pace, "time", SimpleNamespace(monotonic=lambda: clock[0])),
    ):
        run_all(command)
    return clock[0]


@pytest.mark.parametrize(
    ("recipe", "settings", "ranks"),
    [
        ("prune", ["optimizer.lr=auto"], 1),
        ("spin", [], 1),
        pytest.param("prune", ["distill.precompute=true"], 2, marks=pytest.mark.slow),
        pytest.param("shear", [], 1, marks=pytest.mark.slow),
    ],
)
def test_a_time_becomes_the_batches_that_fit_it_once(recipe, settings, ranks, source, corpus, examples, tmp_path):
    def command(name, duration):
        data = examples if recipe == "spin" else corpus
        cut = [] if recipe == "spin" else ["prune.calibration_sequences=8"]  # An hour would get more than its batches.
        return tiny(recipe, source, data, tmp_path / name, *settings, *cut, *RARELY, f"max_duration={duration}")

    took, *_ = on_ranks(ranks, with_steps_of, 120, command("timed", "1h"))
    assert 0.85 * 3600 <= took <= 3600
    assert on_ranks(1, with_steps_of, 1, command("timed", "1h")) == [0]
    on_ranks(ranks, run_all, command("counted", summary(tmp_path / "timed")["durations"]["1h"]))
    assert largest_difference(weights(tmp_path / "timed"), weights(tmp_path / "counted")) == 0


def test_steps_that_compile_are_not_taken_for_the_usual(source, corpus, tmp_path):
    command = tiny("continue_pretrain", source, corpus, tmp_path, *RARELY, "max_duration=1h")
    [took] = on_ranks(1, with_steps_of, 120, command, [720, 600])
    assert 0.85 * 3600 <= took <= 3600

"""Recovery on what the teacher or the student answers, and on prompts that have no answers."""

import json
import os
import signal
import weakref
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from composer_ext.data.tokenizing import repeats
from composer_ext.generation import answering, sampler
from composer_ext.loading.frozen import FrozenModels
from composer_ext.objectives.causal_lm import CausalLM
from composer_ext.report.history import read_lines
from composer_ext.training.callbacks.peak_memory import PeakMemory
from composer_ext.training.generated import Phase, phases
from tests.support.models import largest_difference, questions, write_records
from tests.support.ranks import Ranks, on_ranks
from tests.support.recipes import assert_trained, run_all, said_by, summary, tiny, weights
from tests.support.shared import made_once

SHORT = ["max_seq_len=64", "max_duration=8ba", "save_interval=3ba"]


def command(source, data, folder, by, *overrides):
    return tiny(
        "prune", source, data, folder, f"distill.answers={by}", *SHORT, "prune.calibration_sequences=4", *overrides
    )


def rows(run, kind):
    return [row for file in sorted(run.glob(f"answers/{kind}-*/*.jsonl")) for row in read_lines(file)]


def greedy(folder, prompt, limit):
    model, ids = AutoModelForCausalLM.from_pretrained(folder), torch.tensor([prompt])
    written = model.generate(ids, do_sample=False, temperature=None, max_new_tokens=limit, eos_token_id=0)
    return written[0, len(prompt) :].tolist()


def trained_on(command):
    """Return the prompt and the answer of each example in training."""
    seen, forward = [], CausalLM.forward

    def noting(self, batch):
        if self.training:
            lengths = [length for length in batch["lengths"].flatten().tolist() if length]
            for ids, labels in zip(
                batch["input_ids"][0].split(lengths), batch["labels"][0].split(lengths), strict=True
            ):
                seen.append((ids[labels < 0].tolist(), ids[labels >= 0].tolist()))
        return forward(self, batch)

    with patch.object(CausalLM, "forward", noting):
        run_all(command)
    return seen


@pytest.mark.parametrize("answers", ["data", "teacher", "student", "auto"])
def test_the_phases_cover_a_run_of_any_length(answers):
    for batches in range(1, 200):
        assert [batch for phase in phases(answers, batches) for batch in phase.batches] == list(range(batches))
        assert all(phase.batches for phase in phases(answers, batches))


def test_auto_begins_with_the_data_and_generates_only_if_there_is_time():
    assert phases("auto", 14) == [Phase("data", range(14))]
    assert phases("auto", 96) == [
        Phase("data", range(32)),
        Phase("student", range(32, 64), one_in=2),
        Phase("student", range(64, 96), one_in=2),
    ]


def test_repeats():
    name = [5, 6, 7, 8]
    assert repeats.needless([*name, 1, *name, 2, *name], reference=[]) == {8: 8, 13: 8}
    assert repeats.needless([*name, 1, *name, 2, *name], reference=[*name, 0, *name]) == {13: 8}
    assert repeats.tempting([*name, *name]) == {}
    assert repeats.tempting([1, 2, 3, 9, 2, 4, 1, 2, 5]) == {5: 3, 8: 3}  # The longest match counts, then the latest.


def avoided_in(command, answer):
    """Return how many tokens are made less likely in the data's answers and in the student's, if it gives this one."""
    counts, forward = torch.zeros(2, dtype=torch.long), CausalLM.forward

    def noting(self, batch):
        if "avoided" in batch:
            counts.add_(batch["is_own"][batch["avoided"] >= 0].long().bincount(minlength=2))
        return forward(self, batch)

    with (
        patch.object(CausalLM, "forward", noting),
        patch.object(sampler, "generate", lambda model, prompts, *_: [answer] * len(prompts)),
    ):
        run_all(command)
    return counts.tolist()


@pytest.mark.parametrize(("answer", "circles"), [([5, 6] * 6, True), (list(range(5, 17)), False)])
def test_repeats_are_discouraged_only_while_the_student_goes_in_circles(answer, circles, source, tmp_path):
    records = [{"prompt": f"{number} cats", "response": "the cat sees the dog and the owl"} for number in range(40)]
    data, settings = write_records(tmp_path / "chats.jsonl", records), ["max_duration=16ba", "save_interval=16ba"]
    [counts] = on_ranks(1, avoided_in, command(source, data, tmp_path / "run", "auto", *settings), answer)
    assert [count > 0 for count in counts] == [circles, circles]


def most_teachers_alive(command):
    teachers, alive, load, forward = [], [0], FrozenModels.load, CausalLM.forward

    def loading(*arguments, **options):
        teachers.append(weakref.ref(model := load(*arguments, **options)))
        return model

    def noting(self, batch):
        alive.append(len({id(teacher()) for teacher in teachers if teacher() is not None}))
        return forward(self, batch)

    with patch.object(FrozenModels, "load", loading), patch.object(CausalLM, "forward", noting):
        run_all(command)
    return max(alive)


def test_a_finished_phase_lets_go_of_its_teacher(distilling, tmp_path):
    assert on_ranks(1, most_teachers_alive, distilling(tmp_path, "max_duration=2ba")) == [1]


def test_the_teachers_greedy_answers_are_trained_on(source, examples, tmp_path):
    [seen] = on_ranks(1, trained_on, command(source, examples, tmp_path, "teacher"))
    assert len(seen) == 32 == len(rows(tmp_path, "teacher"))
    for prompt, answer in seen[::8]:
        assert answer == greedy(source, prompt, len(answer))


@pytest.fixture(scope="module")
def distilling(pruned, source, examples):
    """A recovery from a random teacher would be discarded, and leave no weights to compare."""
    settings = [f"distill.teacher={source}", "distill.answers=student", *SHORT]
    return lambda run, *overrides: tiny("distill", pruned / "huggingface", examples, run, *settings, *overrides)


@pytest.fixture(scope="module")
def on_its_own(distilling, pruned, tmp_path_factory):
    def train(run):
        [seen] = on_ranks(1, trained_on, distilling(run))
        assert_trained(run, start=pruned / "huggingface")
        assert sorted(answer for _, answer in seen) == sorted(row["generated"] for row in rows(run, "student"))

    return made_once(tmp_path_factory, "on-its-own", train)


def killed_in_generation(call, command):
    generate, calls = sampler.generate, []

    def dying(model, *arguments):
        calls.append(model.name_or_path)
        if len(calls) == call:
            assert calls[-1].endswith(".student")
            os.kill(os.getpid(), signal.SIGKILL)
        return generate(model, *arguments)

    with patch.object(sampler, "generate", dying), patch.dict(answering.MOST_ROWS, cpu=4):
        run_all(command)


def test_a_kill_as_the_student_answers_changes_no_weight(on_its_own, distilling, tmp_path):
    own = distilling(tmp_path)
    assert Ranks(1, killed_in_generation, 6, own).wait(120)[0] == [-signal.SIGKILL]
    assert len(rows(tmp_path, "student")) == 20
    on_ranks(1, run_all, own)
    assert largest_difference(weights(tmp_path), weights(on_its_own)) == 0
    assert not (tmp_path / ".student").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "setting"), [(2, "seed=17"), (1, "distill.precompute=true"), (1, "memory.offload_weights=true")]
)
def test_ranks_and_memory_settings_change_no_weight(ranks, setting, on_its_own, distilling, tmp_path):
    on_ranks(ranks, run_all, distilling(tmp_path, setting))
    assert largest_difference(weights(tmp_path), weights(on_its_own)) < 1e-4


def killed_at_batch(batch, command):
    def dying(self, state, logger):
        if state.timestamp.batch.value == batch:
            os.kill(os.getpid(), signal.SIGKILL)

    with patch.object(PeakMemory, "batch_start", dying):
        run_all(command)


@pytest.mark.slow
def test_a_default_recovery_mixes_in_its_own_answers_on_any_ranks_and_through_a_kill(source, examples, tmp_path):
    settings = ["max_duration=16ba", "save_interval=1ba", "save_num_checkpoints_to_keep=1"]
    whole, killed, two = (command(source, examples, tmp_path / name, "auto", *settings) for name in "abc")
    [seen] = on_ranks(1, trained_on, whole)
    own = [row["generated"] for row in rows(tmp_path / "a", "student")]
    is_own = [answer in own for _, answer in seen]
    assert not any(is_own[:20]) and 12 <= sum(is_own[20:]) <= 32
    assert summary(tmp_path / "a")["identity"]["distill.weight"] == 0.5

    assert Ranks(1, killed_at_batch, 12, killed).wait(120)[0] == [-signal.SIGKILL]
    on_ranks(1, run_all, killed)
    on_ranks(2, run_all, two)
    for name in "abc":  # A run's result may be its cut.
        run_all(["export", str(tmp_path / name / "latest-rank0.pt"), str(tmp_path / f"{name}-trained" / "huggingface")])
    trained = [weights(tmp_path / f"{name}-trained") for name in "abc"]
    assert largest_difference(trained[0], trained[1]) == 0 and largest_difference(trained[0], trained[2]) < 1e-4


@pytest.mark.parametrize("layout", ["prompt", pytest.param("messages", marks=pytest.mark.slow)])
def test_prompts_alone_are_enough(layout, source, tokenizer, tmp_path):
    asked = sorted({each["prompt"] for each in questions(40)})
    records = [{layout: text if layout == "prompt" else [{"role": "user", "content": text}]} for text in ["", *asked]]
    data, run = write_records(tmp_path / "prompts.jsonl", records), tmp_path / "run"
    train = command(source, data, run, "auto", "eval_answers=9")
    on_ranks(1, run_all, ["check", *train[1:]], ["plan", *train[1:]], train)
    assert len(rows(run, "prompts")) == len(asked)
    answer = summary(run)["models"]["source"]["answers"][0]
    prompt = tokenizer(f"{answer['prompt']} ")["input_ids"]
    assert answer["reference"].startswith(tokenizer.decode(greedy(source, prompt, 4)))
    [(_, again)], [(code, said)] = (on_ranks(1, said_by, each) for each in (train, ["eval", str(run), "--json"]))
    assert code == 0 and "already finished" in again
    assert json.loads(said[said.index("[\n") :])[0]["loss"] == pytest.approx(
        summary(run)["models"]["recovered"]["loss"]
    )


@pytest.mark.parametrize(("setting", "reason"), [("prune.method=shear", "only at the end"), ("seed=1", "has no chats")])
def test_answers_that_cannot_be_had_are_refused(setting, reason, source, corpus, tmp_path):
    [(code, said)] = on_ranks(1, said_by, command(source, corpus, tmp_path, "student", setting))
    assert code == 2 and "distill.answers: " in said and reason in said and not (tmp_path / "cut").exists()

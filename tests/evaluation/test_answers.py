"""Every recipe scores what its models write, against stock transformers' own generation, and decides by that."""

import json
import statistics
from unittest.mock import patch

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from composer_ext import scores
from composer_ext.evaluation.answers import Questions
from composer_ext.generation import sampler
from tests.support.models import write_records
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, said_by, summary, tiny, weights
from tests.support.shared import made_once

NAMES = ("exact_match", "overlap", "ended", "looped")
SCORED = ["eval_answers=200", "max_seq_len=64"]


def record(number):
    animal = ("cat", "dog", "owl")[number % 3]
    return {"prompt": f"{number} {animal}", "response": json.dumps({"pet": animal})}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    def write(folder):
        write_records(folder / "train.jsonl", map(record, range(100, 400)))
        write_records(folder / "val.jsonl", map(record, range(400, 424)))

    return made_once(tmp_path_factory, "pets-task", write)


@pytest.fixture(scope="module")
def tuned(source, task, tmp_path_factory):
    settings = [*SCORED, "max_duration=80ba", "save_interval=80ba", "optimizer.lr=1e-2", "global_train_batch_size=8"]
    return made_once(
        tmp_path_factory, "tuned", lambda run: on_ranks(1, run_all, tiny("finetune", source, task, run, *settings))
    )


def test_the_scores_are_those_of_stock_generation(tuned):
    model, tokenizer = (kind.from_pretrained(tuned / "huggingface") for kind in (AutoModelForCausalLM, AutoTokenizer))
    models, right = summary(tuned)["models"], []
    for asked, answer in zip(map(record, range(400, 424)), models["trained"]["answers"], strict=True):
        ids = tokenizer(f"user: {asked['prompt']}\nassistant: ", return_tensors="pt")["input_ids"]
        written = model.generate(
            ids, do_sample=False, temperature=None, max_length=64, eos_token_id=tokenizer.eos_token_id
        )
        text = tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)
        assert (answer["answer"], answer["reference"].strip()) == (text, asked["response"])
        right.append(text.strip() == asked["response"])
    assert models["start"]["exact_match"] == models["start"]["ended"] == 0
    assert models["trained"]["exact_match"] == statistics.mean(right) > 0.3 and models["trained"]["ended"] == 1
    assert models["trained"]["standard_errors"]["exact_match"] == pytest.approx(statistics.stdev(right) / 24**0.5)


def test_eval_repeats_them_and_takes_all_of_a_test_file(tuned, tmp_path):
    test = write_records(tmp_path / "pets_test.jsonl", map(record, range(500, 530)))
    [again], [other] = (
        json.loads(said[said.index("[\n") :])
        for extra in ([], [f"data_local={test}"])
        for _, said in on_ranks(1, said_by, ["eval", str(tuned), *extra, "--json"])
    )
    assert [again[name] for name in NAMES] == [summary(tuned)["models"]["trained"][name] for name in NAMES]
    assert len(other["answers"]) == 30


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_result_that_answers_worse_is_said_to_first(ranks, tuned, task, tmp_path):
    settings = [*SCORED, "max_duration=0ba", "prune.method=magnitude", "export.formats=[bf16]", "prune.target=null"]
    settings += ["prune.target.num_hidden_layers=1", "prune.target.hidden_size=16"]
    (code, said), *_ = on_ranks(ranks, said_by, tiny("prune", tuned / "huggingface", task, tmp_path, *settings))
    assert code == 0, said
    assert summary(tmp_path)["models"]["source"]["answers"] == summary(tuned)["models"]["trained"]["answers"]
    for text, table in ((said, "Held-out loss\n"), ((tmp_path / "report.html").read_text(), "<h2>Held-out loss")):
        for subject in ("The result", "Its bf16 export"):
            assert text.index(f"{subject} answers clearly worse than its source: exact match") < text.index(table)
    reference, source = (line.split(None, 1) for line in said.split("\nPrompt: ")[1].splitlines()[1:3])
    assert (reference[0], source) == ("reference", ["source", reference[1]])  # The worst is one that the source got.
    assert "Exact match" in (tmp_path / "exports" / "bf16" / "README.md").read_text()


def with_right_answers_from(folder, command):
    """One model is made to give the references. The others stay as poor as they are."""
    answered_by = Questions.answered_by

    def answers(self, model):
        own = answered_by(self, model)
        if folder not in model.name_or_path:
            return own
        return [each.model_copy(update=scores.of_answer(each.reference, each.reference)) for each in own]

    with patch.object(Questions, "answered_by", answers):
        run_all(command)


def test_a_recovery_with_a_better_loss_and_worse_answers_is_discarded(source, task, tmp_path):
    command = tiny("prune", source, task, tmp_path, *SCORED, "distill.weight=0")
    on_ranks(1, with_right_answers_from, "/cut", command)
    models = summary(tmp_path)["models"]
    assert sum(models["discarded"]["loss"].values()) < sum(models["cut"]["loss"].values())
    assert summary(tmp_path)["result_is_cut"] and models["recovered"]["exact_match"] == 1
    stored = (tmp_path / name / "model.safetensors" for name in ("cut", "huggingface"))
    assert next(stored).read_bytes() == next(stored).read_bytes()


def test_self_play_takes_the_round_that_answers_best(source, task, tmp_path):
    command = tiny("spin", source, task, tmp_path, *SCORED, "spin.supervised_weight=1")
    on_ranks(1, with_right_answers_from, "round-1", command)
    rounds = summary(tmp_path)["rounds"]
    assert rounds["2"]["loss"] < rounds["1"]["loss"] and summary(tmp_path)["best_round"] == 1
    assert all(weight.equal(weights(tmp_path / "round-1")[name]) for name, weight in weights(tmp_path).items())


def test_running_out_of_memory_is_no_model_that_cannot_answer(tuned):
    on_ranks(1, runs_out_of_memory, ["eval", str(tuned)])


def runs_out_of_memory(command):
    error = RuntimeError("DefaultCPUAllocator: can't allocate memory")
    with patch.object(sampler, "generate", side_effect=error), pytest.raises(RuntimeError, match="can't allocate"):
        run_all(command)

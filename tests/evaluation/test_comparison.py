"""What the results table, the summary, the report and `eval` say of a model, held against stock transformers."""

import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from composer_ext.data.tokenizing import encoding
from composer_ext.evaluation import answers
from composer_ext.report.history import read_lines
from tests.support.data import tokenized
from tests.support.models import documents, write_records
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, said_by, summary, tiny
from tests.support.shared import made_once

PROMPT = "<b>the cat</b>"


def questions():
    rng = random.Random(0)
    choices = [["sees the ball.", "1", "likes a tree", "+ 7 = 12"][: rng.randint(2, 4)] for _ in range(30)]
    texts = [" ".join(text.split()[: rng.randint(1, 4)]) for text in documents("pets", 30)]
    return [{"query": text, "choices": own, "gold": rng.randrange(2)} for text, own in zip(texts, choices, strict=True)]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    quiz = (
        made_once(tmp_path_factory, "quiz", lambda folder: write_records(folder / "a.jsonl", questions())) / "a.jsonl"
    )
    task = f"label: quiz, dataset_uri: {quiz}, num_fewshot: [0, 1], icl_task_type: multiple_choice"
    return [f"icl_tasks=[{{{task}, continuation_delimiter: ': '}}]", "icl_seq_len=64", f"eval_prompts=['{PROMPT}']"]


def with_whole_answers(function, command):
    answers._ANSWER_TOKENS = 64  # More than the model has positions for.
    return function(command)


@pytest.fixture(scope="module")
def run(source, corpus, settings, tmp_path_factory):
    return made_once(
        tmp_path_factory,
        "evidence",
        lambda folder: on_ranks(1, with_whole_answers, run_all, tiny("prune", source, corpus, folder, *settings)),
    )


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def figures(model):
    accuracies = [task["accuracy"] for task in model["tasks"].values()]
    return [*model["loss"].values(), *(model[key] or 0 for key in ("kl", "agreement", "loss_gap_error")), *accuracies]


def test_kl_agreement_and_the_error_of_the_gap(run, source, corpus, tokenizer):
    models, kl, agreement, variance = [stock(source), stock(run / "huggingface")], 0, 0, 0
    for domain in tokenized(corpus, tokenizer, 16, 17).values():
        ids = torch.tensor([domain.held_out[number * len(domain.held_out) // 5].tolist() for number in range(5)])
        log_q, log_p = (model(ids).logits[:, :-1].log_softmax(-1) for model in models)
        kl += (log_q.exp() * (log_q - log_p)).sum(-1).mean() / 2
        agreement += (log_q.argmax(-1) == log_p.argmax(-1)).float().mean() / 2
        variance += (log_q - log_p).gather(2, ids[:, 1:, None]).mean((1, 2)).var() / 5 / 4
    row = summary(run)["models"]["recovered"]
    assert [row["kl"], row["agreement"], row["loss_gap_error"]] == pytest.approx(
        [kl.item(), agreement.item(), variance.item() ** 0.5], abs=1e-4
    )


@pytest.mark.parametrize("row", ["source", "cut", "recovered"])
def test_accuracy_and_answers(row, run, source, tokenizer):
    model = stock({"source": source, "cut": run / "cut", "recovered": run / "huggingface"}[row])

    def loss(query, choice):
        prompt, answer = tokenizer([f"{query}:", f" {choice}"])["input_ids"]
        return model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss

    right = torch.tensor(
        [torch.stack([loss(q["query"], c) for c in q["choices"]]).argmin() == q["gold"] for q in questions()]
    ).float()
    measured = summary(run)["models"][row]
    expected = {"accuracy": right.mean().item(), "standard_error": right.std().item() / 30**0.5, "questions": 30}
    assert measured["tasks"]["quiz/0-shot"] == pytest.approx(expected, abs=1e-6)

    ids = tokenizer(f"user: {PROMPT}\nassistant: ", return_tensors="pt")["input_ids"]
    whole = model.generate(ids, do_sample=False, temperature=None, max_length=64, eos_token_id=tokenizer.eos_token_id)
    greedy = whole[0, ids.shape[1] :]
    [answer] = measured["answers"]
    assert answer["answer"] == tokenizer.decode(greedy, skip_special_tokens=True)
    assert summary(run)["tokens_per_second"][row] > 0


def test_the_report_and_the_metrics_have_it_and_keep_text_as_text(run):
    page = (run / "report.html").read_text()
    assert "same top token" in page and "quiz/1-shot" in page and "&lt;b&gt;the cat" in page and PROMPT not in page
    key = "metrics/quiz/0-shot/InContextLearningMultipleChoiceAccuracy"
    assert [row["batch"] for row in read_lines(run / "metrics.jsonl") if key in row] == [0, 6]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_eval_gives_the_runs_figures(ranks, run, source, corpus, settings):
    models = [str(folder) for folder in (source, run / "cut", run / "huggingface")]
    options = [f"data_local={corpus}", "max_seq_len=16", "eval_sequences=5", "precision=fp32", *settings, "--json"]
    (code, output), *_ = on_ranks(ranks, with_whole_answers, said_by, ["eval", *models, *options])
    assert code == 0, output
    for result, row in zip(json.loads(output[output.index("[\n") :]), summary(run)["models"].values(), strict=True):
        assert figures(result) == pytest.approx(figures(row), abs=1e-4)
        assert [each["answer"] for each in result["answers"]] == [each["answer"] for each in row["answers"]]


@pytest.mark.slow
@pytest.mark.foundry
def test_llm_foundry_scores_the_same_and_is_spared_a_task_that_it_would_crash_on(source, corpus, tmp_path):
    even = [{**question, "choices": question["choices"][:2]} for question in questions()]
    files = {
        "even": write_records(tmp_path / "a.jsonl", even),
        "uneven": write_records(tmp_path / "b.jsonl", questions()),
    }
    entries = [
        {"label": label, "dataset_uri": str(file), "num_fewshot": [0], "icl_task_type": "multiple_choice"}
        for label, file in files.items()
    ]
    run, settings = tmp_path / "run", [f"icl_tasks={json.dumps(entries)}", "icl_seq_len=64", "eval_interval=6ba"]
    on_ranks(1, run_all, tiny("prune", source, corpus, run, *settings, "distill.weight=0.5"))
    for label in files:
        key = f"metrics/{label}/0-shot/InContextLearningMultipleChoiceAccuracy"
        logged = [row[key] for row in read_lines(run / "metrics.jsonl") if key in row]
        ours = [summary(run)["models"][row]["tasks"][f"{label}/0-shot"]["accuracy"] for row in ("cut", "recovered")]
        assert logged == pytest.approx(ours)


def test_a_bad_question_is_named_before_any_work(source, corpus, tmp_path):
    quiz = write_records(tmp_path / "a.jsonl", [*questions()[:2], {"query": "a", "choices": ["b"], "gold": 1}])
    task = f"icl_tasks=[{{label: a, dataset_uri: {quiz}, num_fewshot: [0], icl_task_type: multiple_choice}}]"
    code, output = said_by(tiny("prune", source, corpus, tmp_path / "run", task))
    assert code == 2 and "a.jsonl, line 3: gold must be from 0 to 0" in output and not (tmp_path / "run").exists()


def test_special_tokens_leave_the_words_of_a_prompt_apart(tokenizer):
    ids = tokenizer("<eos>user<eos>Café?<eos><eos>assistant<eos>\nHi <eos>there<eos>")["input_ids"]
    assert encoding.readable(ids, tokenizer) == "user Café? assistant\nHi there"

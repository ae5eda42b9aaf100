"""Fine-tuning files as tokens, and their layout in microbatches."""

import csv
import json
import random

import numpy as np
import pytest

from composer_ext.data.batching.microbatches import Layout
from composer_ext.data.reading import sources
from composer_ext.data.tokenizing import templating
from composer_ext.errors import DataError
from tests.support.data import file_of, first_domain
from tests.support.models import questions, write_records


def turns(*contents):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(contents)]


def prepared(path, tokenizer, length=200):
    return first_domain(path, tokenizer, length, 17, "chats")


def answers(example, tokenizer):
    return tokenizer.decode(example.ids[example.is_answer])


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": turns("Add\n\n1 + 2", "3"), "id": 7},
        {"messages": turns("Add\n\n1 + 2", "3", "unanswered")},
        {"conversations": [{"from": "human", "value": "Add\n\n1 + 2"}, {"from": "gpt", "value": "3"}]},
        {"Prompt": "Add\n\n1 + 2", "Response ": 3},
        {"prompt": turns("Add\n\n1 + 2"), "completion": [{"role": "assistant", "content": "3"}]},
        {"instruction": "Add", "input": "1 + 2", "output": "3"},
        {"real": turns("Add\n\n1 + 2", "3"), "generated": turns("Add\n\n1 + 2", "4")},
        {"prompt": "Add\n\n1 + 2", "chosen": "3", "rejected": "4"},
        {"prompt": "Add\n\n1 + 2", "chosen": turns("Add\n\n1 + 2", "3"), "rejected": turns("Add\n\n1 + 2", "4")},
    ],
)
def test_every_layout_gives_the_same_tokens(record, suffix, tokenizer, tmp_path):
    path = write_records(tmp_path / f"data.{suffix}", [record] * 2)
    if suffix == "csv":
        row = [json.dumps(value) if isinstance(value, list) else value for value in record.values()]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([record, row, row])
    example = prepared(path, tokenizer).train[0]
    assert tokenizer.decode(example.ids) == "user: Add\n\n1 + 2\nassistant: 3\n<eos>"
    assert answers(example, tokenizer) == "3\n<eos>"
    assert tokenizer.decode(example.rejected) == ("4\n<eos>" if record.keys() & {"generated", "rejected"} else "")


def test_only_answers_are_trained_on_up_to_the_token_that_closes_them(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", templating.PLAIN_TEMPLATE)
    example = prepared(write_records(tmp_path / "a.jsonl", [{"messages": turns(*"abcd")}] * 2), tokenizer).train[0]
    assert tokenizer.decode(example.ids) + "\n\n" == tokenizer.apply_chat_template(turns(*"abcd"), tokenize=False)
    assert answers(example, tokenizer) == "b<eos>d<eos>"
    prompt, _ = example.last_turn()
    assert tokenizer.decode(prompt) == tokenizer.apply_chat_template(
        turns(*"abc"), tokenize=False, add_generation_prompt=True
    )


@pytest.mark.parametrize("date", ["date_string", "strftime_now('%d %b %Y')"], ids=["llama", "granite"])
def test_a_template_gets_the_same_date_on_any_day(date, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", "{{ " + date + " }}" + templating.PLAIN_TEMPLATE)
    example = prepared(write_records(tmp_path / "a.jsonl", [{"messages": turns(*"ab")}] * 2), tokenizer).train[0]
    assert tokenizer.decode(example.ids).startswith("26 Jul 2024#")
    assert templating.Template(tokenizer).prompt(turns("a")).startswith("26 Jul 2024#")


def test_truncated_and_dropped_examples_are_counted(tokenizer, tmp_path):
    pairs = [("a", "b"), ("a", "b" * 99), ("a" * 99, "b"), ("a", " "), ("a", None)]
    domain = prepared(
        write_records(tmp_path / "a.jsonl", [{"prompt": p, "response": r} for p, r in pairs]), tokenizer, 40
    )
    assert file_of(domain.train).counts == {"read": 5, "truncated": 1, "dropped": 3, "empty_answers": 2, "closers/0": 3}
    assert max(len(rows[index].ids) for rows in (domain.train, domain.held_out) for index in range(len(rows))) == 40


def test_the_split_holds_each_example_once(tokenizer, tmp_path):
    records = [{**record, "prompt": str(number)} for number, record in enumerate(questions(200))]
    domain = prepared(write_records(tmp_path / "a.jsonl", records), tokenizer)
    found = {rows[index].ids.tobytes() for rows in (domain.train, domain.held_out) for index in range(len(rows))}
    assert (len(domain.train), len(domain.held_out), len(found)) == (190, 10, 200)


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"text": "plain"}, "expected messages"),
        ("plain", "expected a record"),
        ({"response": "b"}, "no prompt"),
        ({"messages": "hello"}, "a list of objects"),
        ({"prompt": {"a": 1}, "response": "b"}, "must hold text"),
        ({"messages": [{"role": "wizard", "content": "a"}, *turns("a", "b")]}, "wizard"),
        ({"real": turns("a", "b"), "generated": turns("other", "c")}, "one conversation"),
    ],
)
def test_a_bad_record_is_named_by_its_line(record, words, tokenizer, tmp_path):
    with pytest.raises(DataError, match=f"a.jsonl, line 2: .*{words}"):
        prepared(write_records(tmp_path / "a.jsonl", [*questions(1), record]), tokenizer)


def test_the_built_in_questions_need_no_download(tokenizer):
    [domain] = sources.find_domains(None, "chats")
    records = [record.value for record in domain.train[0].read()]
    assert len({record["response"] for record in records}) == len(records) > 300


@pytest.mark.parametrize("seed", range(20))
def test_a_layout_uses_each_example_once_and_stays_within_its_tokens(seed):
    rng = random.Random(seed)
    layout = Layout(64, rng.randint(1, 4), flexible=rng.random() < 0.5, packing=rng.random() < 0.5)
    lengths = np.sort([rng.randint(2, 64) for _ in range(rng.randint(1, 40))])[::-1]
    microbatches = layout.divide(lengths)
    assert sorted(position for rows in microbatches for row in rows for position in row) == list(range(len(lengths)))
    for rows in microbatches:
        width = max(lengths[row].sum() for row in rows)
        assert (len(rows) == 1 if layout.packing else width <= 64) and width * len(rows) <= 64 * layout.rows

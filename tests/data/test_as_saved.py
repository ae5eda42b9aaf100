"""Records and folders as people save them."""

import logging

import numpy as np
import pandas
import pytest

from composer_ext.data.reading import sources
from composer_ext.errors import DataError
from tests.data.test_chats import list_of, marked, read
from tests.data.test_examples import turns
from tests.support.data import file_of, first_domain, tokenized
from tests.support.models import documents, write_jsonl, write_records

LONG = 'It\'s "long",\nand has two lines. ' * 2


@pytest.mark.parametrize("as_cell", [list, np.array], ids=["lists", "arrays"])
def test_a_csv_from_pandas_reads_like_jsonl(as_cell, tokenizer, tmp_path):
    records = [
        {"chosen": turns(f"{number} {LONG}", "b"), "rejected": turns(f"{number} {LONG}", "c")} for number in range(3)
    ]
    frame = pandas.DataFrame([{key: as_cell(value) for key, value in record.items()} for record in records])
    frame.to_csv(tmp_path / "a.csv")
    paths = tmp_path / "a.csv", write_records(tmp_path / "a.jsonl", records)
    assert len({first_domain(path, tokenizer, 200, 0, "pairs").train.digest for path in paths}) == 1


def test_python_syntax_that_cannot_be_read_is_not_trained_on(tokenizer, tmp_path):
    with pytest.raises(DataError, match="line 1: chosen holds turns as Python prints them"):
        read({"prompt": "a", "chosen": "[{'role': 'assistant', 'content': 'b', 'x': array([1])}]"}, tokenizer, tmp_path)


@pytest.mark.parametrize(("labels", "trained"), [([0, 1, 2], 9), ([0, 1, 1.0], 6), (["0", "spam", "1"], 9)])
def test_a_label_of_0_is_a_class_where_others_are(labels, trained, tokenizer, tmp_path):
    records = [{"prompt": str(number), "response": "b", "label": labels[number % 3]} for number in range(11)]
    write_records(tmp_path / "train.jsonl", records[:9])
    write_records(tmp_path / "val.jsonl", records[9:])
    domain = first_domain(tmp_path, tokenizer, 64, 0, "chats")
    assert (len(domain.train), len(domain.held_out)) == (trained, 1 + (trained == 9))


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"question": "Why?", "instruction": "Explain."}, "Explain.\n\nWhy?"),
        ({"question": "Why?", "article": "It rained."}, "It rained.\n\nWhy?"),
        ({"instruction": "Explain.", "prompt": "Task: Explain. Reply: b"}, "Explain."),
    ],
)
def test_every_part_of_a_prompt_is_in_it_once(fields, prompt, tokenizer, tmp_path):
    [example] = list_of(read({**fields, "answer": "b"}, tokenizer, tmp_path))
    assert marked(example, tokenizer) == f"user: {prompt}\nassistant: [b\n<eos>]"


def test_an_empty_prompt_and_a_pair_of_equal_answers_are_left_out_and_counted(tokenizer, tmp_path):
    pairs = [("a", "b", "c"), ("d", "b", "c"), (" ", "b", "c"), ("e", "x" * 60 + "b", "x" * 60 + "c"), ("f", "b", "b")]
    path = write_records(
        tmp_path / "a.jsonl", [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs]
    )
    domain = first_domain(path, tokenizer, 40, 0, "pairs")
    counts = file_of(domain.train).counts
    assert len(domain.train) + len(domain.held_out) == 2
    assert (counts["empty_prompts"], counts["same_answers"], counts["dropped"]) == (1, 2, 3)


@pytest.mark.parametrize("header", ["input,output", "Query,Answer", "article,summary"])
def test_a_title_above_any_layout_is_skipped(header, tokenizer, tmp_path):
    (tmp_path / "a.csv").write_text(f"My examples,\n\n{header}\na,b\nc,d\n")
    assert file_of(first_domain(tmp_path / "a.csv", tokenizer, 64, 0, "chats").train).counts["read"] == 2


def test_markdown_is_a_domain_and_what_is_not_read_is_named(tokenizer, tmp_path, caplog):
    write_jsonl(tmp_path / "sums" / "a.jsonl", documents("sums", 20))
    for name in ("notes/a.md", "notes/b.md", "notes/README.md", "sums/about.md", "plans.md", "pages/a.html"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name + " ".join(documents("pets", 3)))
    with caplog.at_level(logging.WARNING):
        domains = tokenized(tmp_path, tokenizer, 16)
    assert list(domains) == ["notes", "sums"] and file_of(domains["notes"].train).documents == 2
    assert "3 file(s) are not read as data, such as pages/a.html, plans.md, sums/about.md." in caplog.text
    assert [domain.name for domain in sources.find_domains(str(tmp_path), "chats")] == ["sums"]

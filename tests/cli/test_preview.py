"""`prepare` and `check` show what a run would make of its data, before the run."""

import json
import sys
from unittest.mock import Mock, patch

import pytest

from composer_ext.cli import main
from composer_ext.data.tokenizing import token_file
from composer_ext.storage.object_store import ObjectStore
from tests.support.models import documents, save_model, write_jsonl, write_records
from tests.support.recipes import said_by, tiny


def command(name, *arguments):
    return [name, *tiny(*arguments)[1:]]


def test_prepare_needs_no_weights_and_counts_what_the_files_hold(tokenizer, tmp_path, capsys):
    source = save_model(tmp_path / "source")
    (source / "model.safetensors").unlink()
    texts = documents("pets", 40)
    write_jsonl(tmp_path / "data" / "pets" / "a.jsonl", texts)
    write_jsonl(
        tmp_path / "data" / "pets" / "dev.jsonl", [*texts[:2], *documents("sums", 3), *documents("pets", 3, seed=1)]
    )
    write_jsonl(tmp_path / "data" / "sums" / "a.jsonl", documents("sums", 40))
    arguments = command("prepare", "prune", source, tmp_path / "data", tmp_path / "run")

    assert main([*arguments, "--json"]) == 0
    output = capsys.readouterr()
    pets, sums = json.loads(output.out)["domains"].values()
    lengths = [len(ids) + 1 for ids in tokenizer(texts)["input_ids"]]
    expected = {"documents": 40, "tokens": sum(lengths), "sequences": sum(lengths) // 16, "longest": max(lengths)}
    assert expected.items() <= pets["train"].items() and pets["held_out"]["files"][0].endswith("dev.jsonl")
    assert (sums["train"]["documents"], sums["held_out"]["documents"], sums["held_out"]["files"]) == (38, 2, [])
    assert (pets["held_out_also_trained"], sums["held_out_also_trained"]) == (5, 0)
    assert "Domain pets: 5 held-out document(s) also occur in training" in output.err

    with patch.object(token_file, "write", side_effect=AssertionError("The tokens are not in the cache.")):
        assert main([*arguments, "--show", "1"]) == 0
    assert "held out: documents drawn by the seed" in capsys.readouterr().out and not (tmp_path / "run").exists()


def test_prepare_marks_the_trained_tokens_and_keeps_text_from_the_terminal(source, tmp_path):
    records = [{"prompt": "Clear\x1b[2J", "response": "No."}] * 3 + [{"prompt": "a" * 200, "response": "b"}]
    data = write_records(tmp_path / "chats.jsonl", records)
    code, output = said_by([*command("prepare", "finetune", source, data, tmp_path / "run"), "--show=2"])
    assert code == 0 and output.count("user: Clear\\x1b[2J\nassistant: [[No.\n<eos>]]") == 2 and "\x1b" not in output
    assert "read: 4, dropped: 1" in output


@pytest.mark.parametrize(
    ("recipe", "contents", "message"),
    [
        ("prune", '{"text": "a"}\n{"body": "b"}\n', 'line 2: no "text" field'),
        ("prune", '{"text": " "}\n', "line 1: there is nothing to train on"),
        ("finetune", '{"text": "a"}\n', "line 1: expected messages"),
        ("finetune", '{"prompt": "a", "response": "b"\n', "line 1: this record is not valid JSON"),
    ],
)
def test_check_reads_the_first_records(recipe, contents, message, source, tmp_path):
    (tmp_path / "a.jsonl").write_text(contents)
    code, output = said_by(command("check", recipe, source, tmp_path / "a.jsonl", tmp_path / "run"))
    assert code == 2 and message in output


def test_check_and_plan_download_no_corpus(bucket, source, tmp_path, monkeypatch):
    for key in ("pets/a.jsonl", "pets/val.jsonl", "sums/a.jsonl"):
        bucket.put_object(Key=f"data/{key}", Body=b"{}")
    monkeypatch.setattr(ObjectStore, "download", Mock(side_effect=AssertionError))
    monkeypatch.setitem(sys.modules, "datasets", None)
    for data, names in ((f"s3://{bucket.name}/data", "pets, sums"), ("owner/corpus:web", "web")):
        code, output = said_by(command("check", "prune", source, data, tmp_path / "run"))
        assert code == 0 and f"domains: {names}\n" in output and "it was not read" in output
        assert said_by(command("plan", "prune", source, data, tmp_path / "run"))[0] == 0

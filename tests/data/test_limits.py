"""Small files that unpack to gigabytes, very long records, and names that are not UTF-8."""

import os
import random
import shutil
from unittest.mock import patch

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from composer_ext import machine
from composer_ext.cli import main
from composer_ext.config.load import load
from composer_ext.data.reading import records
from composer_ext.data.tokenizing import long_text
from tests.support.data import file_of, first_domain
from tests.support.models import documents, tiny_tokenizer, write_jsonl, write_records
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, summary, tiny


def growth(function, *arguments):
    """Return the MiB by which `function` raises the peak of a fresh rank, and its result."""
    before = machine.peak_memory()
    result = function(*arguments)
    return (machine.peak_memory() - before) / 2**20, result


def count_texts(path):
    return sum(bool(record.text()) for record in records.read(path))


@pytest.mark.slow
@pytest.mark.parametrize("large", ["image", "text"])
def test_a_parquet_value_that_repeats_takes_flat_memory(large, tmp_path):
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 256, ["x" * (2 << 20)])
    table = pyarrow.table({"text": ["a"] * 256, "image": ["b"] * 256, large: repeated})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", compression="zstd", store_schema=False)
    [(grown, count)] = on_ranks(1, growth, count_texts, tmp_path / "a.parquet")
    assert count == 256 and grown < 200


def test_a_parquet_page_that_unpacks_hugely_is_refused_only_if_it_is_read(tmp_path):
    huge = pyarrow.chunked_array([["x" * (1 << 20)] * 10] * 30)
    for name, table in {"a": {"text": huge}, "b": {"text": ["a"] * 300, "image": huge}}.items():
        pyarrow.parquet.write_table(
            pyarrow.table(table), tmp_path / f"{name}.parquet", compression="zstd", use_dictionary=False
        )
    with pytest.raises(ValueError, match="a.parquet: column text unpacks from"):
        count_texts(tmp_path / "a.parquet")
    assert count_texts(tmp_path / "b.parquet") == 300


@pytest.mark.parametrize("form", ["'{0}{0}{0}'", "['{0}', '{0}', '{0}']", "'${{oc.select:absent,{0}}}{0}{0}'"])
def test_references_that_multiply_are_refused(form, tmp_path):
    levels = "".join(f"  a{n}: {form.format(f'${{variables.a{n - 1}}}')}\n" for n in range(1, 14))
    (tmp_path / "a.yaml").write_text(f"variables:\n  a0: x\n{levels}")
    with pytest.raises(ValueError, match=r"variables.*may be followed 2,000 times"):
        load(str(tmp_path / "a.yaml"))


def sentencepiece_like():
    """It marks the start of a text, merges across all of it, and adds a token at each end."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(documents("pets", 50) + documents("sums", 50), trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


@pytest.mark.parametrize("make", [tiny_tokenizer, sentencepiece_like])
@pytest.mark.parametrize("seed", range(3))
def test_a_long_text_gives_the_tokens_that_it_gives_whole(make, seed, monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW", 2000)
    monkeypatch.setattr(long_text, "_CONTEXT", 20)
    rng, tokenizer = random.Random(seed), make()
    parts = [*documents("pets", 20), *documents("sums", 20), "\n\n", "   ", "é漢字🙂", "<eos>", "a" * 3000]
    text = "".join(rng.choices(parts, k=300))
    assert long_text.tokenize(text, tokenizer).tolist() == tokenizer(text)["input_ids"]


def documents_in(path):
    with patch.object(machine, "cores", return_value=1):  # Or a worker would take the memory.
        return file_of(first_domain(path, tiny_tokenizer(), 64).train).documents


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "chat"])
def test_a_long_record_takes_flat_memory(kind, tmp_path):
    long = " ".join(documents("sums", 100)) * 400  # 3M characters, which take 600 MiB if tokenized whole.
    if kind == "text":
        path = write_jsonl(tmp_path / "a.jsonl", [long, long[:500]])
    else:
        path = write_records(tmp_path / "a.jsonl", [{"prompt": "a", "response": long}] * 2)
    [(grown, count)] = on_ranks(1, growth, documents_in, path)
    assert count == (2 if kind == "text" else 4) and grown < 250  # An empty document ends each chat.


def test_folder_names_that_are_not_utf8(source, corpus, tmp_path, capsys):
    data, latin = shutil.copytree(corpus, tmp_path / "data"), os.fsdecode(b"caf\xe9")
    (data / "pets").rename(data / latin)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a dog"]}), tmp_path / "more.parquet")
    (tmp_path / "more.parquet").rename(data / latin / f"{latin}.parquet")
    on_ranks(1, run_all, tiny("continue_pretrain", source, data, tmp_path / "run", "max_duration=1ba"))
    assert list(summary(tmp_path / "run")["models"]["trained"]["loss"]) == [r"caf\xe9", "sums"]
    assert main(tiny("prune", source, corpus, tmp_path / latin)) == 2
    assert r"caf\xe9: this is not UTF-8" in capsys.readouterr().err

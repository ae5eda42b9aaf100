import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import numpy as np
import pyarrow.parquet
import pytest
from streaming import MDSWriter

from composer_ext.data.reading import records, sources
from composer_ext.data.tokenizing import cache, shards
from composer_ext.errors import InputError
from tests.support.data import file_of, first_domain, tokenized
from tests.support.models import documents, write_jsonl

TEXTS = ['a "quoted", café', "two\nlines; here", "third"]
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def as_csv(separator):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([["id", " Text"], *([1, text] for text in TEXTS)])
    return buffer.getvalue()


def texts(path):
    return [record.text() for record in records.read(path)]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", JSONL.encode()),
        ("a.jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.JSONL", JSONL.strip().encode("utf-16")),
        *(("a.jsonl", JSONL.encode(encoding)) for encoding in ("utf-16-le", "utf-16-be", "utf-32", "utf-32-be")),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())),
        ("a.jsonl.bz2", bz2.compress(JSONL.encode())),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())),
        ("a.jsonl.zst", pyarrow.compress(JSONL.encode(), "zstd", asbytes=True)),
        ("a.json", JSONL.encode()),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2).encode()),
        ("a.json", json.dumps(TEXTS).encode()),
        ("a.csv", as_csv(",").encode("utf-8-sig")),
        ("a.csv", ("sep=;\n" + as_csv(";") + ";\n").encode()),
        ("a.csv", ("Report for May,\n,\n" + as_csv(",")).encode()),
        ("a.tsv", as_csv("\t").encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    assert texts(tmp_path / name) == TEXTS


def test_parquet_and_running_text(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet") == TEXTS
    book = "\n\n".join(documents("pets", 200))
    (tmp_path / "a.txt").write_text(book)
    assert len(texts(tmp_path / "a.txt")) > 2
    assert "\n\n".join(texts(tmp_path / "a.txt")) == book


def test_json_records_may_span_the_read_buffer(tmp_path):
    long = ["x" * 700_000, "é\n" * 400_000, "end"]
    (tmp_path / "a.json").write_text(json.dumps([{"text": text} for text in long]))
    assert texts(tmp_path / "a.json") == long


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', "line 3: this record is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', 'line 2: no "text" field. Found: body'),
        ("a.jsonl", b'{"text": "a"}\n{"text": 5}\n', "line 2: expected a string"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}\n', "line 2: this is not UTF-8"),
        ("a.jsonl", b"[" * 100_000, "line 1: this record is nested too deeply"),
        ("a.json", b'[{"text": "a"}\n{"text": "b"}]', "line 2: expected a comma"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "line 1: the file cannot be read"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "line 3: 3 cells under a header of 2"),
        ("a.csv", b'text\na\n"b\n', "line 3: this row is not valid CSV"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
        ("a.txt", b"\n \n", "line 1: there is no text"),
        ("a.txt", b"one document", "one document cannot be split"),
        ("a.jsonl", b'"a"\n"b"\n', "too few for one sequence of 16"),
        ("a.docx", b"", "unknown kind of file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_refused_by_file_and_line(name, data, message, tmp_path, tokenizer):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=message) as error:
        first_domain(tmp_path / name, tokenizer, 16, 0)
    assert str(error.value).startswith(str(tmp_path / name))


def test_folders_are_domains_and_names_decide_what_is_held_out(tmp_path):
    for name in (
        "a/x.jsonl",
        "a/Validation.jsonl",
        "testimony/deep/y.txt",
        "testimony/test/z.txt",
        "a/.hidden.txt",
        "README.txt",
    ):
        write_jsonl(tmp_path / name, ["text"])
    found = {
        domain.name: [[source.name.rpartition("/")[2] for source in part] for part in (domain.train, domain.held_out)]
        for domain in sources.find_domains(str(tmp_path))
    }
    assert found == {"a": [["x.jsonl"], ["Validation.jsonl"]], "testimony": [["y.txt"], ["z.txt"]]}


def test_the_split_is_by_document_and_seeded(tmp_path, tokenizer):
    written = [f"{number} {text}" for number, text in enumerate(documents("sums", 100))]
    write_jsonl(tmp_path / "a.jsonl", written)

    def split(seed):
        prepared = first_domain(tmp_path / "a.jsonl", tokenizer, 1, seed)
        streams = (np.concatenate([rows[i] for i in range(len(rows))]) for rows in (prepared.train, prepared.held_out))
        return [tokenizer.decode(stream).split("<eos>")[:-1] for stream in streams]

    train, held_out = split(0)
    assert len(held_out) == 5
    assert sorted(train + held_out) == sorted(written)
    assert split(0)[1] == held_out != split(1)[1]


def test_tokens_are_cached_until_the_file_changes(tmp_path, tokenizer):
    def prepared():
        return file_of(first_domain(tmp_path / "a.jsonl", tokenizer, 8, 0).train)

    write_jsonl(tmp_path / "a.jsonl", documents("pets", 30))
    written = (prepared().folder / "tokens").stat().st_mtime_ns
    assert (prepared().folder / "tokens").stat().st_mtime_ns == written
    write_jsonl(tmp_path / "a.jsonl", documents("pets", 40))
    assert prepared().documents == 40


def test_memory_stays_flat_as_the_corpus_grows(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(cache, "BATCH_BYTES", 5_000)
    monkeypatch.setattr(shards, "PIECE_TOKENS", 5_000)
    peaks = []
    for count in (30, 300):
        (tmp_path / f"{count}.txt").write_text(("\n".join(documents("pets", 40)) + "\n\n") * count)
        tracemalloc.start()
        first_domain(tmp_path / f"{count}.txt", tokenizer, 16, 0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_the_built_in_corpus_has_two_domains():
    sizes = {d.name: sum(len(record.text()) for record in d.train[0].read()) for d in sources.find_domains(None)}
    assert sizes.keys() == {"code", "docs"}
    assert min(sizes.values()) > 200_000


def test_a_data_set_by_name_goes_through_the_datasets_library(tmp_path, tokenizer, monkeypatch):
    import datasets

    splits = {name: str(write_jsonl(tmp_path / name / "a.jsonl", documents("pets", 9))) for name in ("train", "test")}
    load = datasets.load_dataset

    def from_files(name, subset, **options):
        assert (name, subset) == ("owner/stories", "pets")
        return load("json", data_files=splits, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", from_files)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    prepared = first_domain("owner/stories:pets", tokenizer, 8)
    assert file_of(prepared.train).documents == file_of(prepared.held_out).documents == 9


def write_mds(folder, columns, samples, **options):
    with MDSWriter(out=str(folder), columns=columns, size_limit=2000, **options) as writer:
        for sample in samples:
            writer.write(sample)


ROWS = np.random.default_rng(0).integers(300, size=(40, 16))


@pytest.mark.parametrize(
    ("encoding", "convert"), [("bytes", lambda row: row.tobytes()), ("ndarray:int32", lambda row: row.astype(np.int32))]
)
def test_llm_foundrys_shards(encoding, convert, tmp_path, tokenizer):
    for split, rows in (("train", ROWS[:30]), ("val", ROWS[30:])):
        write_mds(
            tmp_path / split, {"tokens": encoding}, ({"tokens": convert(row)} for row in rows), compression="zstd"
        )
    prepared = first_domain(tmp_path, tokenizer, 16)
    assert np.array_equal([prepared.train[i] for i in range(30)] + [prepared.held_out[i] for i in range(10)], ROWS)


def test_llm_shearings_shards_in_a_bucket(bucket, tmp_path, tokenizer):
    def write(name, rows, domains):
        samples = ({"tokens": row.astype(np.uint16).tobytes(), "set": d} for row, d in zip(rows, domains, strict=True))
        write_mds(tmp_path / name, {"tokens": "bytes", "set": "str"}, samples)

    write("book", ROWS[:15], ["book"] * 15)
    write("wiki", ROWS[15:30], ["wiki"] * 15)
    write("eval_merge", ROWS[30:], ["book", "wiki"] * 5)
    for path in tmp_path.glob("*/*"):
        bucket.upload_file(str(path), f"for_prune/{path.relative_to(tmp_path)}")
    for location in (str(tmp_path), f"s3://{bucket.name}/for_prune"):
        _, wiki = tokenized(location, tokenizer, 16).values()
        assert np.array_equal([wiki.train[i] for i in range(len(wiki.train))], ROWS[15:30])
        assert np.array_equal([wiki.held_out[i] for i in range(len(wiki.held_out))], ROWS[31::2])


def test_bad_shards_are_named(tmp_path, tokenizer):
    write_mds(tmp_path, {"tokens": "bytes"}, ({"tokens": (row + 1000).tobytes()} for row in ROWS))
    with pytest.raises(InputError, match="shard.00000.mds, sample 1: its token ids do not fit"):
        first_domain(tmp_path, tokenizer, 16, 0)
    (tmp_path / "shard.00000.mds").write_bytes(b"cut short")
    with pytest.raises(InputError, match="shard.00000.mds: this shard cannot be read"):
        first_domain(tmp_path, tokenizer, 16, 0)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '```json\n# made today\n{"text": "a, b"}\n// and\n{"text": "c"}\n```'),
        ("a.csv", '```csv\nid, text\n1, "a, b"\n2, c\n```\n'),
    ],
)
def test_fences_comments_and_spaced_separators_are_passed_over(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert [record.text() for record in records.read(tmp_path / name)] == ["a, b", "c"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('id\ttext\n1\t"Go," he said\n2\t"Stop\n3\tnow"\n', ['"Go," he said', '"Stop', 'now"']),
        ('text\tid\n"Stop\t1\nnow"\t2\n"Whole"\t3\n', ['"Stop', 'now"', '"Whole"']),
        ("text\nRed, green, blue.\nOne; two|three\n", ["Red, green, blue.", "One; two|three"]),
        ('id\ttext\n1\t"say ""hi"""\n2\tplain\n', ['say "hi"', "plain"]),
        ('"id"\t"text"\n"1"\t"all quoted"\n', ["all quoted"]),
        ('id\ttext\n1\t"two\nlines"\n', ["two\nlines"]),
        ("id,text\n1,misnamed\n", ["misnamed"]),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_tsv_file_is_plain_unless_a_csv_writer_made_it(text, expected, line_end, tmp_path):
    (tmp_path / "a.TSV").write_bytes(text.replace("\n", line_end).encode())
    assert texts(tmp_path / "a.TSV") == expected


@pytest.mark.parametrize(
    ("name", "held_out"),
    [
        ("chat_test.jsonl", True),
        ("dev.jsonl", True),
        ("myTestSet.jsonl", True),
        ("val0.jsonl", True),
        ("EVAL-00001-of-00002.jsonl", True),
        ("testimonials.jsonl", False),
        ("valves.jsonl", False),
        ("devices.jsonl", False),
        ("train_val.jsonl", False),
    ],
)
def test_whole_words_decide_what_is_held_out(name, held_out, tmp_path):
    for file in ("a.jsonl", name):
        write_jsonl(tmp_path / file, ["text"])
    [domain] = sources.find_domains(str(tmp_path))
    assert bool(domain.held_out) == held_out


def test_an_empty_file_among_others_is_skipped_and_counted(tmp_path, tokenizer):
    write_jsonl(tmp_path / "a.jsonl", documents("pets", 30))
    expected = file_of(first_domain(tmp_path, tokenizer, 16, 0).train)
    for name in ("b.jsonl", "c.txt", "d.csv", "e.tsv"):
        (tmp_path / name).touch()
    file = file_of(first_domain(tmp_path, tokenizer, 16, 0).train)
    assert (file.digest, file.counts) == (expected.digest, {"empty_files": 4})

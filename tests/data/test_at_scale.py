"""Tokenizing on many cores and machines, and through kills."""

import os
import signal
import time
from unittest.mock import patch

import psutil
import pytest
import torch

from composer_ext import machine, progress
from composer_ext.data.tokenizing import cache, encoding, shards
from composer_ext.errors import DataError
from tests.support.data import file_of, first_domain, tokenized
from tests.support.models import documents, questions, tiny_tokenizer, write_jsonl, write_records
from tests.support.ranks import Ranks, on_ranks


def in_small_steps(cores):
    machine.cores = lambda: cores
    cache.BATCH_BYTES, shards.PIECE_TOKENS, shards.SHARD_BYTES = 1000, 1000, 30_000


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPOSER_EXT_CACHE", str(tmp_path / "cache"))
    for module, name in ((machine, "cores"), (cache, "BATCH_BYTES"), (shards, "PIECE_TOKENS"), (shards, "SHARD_BYTES")):
        monkeypatch.setattr(module, name, getattr(module, name))  # So that they are put back.


@pytest.fixture
def data(tmp_path):
    for number, count in enumerate([400, 0, 3, 150, 1, 200, 0, 300]):
        write_jsonl(tmp_path / "data" / "text" / f"{number}.jsonl", documents("sums", count, seed=number))
        write_records(tmp_path / "data" / "chats" / f"{number}.jsonl", questions(count, seed=number))
    return tmp_path / "data"


def contents(data):
    found = tokenized(data, tiny_tokenizer(), 24)
    files = [file_of(domain.train) for domain in found.values()]
    return [(file.digest, file.offsets().tolist(), file.counts) for file in files]


@pytest.fixture
def expected(data, tmp_path, monkeypatch):
    with monkeypatch.context() as one_process:
        one_process.setenv("COMPOSER_EXT_CACHE", str(tmp_path / "another cache"))
        one_process.setattr(machine, "cores", lambda: 1)
        return contents(data)


@pytest.mark.parametrize("cores", [1, 2, 5])
def test_the_tokens_do_not_depend_on_the_workers(cores, data, expected, tmp_path):
    in_small_steps(cores)
    assert contents(data) == expected
    assert [counts["empty_files"] for *_, counts in expected] == [2, 2]
    assert len(list((tmp_path / "cache").rglob("index.json"))) == 2 and not list(tmp_path.rglob("*.npz"))


def test_the_tokens_are_those_of_the_tokenizers_own_call(tmp_path):
    tokenizer, texts = tiny_tokenizer(), [*documents("pets", 30), "a <eos> é漢字", " \n x"]
    tokenizer.backend_tokenizer.enable_truncation(4)  # As some tokenizer.json files have it.
    tokenizer.backend_tokenizer.enable_padding(length=99)
    first, second = (encoding.encode(texts, tokenizer, add_special_tokens=True) for _ in range(2))
    assert first == second == tokenizer(texts)["input_ids"]


def killed_at_piece(count, data, children_file):
    in_small_steps(2)
    save, saved = shards.Piece.save, []

    def save_or_die(piece, path):
        if len(saved) == count:
            children_file.write_text(" ".join(str(child.pid) for child in psutil.Process().children()))
            os.kill(os.getpid(), signal.SIGKILL)
        saved.append(save(piece, path))

    with patch.object(shards.Piece, "save", save_or_die):
        contents(data)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("damage", [False, True])
def test_a_killed_start_is_resumed_and_leaves_no_worker(damage, data, expected, tmp_path):
    assert Ranks(1, killed_at_piece, 6, data, tmp_path / "children").wait()[0] == [-signal.SIGKILL]
    children = [int(pid) for pid in (tmp_path / "children").read_text().split()]
    while any(map(is_running, children)):
        time.sleep(0.05)
    stored = sorted(tmp_path.rglob("*.npz"))
    assert len(stored) == 6 and len(children) >= 2
    if damage:
        stored[2].write_bytes(stored[2].read_bytes()[:500] + b"x" + stored[2].read_bytes()[501:])

    in_small_steps(3)
    with patch.object(shards.Piece, "save", autospec=True, side_effect=shards.Piece.save) as save:
        assert contents(data) == expected
    written_again = {call.args[1] for call in save.call_args_list} & set(stored)
    from_the_damage_on = {path for path in stored[2:] if path.parent == stored[2].parent}
    assert written_again == (from_the_damage_on if damage else set())


def as_one_of_several_machines(data):
    in_small_steps(1)
    save, saved = shards.Piece.save, []

    def slowly(piece, path):
        time.sleep(0.02)
        saved.append(path)
        save(piece, path)

    torch.distributed.barrier()
    with patch.object(shards.Piece, "save", slowly):
        return contents(data), saved


def test_machines_that_share_a_cache_divide_the_files(data, expected):
    (first, its_pieces), (second, other_pieces) = on_ranks(2, as_one_of_several_machines, data)
    assert first == second == expected
    assert its_pieces and other_pieces and not set(its_pieces) & set(other_pieces)


def test_a_workers_error_names_the_line(tokenizer, tmp_path):
    in_small_steps(2)
    path = write_records(tmp_path / "a.jsonl", [*questions(300), {"messages": "hello"}, *questions(300)])
    with pytest.raises(DataError, match=r"a\.jsonl, line 301: messages must be a list"):
        first_domain(path, tokenizer, 24)


def test_progress_rises_and_says_what_is_left(data, monkeypatch, caplog):
    in_small_steps(1)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 1e-9)
    with caplog.at_level("INFO", "composer_ext"):
        contents(data)
    lines = caplog.messages
    shares = [int(line.split("%")[0]) for line in lines if line.endswith("left")]
    assert len(set(shares)) > 5 and max(shares) == 100 and min(shares) < 20

"""`composer-ext sample` writes text that a run can prune on."""

from unittest.mock import patch

import pytest

from composer_ext.generation import sampler
from composer_ext.report.history import read_lines
from composer_ext.training import sampling
from tests.support.models import save_model
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, said_by, summary, tiny


def command(source, path):
    return ["sample", str(source), str(path), "--documents", "70", "--tokens", "16"]


def batches_after_an_interruption(command):
    generate, sizes = sampler.generate, []

    def fail_at_the_second(model, prompts, *arguments, **options):
        sizes.append(len(prompts))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return generate(model, prompts, *arguments, **options)

    with patch.object(sampler, "generate", fail_at_the_second):
        with pytest.raises(KeyboardInterrupt):
            run_all(command)
        run_all(command)
    return sizes[2:]


@pytest.mark.slow
def test_the_text_is_the_same_after_an_interruption_and_on_two_ranks(source, tmp_path):
    resumed, shared = tmp_path / "resumed.jsonl", tmp_path / "shared.jsonl"
    assert on_ranks(1, batches_after_an_interruption, command(source, resumed)) == [[32, 6]]
    on_ranks(2, run_all, command(source, shared))
    assert sorted(tmp_path.iterdir()) == [resumed, shared]
    assert resumed.read_text() == shared.read_text()
    assert len({row["text"] for row in read_lines(shared)}) > 60

    on_ranks(1, run_all, tiny("prune", source, shared, tmp_path / "run", "max_duration=0ba"))
    assert summary(tmp_path / "run")["finished"]


@pytest.mark.parametrize("name", ["mine.jsonl", "new.txt"])
def test_only_a_new_jsonl_file_is_written(source, tmp_path, name):
    (tmp_path / "mine.jsonl").write_text("mine")
    code, said = said_by(command(source, tmp_path / name))
    assert (code, said) == (2, f"{tmp_path / name}: name a new file that ends in .jsonl.\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_documents_of_a_model_that_was_replaced_are_not_used(tmp_path):
    source, resumed, fresh = save_model(tmp_path / "source"), tmp_path / "resumed.jsonl", tmp_path / "fresh.jsonl"
    with patch.object(sampling.files, "remove"):  # As if it was killed at the very end.
        run_all(command(source, resumed))
    earlier = resumed.read_text()
    resumed.unlink()
    save_model(source, initializer_range=0.4)
    run_all(command(source, resumed), command(source, fresh))
    assert resumed.read_text() == fresh.read_text() != earlier


def test_a_file_that_is_made_meanwhile_is_kept_and_so_is_the_work(source, tmp_path):
    path, generate = tmp_path / "text.jsonl", sampler.generate

    def generate_while_the_user_writes(*arguments, **options):
        path.write_text("mine")
        return generate(*arguments, **options)

    with patch.object(sampler, "generate", generate_while_the_user_writes):
        code, said = said_by(command(source, path))
    assert (code, path.read_text()) == (2, "mine") and "made meanwhile" in said
    path.unlink()
    with patch.object(sampler, "generate", side_effect=AssertionError):
        run_all(command(source, path))
    assert len(read_lines(path)) > 60

"""What is scored was never trained on."""

import pytest

from composer_ext.data.reading import sources
from tests.data.test_chats import list_of
from tests.support.data import first_domain, tokenized
from tests.support.models import documents, write_jsonl, write_records
from tests.support.ranks import on_ranks
from tests.support.recipes import said_by, summary, tiny


def test_the_same_chats_are_held_out_at_any_length_and_in_any_recipe(tokenizer, tmp_path):
    records = [
        {"prompt": f"{number};{'x' * (number % 7 * 10)}", "chosen": "b", "rejected": "bc"[number % 3 > 0]}
        for number in range(400)
    ]
    path = write_records(tmp_path / "a.jsonl", records)

    def numbers(rows):
        return {tokenizer.decode(example.ids).partition(";")[0] for example in list_of(rows)}

    splits = [
        first_domain(path, tokenizer, length, 3, reads) for length in (40, 70, 200) for reads in ("chats", "pairs")
    ]
    held_out, trained = (
        set().union(*map(numbers, rows)) for rows in zip(*((s.held_out, s.train) for s in splits), strict=True)
    )
    assert (len(held_out), len(trained)) == (20, 380) and len({len(split.train) for split in splits}) == 6


def test_the_same_text_is_held_out_at_any_length(tokenizer, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", documents("sums", 40))
    short, long = (first_domain(path, tokenizer, length).held_out for length in (16, 512))
    assert short.parts[0].documents().tolist() == long.parts[0].documents().tolist()
    assert len(long) == 1 and len(long[0]) == long.parts[0].tokens < 512


@pytest.mark.parametrize("name", ["dev", "Dev", "holdout", "held-out", "heldout_small", "testset"])
@pytest.mark.parametrize("domain", ["", "law"])
def test_a_held_out_folder_is_not_trained_on(name, domain, tmp_path):
    for folder in ("train", name):
        write_jsonl(tmp_path / domain / folder / "a.jsonl", ["a"])
    [found] = sources.find_domains(str(tmp_path))
    assert [source.name for source in found.held_out] == [str(tmp_path / domain / name / "a.jsonl")]


def test_a_held_out_document_that_any_domain_trains_on_is_not_scored(tokenizer, tmp_path):
    pets, sums = documents("pets", 30), documents("sums", 30)
    files = {
        "pets/train": pets[:20],
        "pets/val": [pets[0], pets[25], sums[0]],
        "sums/train": sums[:20],
        "sums/val": sums[20:],
    }
    for name, texts in files.items():
        write_jsonl(tmp_path / f"{name}.jsonl", texts)
    domain = tokenized(tmp_path, tokenizer, 256)["pets"]
    assert domain.held_out_also_trained == 2 and tokenizer.decode(domain.held_out[0]) == pets[25] + "<eos>"


def test_another_rejected_answer_does_not_make_a_chat_unseen(tokenizer, tmp_path):
    for name in ("train", "val"):
        write_records(tmp_path / f"{name}.jsonl", [{"prompt": "a", "chosen": "b", "rejected": name}])
    assert not first_domain(tmp_path, tokenizer, 64, 0, "pairs").held_out


@pytest.mark.parametrize("recipe", ["prune", "finetune", "dpo"])
def test_with_nothing_unseen_there_is_no_score(recipe, source, tmp_path):
    data = write_records(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 20)
    command = tiny(recipe, source, data, tmp_path / "run", "max_duration=1ba", "max_seq_len=32")
    [(code, output)] = on_ranks(1, said_by, command)
    if recipe == "dpo":
        assert code == 2 and "dpo needs held-out data" in output
        return
    assert code == 0 and "has nothing left to hold out" in output
    assert not any(model["loss"] for model in summary(tmp_path / "run")["models"].values())

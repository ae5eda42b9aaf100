"""Chats, and folders that mix them with text, in pruning, pretraining, distillation and `eval`."""

import json

import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from composer_ext.calibration.text import Calibration
from composer_ext.data.tokenizing.examples import Example
from composer_ext.models.decoder import DecoderModules
from composer_ext.pruning.methods import METHODS, one_shot
from composer_ext.pruning.refit.state import PruningState
from composer_ext.pruning.target import shapes_for
from tests.support.data import first_domain, tokenized
from tests.support.models import (
    documents,
    largest_difference,
    questions,
    save_model,
    tiny_model,
    token_ids,
    write_jsonl,
    write_records,
)
from tests.support.ranks import on_ranks
from tests.support.recipes import assert_trained, run_all, said_by, summary, tiny, weights
from tests.support.shared import made_once

LENGTH = "max_seq_len=48"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    def write(folder):
        write_records(folder / "chats" / "a.jsonl", questions(100))
        write_jsonl(folder / "text" / "a.jsonl", documents("pets", 100))
        write_jsonl(folder / "both" / "a.jsonl", documents("sums", 60))
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(questions(40, seed=1)), folder / "both" / "b.parquet")

    return made_once(tmp_path_factory, "mixed", write)


@pytest.fixture(scope="module")
def pruned_on_chats(source, mixed, tmp_path_factory):
    def run(folder):
        on_ranks(1, run_all, tiny("prune", source, mixed, folder, LENGTH, "fsdp_config=null"))
        assert_trained(folder, start=folder / "cut")

    return made_once(tmp_path_factory, "pruned_on_chats", run)


def test_a_domain_may_hold_both_kinds_and_holds_out_some_of_each(mixed, tokenizer):
    both = tokenized(mixed, tokenizer, 48)["both"]
    for samples, examples in ((both.train, 38), (both.held_out, 2)):
        kinds = [isinstance(samples[index], Example) for index in range(len(samples))]
        assert sum(kinds) == examples and not all(kinds)


def test_a_record_with_a_text_field_stays_text(tokenizer, tmp_path):
    records = [{**record, "text": text} for record, text in zip(questions(40), documents("pets", 40), strict=True)]
    assert "the" in tokenizer.decode(first_domain(write_records(tmp_path / "a.jsonl", records), tokenizer, 16).train[0])


def test_the_results_table_counts_answers_and_eval_agrees(pruned_on_chats, source, mixed, tokenizer):
    models = summary(pruned_on_chats)["models"]
    held_out = tokenized(mixed, tokenizer, 48, seed=17)["chats"].held_out
    model, total, count = AutoModelForCausalLM.from_pretrained(source), 0.0, 0
    for ids, is_answer, *_ in (held_out[index] for index in range(5)):
        ids = torch.from_numpy(ids)
        total += F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[is_answer[1:]].sum().item()
        count += is_answer.sum()
    assert models["source"]["loss"]["chats"] == pytest.approx(total / count, abs=1e-4)

    folders = [source, pruned_on_chats / "cut", pruned_on_chats / "huggingface"]
    command = [
        "eval",
        *map(str, folders),
        f"data_local={mixed}",
        LENGTH,
        "eval_sequences=5",
        "precision=fp32",
        "--json",
    ]
    [(code, output)] = on_ranks(1, said_by, command)
    assert code == 0
    for row, result in zip(models.values(), json.loads(output[output.index("[\n") :]), strict=True):
        assert result["loss"] == pytest.approx(row["loss"], abs=1e-4)


@pytest.mark.slow
def test_a_cut_says_when_there_are_too_few_chats(source, examples, tmp_path):
    command = tiny("prune", source, examples, tmp_path, LENGTH, "max_duration=0ba", "prune.calibration_sequences=1000")
    [(code, output)] = on_ranks(1, said_by, command)
    assert code == 0 and "and the cut would read 48000." in output


@pytest.mark.slow
def test_two_ranks_prune_to_the_same_model(pruned_on_chats, source, mixed, tmp_path):
    on_ranks(2, run_all, tiny("prune", source, mixed, tmp_path, LENGTH, "device_train_microbatch_size=1"))
    assert largest_difference(weights(tmp_path), weights(pruned_on_chats)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["shear", "continue_pretrain"])
def test_the_other_recipes_train_the_same_model_on_one_rank_or_two(recipe, source, mixed, tmp_path):
    for ranks in (1, 2):
        on_ranks(ranks, run_all, tiny(recipe, source, mixed, tmp_path / str(ranks), LENGTH))
    assert largest_difference(weights(tmp_path / "1"), weights(tmp_path / "2")) < 1e-4
    assert list(summary(tmp_path / "2")["models"].popitem()[1]["loss"]) == ["both", "chats", "text"]


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_padding_has_no_part_in_the_cut(family):
    model = tiny_model(family)
    rows = [token_ids(1, length, seed=length)[0] for length in range(12, 60)]
    examples = [(ids, torch.arange(len(ids)) > 5) for ids in rows]
    calibration = Calibration.of_examples(examples)
    assert sorted(int(row.sum()) for batch in calibration.batches for row in batch.present) == list(range(12, 60))
    assert calibration.labelled_tokens == sum(len(ids) - 6 for ids in rows)

    def cut(calibration):
        parts, target = DecoderModules(model), {"num_hidden_layers": 2, "intermediate_size": 24, "hidden_size": 24}
        shapes = shapes_for(parts.architecture, target)
        return (
            one_shot.prune_source(parts, shapes, calibration, METHODS["activation"], True, PruningState())
            .build()
            .state_dict()
        )

    noisy = [batch._replace(ids=batch.ids.where(batch.present > 0, 77)) for batch in calibration.batches]
    assert largest_difference(cut(calibration), cut(Calibration(noisy, shared=False))) < 1e-6


@pytest.mark.slow
def test_distill_takes_a_teacher_of_another_shape_and_a_temperature(source, mixed, tmp_path):
    teacher = save_model(tmp_path / "teacher", "qwen2", seed=1, hidden_size=64)

    def command(folder, temperature):
        settings = [LENGTH, f"distill.teacher={teacher}", f"distill.temperature={temperature}"]
        return tiny("distill", source, mixed, tmp_path / folder, *settings)

    on_ranks(1, run_all, command("cold", 1), command("warm", 3))
    on_ranks(2, run_all, command("warm on two", 3))
    assert largest_difference(weights(tmp_path / "warm"), weights(tmp_path / "warm on two")) < 1e-4
    assert largest_difference(weights(tmp_path / "warm"), weights(tmp_path / "cold")) > 1e-3
    code, output = said_by(command("warm", 2))
    assert code == 2 and "distill.temperature: the run in" in output

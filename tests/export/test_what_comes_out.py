"""The result has all that its source had, and stops where it was trained to."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from composer_ext.models import hub
from tests.support.models import largest_difference, questions, save_model, tiny_model, token_ids, write_records
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, summary, tiny, weights
from tests.support.templates import chat_tokenizer

slow = pytest.mark.slow
TEMPLATE = (
    "{% for turn in messages %}<start>{{ turn.content }}<end>{% endfor %}{{ '<start>' if add_generation_prompt }}"
)


def with_head(source, head):
    stored = load_file(source / "model.safetensors")
    stored["lm_head.weight"] = head(stored["model.embed_tokens.weight"])
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    return stored["lm_head.weight"]


@pytest.mark.parametrize("recipe", ["continue_pretrain", "prune"])
def test_a_head_in_the_files_is_kept_though_the_config_says_tied(recipe, corpus, tmp_path):
    source = save_model(tmp_path / "source")
    head = with_head(source, lambda table: table.flip(0).contiguous())
    settings = ["prune.refit=false"] if recipe == "prune" else []
    on_ranks(1, run_all, tiny(recipe, source, corpus, tmp_path / "run", "max_duration=2ba", *settings))
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "huggingface")
    assert not model.config.tie_word_embeddings and torch.allclose(model.lm_head.weight, head, atol=0.02)


def test_a_copy_of_the_embedding_is_no_head_of_its_own(tmp_path):
    with_head(source := save_model(tmp_path), torch.clone)
    assert hub.read_config(str(source))["tie_word_embeddings"]


def test_the_tokenizers_other_files_come_along_and_agree_with_it(examples, tmp_path):
    source = save_model(tmp_path / "source")
    others = {"tokenizer.model": b"\x0a\xff", "merges.txt": b"a b\n", "preprocessor_config.json": b"{}"}
    for name, contents in {**others, "special_tokens_map.json": b'{"eos_token": "<eos>"}'}.items():
        (source / name).write_bytes(contents)
    settings = ["max_duration=1ba", "tokenizer.kwargs.eos_token='~'", "model.peft_config.r=2"]
    on_ranks(1, run_all, tiny("finetune", source, examples, tmp_path / "run", *settings))
    run_all(["export", str(tmp_path / "run" / "latest-rank0.pt"), str(tmp_path / "out")])
    for folder in (tmp_path / "run" / "huggingface", tmp_path / "run" / "adapter", tmp_path / "out"):
        assert {name: (folder / name).read_bytes() for name in others} == others
        assert json.loads((folder / "special_tokens_map.json").read_bytes())["eos_token"] == "~"


def base_model(folder, family, tied):
    """Its chat tokens have rows of zeros, as in many base models."""
    model, tokenizer = tiny_model(family, tie_word_embeddings=tied), chat_tokenizer(TEMPLATE)
    with torch.no_grad():
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight[tokenizer.convert_tokens_to_ids(["<start>", "<end>"])] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "tied"),
    [("llama", False), pytest.param("llama", True, marks=slow), pytest.param("gemma2", True, marks=slow)],
)
def test_lora_teaches_a_base_model_to_stop(family, tied, tmp_path):
    source, run = base_model(tmp_path / "source", family, tied), tmp_path / "run"
    data = write_records(tmp_path / "a.jsonl", [{**record, "response": "the cat"} for record in questions(100)])
    settings = ["model.peft_config.r=4", "optimizer.lr=2e-2", "max_duration=30ba", "save_interval=30ba"]
    on_ranks(1, run_all, tiny("finetune", source, data, run, *settings))

    model, tokenizer = (kind.from_pretrained(run / "huggingface") for kind in (AutoModelForCausalLM, AutoTokenizer))
    answered = tokenizer("<start>3 + 4<end><start>the cat", return_tensors="pt")
    rest = model.generate(**answered, max_new_tokens=8, pad_token_id=0)[0, answered["input_ids"].shape[1] :]
    assert tokenizer.decode(rest) == "<end>"
    table, before = (
        each["model.embed_tokens.weight"] for each in (weights(run), load_file(source / "model.safetensors"))
    )
    assert (table != before).any(1).nonzero()[:, 0].tolist() == summary(run)["token_rows"]
    ids = token_ids() % 20
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source), run / "adapter")
    torch.testing.assert_close(adapted(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize("recipe", ["finetune", "dpo"])
def test_the_rows_train_alike_sharded_offloaded_and_resumed(recipe, tmp_path):
    source = base_model(tmp_path / "source", "llama", tied=False)
    pairs = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "my owl"} for row in questions(100)]
    data = write_records(tmp_path / "a.jsonl", pairs)

    def command(name, *settings):
        return tiny(recipe, source, data, tmp_path / name, "model.peft_config.r=2", "scheduler=null", *settings)

    first_half = [command("offloaded", "max_duration=3ba")] * (recipe == "finetune")
    on_ranks(1, run_all, command("plain"), *first_half, command("offloaded", "memory.offload_weights=true"))
    on_ranks(2, run_all, command("sharded", "fsdp_config.sharding_strategy=FULL_SHARD"))
    assert weights(tmp_path / "plain")["lm_head.weight"][summary(tmp_path / "plain")["token_rows"]].all()
    for name in ("offloaded", "sharded"):
        assert largest_difference(weights(tmp_path / name), weights(tmp_path / "plain")) < 1e-5

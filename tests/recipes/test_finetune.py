"""Fine-tuning runs."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from composer_ext.models import lora
from composer_ext.tensors.streaming import LazyTensor
from tests.support.data import first_domain
from tests.support.models import largest_difference, save_model, token_ids
from tests.support.ranks import on_ranks
from tests.support.recipes import assert_trained, run_all, said_by, summary, tiny, weights

SHARD, PACK = "fsdp_config.sharding_strategy=FULL_SHARD", "finetune.packing=true"
FALCON = {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False}


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (1, [[PACK], ["device_train_microbatch_size=3"]]),
        pytest.param(3, [[SHARD], [PACK, "device_train_microbatch_size=1"]], marks=pytest.mark.slow),
    ],
)
def test_the_layout_and_the_ranks_do_not_change_the_weights(ranks, layouts, source, examples, tmp_path):
    def command(name, *layout):
        return tiny("finetune", source, examples, tmp_path / str(name), "global_train_batch_size=7", *layout)

    on_ranks(1, run_all, command("plain"))
    assert_trained(tmp_path / "plain", start=source)
    assert summary(tmp_path / "plain")["examples"] == {"read": 100, "truncated": 0, "dropped": 0}
    on_ranks(ranks, run_all, *(command(number, *layout) for number, layout in enumerate(layouts)))
    for number, layout in enumerate(layouts):
        assert largest_difference(weights(tmp_path / str(number)), weights(tmp_path / "plain")) < 1e-5, layout


@pytest.mark.parametrize(("family", "changes"), [("falcon", FALCON), ("phi", {}), ("gpt2", {})])
def test_any_family_learns_and_stock_transformers_gives_the_reported_loss(family, changes, examples, tmp_path):
    source = save_model(tmp_path / "source", family, **changes)
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(source)
    (source / "chat_template.jinja").unlink(missing_ok=True)
    lean = ["memory.offload=disk", "memory.activation_checkpointing=true", "max_seq_len=60"]
    on_ranks(1, run_all, tiny("finetune", source, examples, tmp_path / "run", *lean))

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "huggingface")
    assert model.config._attn_implementation == "sdpa"
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run" / "huggingface")
    assert (
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False, add_generation_prompt=True)
        == "### User:\nHi\n\n### Assistant:\n"
    )
    held_out = first_domain(examples, tokenizer, 60, 17, "chats").held_out
    total = tokens = 0
    for example in (held_out[index] for index in range(5)):
        ids, count = torch.from_numpy(example.ids)[None], int(example.is_answer.sum())
        total += count * model(ids, labels=ids.where(torch.from_numpy(example.is_answer), -100)).loss.item()
        tokens += count
    start, trained = (model["loss"]["sums"] for model in summary(tmp_path / "run")["models"].values())
    assert trained == pytest.approx(total / tokens, abs=1e-4) and trained < start


@pytest.mark.parametrize(("family", "changes"), [("falcon", FALCON), ("mistral", {})])
def test_a_model_that_cannot_be_packed_is_refused(family, changes, examples, tmp_path):
    source = save_model(tmp_path / "source", family, **changes)
    [(code, output)] = on_ranks(1, said_by, tiny("finetune", source, examples, tmp_path / "run", PACK))
    assert code == 2 and "finetune.packing: this model cannot be packed" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", "{r: 4}"),
        ("gpt2", "{r: 4, use_rslora: true, target_modules: [c_attn]}"),
    ],
)
def test_lora_exports_an_adapter_and_a_merged_model_that_agree(family, settings, examples, tmp_path):
    source = save_model(tmp_path / "source", family, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    one, two = (
        tiny("finetune", source, examples, tmp_path / name, f"model.peft_config={settings}", "scheduler=null")
        for name in ("one", "two")
    )
    on_ranks(
        1,
        run_all,
        [*one, "max_duration=3ba"],
        [*one, "memory.offload=disk"],
        ["export", str(tmp_path / "one"), str(tmp_path / "out"), "--adapter"],
    )
    on_ranks(2, run_all, [*two, SHARD, "memory.activation_checkpointing=true"])
    assert largest_difference(weights(tmp_path / "one"), weights(tmp_path / "two")) < 1e-5

    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "one" / "huggingface")(token_ids()).logits
    assert not torch.allclose(AutoModelForCausalLM.from_pretrained(source)(token_ids()).logits, merged, atol=1e-2)
    for folder in (tmp_path / "one" / "adapter", tmp_path / "two" / "adapter", tmp_path / "out"):
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(adapted(token_ids()).logits, merged, atol=1e-4, rtol=0)


def test_a_merge_into_bfloat16_keeps_a_small_change_on_average():
    given = {
        "base_layer": torch.ones(300, 300).bfloat16(),
        "lora_A.default": torch.ones(1, 300),
        "lora_B.default": torch.ones(300, 1),
    }
    lazy = {
        f"q.{name}.weight": LazyTensor.of(weight.flatten())._replace(shape=weight.shape)
        for name, weight in given.items()
    }
    merged = lora.merged_weights(lazy, {"r": 1, "lora_alpha": 1e-3, "use_rslora": False, "fan_in_fan_out": False})
    assert merged["q.weight"].produce().double().mean() == pytest.approx(1.001, abs=5e-5)


def test_a_tokenizer_that_outgrew_the_model_is_refused(examples, tmp_path):
    [(code, output)] = on_ranks(
        1, said_by, tiny("finetune", save_model(tmp_path / "a", vocab_size=200), examples, tmp_path / "run")
    )
    assert code == 2 and "tokenizer.name: it has 300 tokens" in output


@pytest.mark.parametrize("recipe", ["continue_pretrain", "distill"])
def test_lora_trains_the_same_under_a_recipes_own_fsdp_config(recipe, source, corpus, tmp_path):
    settings = ["model.peft_config.r=2", "optimizer.lr=1e-2"]
    if recipe == "distill":
        settings += [f"distill.teacher={source}", "distill.weight=0.5"]
    wrapped = tiny(recipe, source, corpus, tmp_path / "wrapped", *settings)
    plain = tiny(recipe, source, corpus, tmp_path / "plain", *settings, "fsdp_config=null")
    on_ranks(1, run_all, wrapped, plain)
    assert_trained(tmp_path / "wrapped", source)
    assert largest_difference(weights(tmp_path / "wrapped"), weights(tmp_path / "plain")) < 1e-5

"""QLoRA: adapters train on a base in 4 bits, and are merged into the base as it was."""

import math
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from composer_ext import stack
from composer_ext.memory import four_bits
from composer_ext.report.history import read_lines
from tests.support.models import largest_difference, questions, save_model, tiny_model, token_ids, write_records
from tests.support.ranks import on_ranks
from tests.support.recipes import assert_trained, loaded_batches, run_all, said_by, summary, tiny, weights

pytestmark = pytest.mark.skipif(not stack.has("bitsandbytes"), reason="bitsandbytes is not installed")
QLORA = ["model.peft_config.r=2", "model.load_in_4bit=true", "optimizer.lr=1e-2", "scheduler=null"]


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_the_model_computes_with_what_bitsandbytes_makes_of_its_weights(family):
    stack.import_bitsandbytes()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model, rounded = (tiny_model(family).eval().requires_grad_(False) for _ in range(2))
    four_bits.hold(model, torch.device("cpu"), torch.float32, torch.float32)
    kept = dict(model.named_parameters())
    for name, weight in rounded.named_parameters():
        if name not in kept and (".layers." in name or ".h." in name):
            weight.copy_(dequantize_4bit(*quantize_4bit(weight, compress_statistics=True, quant_type="nf4")))
    assert torch.equal(model(token_ids()).logits, rounded(token_ids()).logits)
    assert all(weight.ndim == 1 or ".gate." in name for name, weight in kept.items())


def test_the_export_is_the_unquantised_base_with_the_adapter_and_is_what_was_measured(examples, tmp_path):
    source, run = save_model(tmp_path / "source"), tmp_path / "run"
    on_ranks(1, run_all, tiny("finetune", source, examples, run, *QLORA))
    assert_trained(run, start=source)
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source), run / "adapter")
    merged = AutoModelForCausalLM.from_pretrained(run / "huggingface")
    torch.testing.assert_close(adapted(token_ids()).logits, merged(token_ids()).logits, atol=1e-4, rtol=0)

    for row, model in (("start", source), ("trained", run / "huggingface")):
        plain = tiny("finetune", model, examples, tmp_path / row, "max_duration=1ba")
        on_ranks(1, run_all, plain)
        measured, reported = summary(tmp_path / row)["models"]["start"], summary(run)["models"][row]
        assert reported["parameters"] == measured["parameters"]
        assert reported["loss"] == pytest.approx(measured["loss"], abs=1e-5)

    checkpoint = str(run / "latest-rank0.pt")
    assert said_by(["export", checkpoint, str(tmp_path / "huggingface")])[0] == 0
    assert largest_difference(weights(tmp_path), weights(run)) == 0
    shutil.rmtree(source)
    save_model(source, seed=1)
    code, output = said_by(["export", checkpoint, str(tmp_path / "other")])
    assert code != 0 and "is not the model that it was trained on" in output
    assert said_by(["export", str(run), str(tmp_path / "other")])[0] == 0


@pytest.mark.slow
@pytest.mark.each_stack
def test_two_sharded_ranks_resume_to_the_weights_of_one(source, corpus, tmp_path):
    def command(name, *settings):
        return tiny("continue_pretrain", source, corpus, tmp_path / name, *QLORA, *settings)

    on_ranks(1, run_all, command("whole", "fsdp_config=null"), command("parts", "max_duration=2ba"))
    on_ranks(2, run_all, command("parts"))
    assert loaded_batches(tmp_path / "parts") == [2]
    assert largest_difference(weights(tmp_path / "parts"), weights(tmp_path / "whole")) < 1e-4


@pytest.mark.slow
def test_dpo_scores_its_reference_in_4_bits_too(source, tmp_path):
    pairs = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "owl"} for row in questions(40)]
    data = write_records(tmp_path / "pairs.jsonl", pairs)
    on_ranks(1, run_all, tiny("dpo", source, data, tmp_path / "run", *QLORA))
    rows = read_lines(tmp_path / "run" / "metrics.jsonl")
    assert next(row["loss/train/total"] for row in rows if "loss/train/total" in row) == pytest.approx(
        math.log(2), 1e-4
    )


@pytest.mark.parametrize("settings", [QLORA[1:], [*QLORA, "memory.offload_weights=true"]])
def test_it_needs_adapters_and_no_offloaded_weights(settings, source, examples, tmp_path):
    code, output = said_by(tiny("finetune", source, examples, tmp_path, *settings))
    assert code == 2 and "model.load_in_4bit" in output

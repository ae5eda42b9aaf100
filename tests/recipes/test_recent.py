"""Recent families go through whole runs, and come out as the class that went in."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from composer_ext import stack
from composer_ext.models import hub, wrappers
from tests.support.models import largest_difference, save_model, token_ids
from tests.support.ranks import on_ranks
from tests.support.recent import NAMES, WRAPPERS, recent_model, save_recent, stock_model
from tests.support.recipes import assert_trained, run_all, said_by, summary, tiny, weights

pytestmark = pytest.mark.skipif(not stack.IS_CURRENT, reason="these families need transformers 5")
slow = pytest.mark.slow
SHARD = "fsdp_config.sharding_strategy=FULL_SHARD"
SHORT = ["max_duration=3ba", "eval_sequences=2", "optimizer.eps=1e-6", "scheduler=null"]


def assert_like_its_source(folder, source):
    model, original = stock_model(folder), stock_model(source)
    assert type(model) is type(original)
    towers = wrappers.tower_weights(original)
    assert not towers or largest_difference(wrappers.tower_weights(model), towers) == 0
    return model


@slow
@pytest.mark.parametrize("name", NAMES)
def test_it_fine_tunes_and_prunes_alike_on_one_rank_and_two(name, corpus, examples, tmp_path):
    source = save_recent(tmp_path / "source", name)

    def commands(ranks, *settings):
        pruning = [
            "prune.target=null",
            "prune.target.parameters=80%",
            "distill.weight=0.5",
            "prune.calibration_sequences=32",
            "prune.search.multiple_of=8",
        ]
        return (
            tiny("finetune", source, examples, tmp_path / f"tuned{ranks}", *SHORT, *settings),
            tiny("prune", source, corpus, tmp_path / f"pruned{ranks}", *SHORT, *pruning, *settings),
        )

    on_ranks(1, run_all, *commands(1, "memory.offload_weights=true"))
    on_ranks(2, run_all, *commands(2, SHARD))
    assert_trained(tmp_path / "tuned1", start=source)
    for run in ("tuned", "pruned"):
        assert largest_difference(weights(tmp_path / f"{run}1"), weights(tmp_path / f"{run}2")) < 2e-4, run
        assert_like_its_source(tmp_path / f"{run}2" / "huggingface", source)
        assert "rough guess" not in (tmp_path / f"{run}1" / "events.jsonl").read_text()
    whole, cut = (summary(tmp_path / "pruned2")["models"][row] for row in ("source", "cut"))
    size = "language_parameters" if name in WRAPPERS else "parameters"
    assert 0.72 < cut[size] / whole[size] <= 0.8 and len(cut["answers"]) == 4


@pytest.mark.parametrize("name", ["gemma3", *(pytest.param(name, marks=slow) for name in ("gemma4", "qwen3_5"))])
def test_lora_adapts_only_the_language_model_of_a_wrapper(name, examples, tmp_path):
    source = save_recent(tmp_path / "source", name)
    (source / "processor_config.json").write_text("{}")
    command = tiny("finetune", source, examples, run := tmp_path / "run", *SHORT, "model.peft_config.r=2")
    [(code, output)] = on_ranks(1, said_by, command)
    assert code == 0 and "language model" in output, output
    merged = assert_like_its_source(run / "huggingface", source)
    adapted = peft.PeftModel.from_pretrained(stock_model(source), run / "adapter")
    torch.testing.assert_close(
        adapted(input_ids=token_ids()).logits, merged(input_ids=token_ids()).logits, atol=1e-4, rtol=0
    )
    assert (run / "huggingface" / "processor_config.json").exists()


@slow
@pytest.mark.parametrize(
    ("recipe", "name"),
    [("shear", "deepseek_v3"), ("shear", "gemma4"), ("shear", "gpt_oss"), ("spin", "qwen3_5"), ("distill", "mistral3")],
)
def test_other_recipes_give_back_the_class(recipe, name, corpus, examples, tmp_path):
    source = save_recent(tmp_path / "source", name)
    depth = hub.load_config(source).get_text_config().num_hidden_layers
    own = {
        "shear": ["prune.target=null", f"prune.target={{intermediate_size: 24, num_hidden_layers: {depth - 1}}}"],
        "spin": ["spin.rounds=1"],
        "distill": [f"distill.teacher={source}", "distill.weight=0.5"],
    }
    on_ranks(
        1,
        run_all,
        tiny(recipe, source, examples if recipe == "spin" else corpus, tmp_path / "run", *SHORT, *own[recipe]),
    )
    assert_like_its_source(tmp_path / "run" / "huggingface", source)


def test_layers_that_predict_further_tokens_are_said_to_go(tmp_path, caplog):
    recent_model("glm4_moe", num_nextn_predict_layers=1).save_pretrained(tmp_path)
    assert hub.load_model(tmp_path).config.num_nextn_predict_layers == 0 and "predict further tokens" in caplog.text


def with_quantization(source, settings, change):
    stored = load_file(source / "model.safetensors")
    save_file(
        {new: each.contiguous() for name, weight in stored.items() for new, each in change(name, weight).items()},
        source / "model.safetensors",
        {"format": "pt"},
    )
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))


def test_fp8_is_dequantised_by_its_scales(corpus, tmp_path):
    source, expected = save_model(tmp_path / "source"), {}

    def in_fp8(name, weight):
        if "_proj." not in name:
            return {name: weight.bfloat16()}
        scales = 2.0 ** torch.randint(-10, -7, (len(weight) // 16, weight.shape[1] // 16))
        spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        expected[name] = codes.float() * spread
        return {name: codes, f"{name}_scale_inv": scales}

    with_quantization(
        source, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}, in_fp8
    )
    on_ranks(
        1,
        run_all,
        tiny("continue_pretrain", source, corpus, tmp_path / "run", "optimizer.lr=1e-30", "max_duration=1ba"),
    )
    result = stock_model(tmp_path / "run" / "huggingface")
    assert largest_difference({name: result.get_parameter(name) for name in expected}, expected) < 1e-20
    assert not hasattr(result.config, "quantization_config")


def test_mxfp4_is_dequantised_by_its_scales(corpus, tmp_path):
    source, expected = save_recent(tmp_path / "source", "gpt_oss"), {}
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def in_mxfp4(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: weight.bfloat16()}
        codes = torch.randint(16, weight.mT.shape)
        expected[name] = (torch.cat([values, -values])[codes] / 32).mT
        blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)[:, :, None]
        return {f"{name}_blocks": blocks, f"{name}_scales": torch.full(blocks.shape[:3], 122, dtype=torch.uint8)}

    with_quantization(source, {"quant_method": "mxfp4"}, in_mxfp4)
    settings = ["prune.target=null", "prune.target.num_hidden_layers=2", "prune.method=magnitude", "max_duration=0ba"]
    on_ranks(1, run_all, tiny("prune", source, corpus, tmp_path / "run", *settings))
    result, kept = stock_model(tmp_path / "run" / "huggingface"), summary(tmp_path / "run")["kept"]["layers"]
    assert torch.equal(
        result.model.layers[1].mlp.experts.down_proj, expected[f"model.layers.{kept[1]}.mlp.experts.down_proj"]
    )


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_any_other_quantised_source_is_refused_by_name(method, corpus, tmp_path):
    with_quantization(source := save_model(tmp_path / "source"), {"quant_method": method}, lambda *pair: dict([pair]))
    code, output = said_by(["check", *tiny("continue_pretrain", source, corpus, tmp_path / "run")[1:]])
    assert code == 2 and f"is quantised with {method}" in output

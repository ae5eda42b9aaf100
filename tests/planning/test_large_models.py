"""The plans of real shapes, from their configs alone."""

import json
from unittest.mock import patch

import pytest

from composer_ext import recipes, stack
from composer_ext.config.load import load
from composer_ext.planning.budget import choose_plan
from composer_ext.planning.plan import Limits
from tests.support.recipes import said_by

WEIGHTS = "memory.offload_weights=true"
LLAMAS = {
    "7b": (4096, 32, 32, 32, 11008, 32000),
    "8b": (4096, 32, 32, 8, 14336, 128256),
    "70b": (8192, 80, 64, 8, 28672, 128256),
}


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    """Only their configs."""
    keys = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size vocab_size".split()
    folders = {name: tmp_path_factory.mktemp(name) for name in LLAMAS}
    for name, folder in folders.items():
        config = {"model_type": "llama", "torch_dtype": "bfloat16", "max_position_embeddings": 4096}
        (folder / "config.json").write_text(json.dumps(config | dict(zip(keys, LLAMAS[name], strict=True))))
    return folders


def plan(recipe, model, *settings, card="24GiB"):
    limits = [f"--device-memory={card}", "--host-memory=64GiB", "--json"]
    code, output = said_by(["plan", recipe, f"model.pretrained_model_name_or_path={model}", *settings, *limits])
    assert code == 0, output
    return json.loads(output[output.index("{") :])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["distil", "shear", "cut"])
def test_the_plan_fits_large_models_on_one_card(case, llamas, corpus):
    references = f"mixture.reference_models=[{llamas['7b']},{llamas['8b']},{llamas['70b']}]"
    arguments = {
        "distil": [
            "prune",
            llamas["8b"],
            "prune.target.parameters=4B",
            "max_seq_len=2048",
            "global_train_batch_size=16",
        ],
        "shear": ["sheared_llama_1.3b", llamas["7b"], f"data_local={corpus}", "mixture.proportions=equal", references],
        "cut": ["prune", llamas["70b"], "max_duration=0ba", "max_seq_len=2048"],
    }[case]
    found = plan(*arguments)
    assert not found["as_written"]["fits"] and found["choice"]["fits"], found["advice"]
    assert plan(*arguments, *found["choice"]["overrides"])["as_written"]["fits"]
    if case == "distil":
        assert found["choice"]["seconds_a_step"] <= 45
        assert not any("offload" in each for each in plan(*arguments, card="80GiB")["choice"]["overrides"])
    else:
        assert WEIGHTS in found["choice"]["overrides"]
    if case == "shear":
        assert found["as_written"]["device"]["phases"]["measuring"] > 140e9


@pytest.mark.slow
def test_the_plan_takes_4_bits_only_where_that_is_much_faster_and_never_takes_adapters(llamas):
    lora = ["finetune", llamas["8b"], "model.peft_config.r=16", "max_seq_len=512", "global_train_batch_size=2"]
    small, large = plan(*lora, card="10GiB"), plan(*lora, card="80GiB")
    assert "model.load_in_4bit=true" in small["choice"]["overrides"] and "4 bits" in small["advice"]
    assert large["as_written"]["fits"]
    full = plan("finetune", llamas["8b"], "max_seq_len=512", card="10GiB")["choice"]["overrides"]
    assert not any("peft" in each or "4bit" in each for each in full)


@pytest.mark.slow
def test_a_run_takes_the_plans_choice_of_a_stored_teacher(llamas, tmp_path):
    settings = [f"model.pretrained_model_name_or_path={llamas['7b']}", f"distill.teacher={llamas['7b']}"]
    job = recipes.check(
        load("distill", [*settings, "memory.budget=24GiB", "model.peft_config.r=2", "max_duration=10min"]), 1
    )
    with patch.object(Limits, "here", return_value=Limits(host=64 << 30, device=16 << 30)):
        chosen = choose_plan(job, "amp_bf16", tmp_path, resumed=False, earlier={}).overrides
        resumed = choose_plan(job, "amp_bf16", tmp_path, True, {key: str(value) for key, value in chosen.items()})
    assert chosen["distill.precompute"] and resumed.overrides.keys() == chosen.keys()


def test_the_plan_is_for_the_lengths_that_the_chats_have(source, examples):
    def activations(*data):
        found = plan("finetune", source, "max_seq_len=64", "device_train_microbatch_size=2", *data)
        return found["as_written"]["device"]["phases"]["training"]

    assert (
        activations(f"data_local={examples}", "max_seq_len=63") == activations(f"data_local={examples}") < activations()
    )


@pytest.mark.slow
def test_when_a_cut_is_what_overflows_the_advice_names_a_setting_that_works(llamas):
    arguments = ["prune", llamas["8b"], "prune.target.intermediate_size=12288", "distill=null", "max_duration=0ba"]
    advice = plan(*arguments, card="4GiB")["advice"]
    assert "while cutting" in advice and "teacher" not in advice and "prune.refit=false" in advice
    assert plan(*arguments, "prune.refit=false", card="4GiB")["choice"]["fits"]


QWEN = {
    **{"model_type": "qwen3_5_text", "hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 12288},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 248320},
}
GEMMA = {
    **{"model_type": "gemma3_text", "hidden_size": 3840, "num_hidden_layers": 48, "intermediate_size": 15360},
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024},
}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
# By name: the published sizes, and the billions of parameters in the language model.
RECENT = {
    "Qwen3.5-9B": ({"model_type": "qwen3_5", "text_config": QWEN, "vision_config": {"out_hidden_size": 4096}}, 8.95),
    "Gemma 3 12B": (
        {
            "model_type": "gemma3",
            "text_config": GEMMA,
            "vision_config": {**SIGLIP, "image_size": 896, "patch_size": 14, "vision_use_head": False},
        },
        11.77,
    ),
    "gpt-oss-20b": (
        {
            "model_type": "gpt_oss",
            "num_hidden_layers": 24,
            "num_local_experts": 32,
            "quantization_config": {"quant_method": "mxfp4"},
        },
        20.91,
    ),
}


@pytest.mark.slow
@pytest.mark.skipif(not stack.IS_CURRENT, reason="these families need transformers 5")
@pytest.mark.parametrize(("config", "billions"), RECENT.values(), ids=RECENT)
def test_recent_models_are_checked_and_fitted_to_one_card(config, billions, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**config, "dtype": "bfloat16"}))
    code, output = said_by(["check", "prune", f"model.pretrained_model_name_or_path={tmp_path}", "--json"])
    source, *targets = json.loads(output[output.index("{") :])["shapes"]
    assert code == 0 and source["parameters"] / 1e9 == pytest.approx(billions, abs=0.01)
    assert all(0.62 < target["parameters"] / source["parameters"] <= 0.68 for target in targets)
    assert plan("finetune", tmp_path, "max_seq_len=128", "model.peft_config.r=16")["choice"]["fits"]
    assert plan("prune", tmp_path, "max_seq_len=128")["choice"]["fits"]


def test_experts_that_are_restacked_count_on_the_host(tmp_path):
    config = {"model_type": "mixtral", "torch_dtype": "bfloat16", "num_hidden_layers": 2, "vocab_size": 32000}
    config |= {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_local_experts": 8}
    config |= {"num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = plan("prune", tmp_path, "prune.target.num_experts=4", "max_duration=0ba", "memory.offload_weights=true")
    assert found["as_written"]["host"]["items"]["source"] == stack.IS_CURRENT * 2 * 2 * 8 * 3 * 4096 * 14336

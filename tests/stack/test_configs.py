"""Configs and tokenizers as transformers 5 writes them, on whichever stack runs the tests."""

import json
import sys
from unittest.mock import patch

import pytest
import torch
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from composer_ext import prune, stack
from composer_ext.cli import main
from composer_ext.errors import ConfigError
from composer_ext.models import hub
from composer_ext.models.architecture import Architecture
from composer_ext.pruning.target import shapes_for
from composer_ext.stack import configs, tokenizers
from tests.support.models import documents, largest_difference, save_model, tiny_model, tiny_tokenizer, token_ids
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, said_by, summary, tiny, weights

SMOL = {"hidden_size": 576, "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
SMOL.update(model_type="llama", intermediate_size=1536, vocab_size=49152, tie_word_embeddings=True)


def edit(path, remove=(), **changes):
    contents = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps({**contents, **changes}))


def as_version_5_writes_it(folder):
    save_model(folder)
    rope = {"rope_type": "default", "rope_theta": 5000.0}
    old = ("rope_theta", "rope_scaling", "torch_dtype")
    edit(folder / "config.json", old, rope_parameters=rope, dtype="float32", transformers_version="5.17.0")
    new = {"backend": "tokenizers", "tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<eos>"]}
    edit(folder / "tokenizer_config.json", ("added_tokens_decoder",), **new)
    return folder


def test_a_model_from_version_5_trains_as_it_is_meant_and_is_exported_for_both(pruned, corpus, tmp_path):
    on_ranks(1, run_all, tiny("prune", as_version_5_writes_it(tmp_path / "source"), corpus, tmp_path / "run"))
    assert largest_difference(weights(tmp_path / "run"), weights(pruned)) < 1e-5
    for model in (tmp_path / "run" / "cut", tmp_path / "run" / "huggingface"):
        config, tokenizer = (
            json.loads((model / name).read_text()) for name in ("config.json", "tokenizer_config.json")
        )
        assert config["rope_theta"] == 5000 and config["torch_dtype"] == "float32" and "rope_parameters" not in config
        assert tokenizer["tokenizer_class"].startswith("PreTrainedTokenizer")
        assert list(AutoTokenizer.from_pretrained(model)("a")) == ["input_ids", "attention_mask"]


def test_what_version_4_saved_of_such_a_model_keeps_the_base_that_it_trained_with(tmp_path):
    edit(as_version_5_writes_it(tmp_path) / "config.json", rope_theta=10_000.0, transformers_version="4.51.3")
    assert configs.as_dict(hub.load_config(tmp_path))["rope_theta"] == 10_000


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"model_type": "llama", "rope_parameters": {"rope_type": "proportional"}}, "rope_parameters"),
        ({"model_type": "llama", "rope_parameters": {"full_attention": {"rope_theta": 1}}}, "rope_parameters"),
        ({"model_type": "gemma2", "layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1, "num_hidden_layers": 2},
            "window in only some layers",
        ),
        ({"model_type": "gemma", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "of_next_year", "transformers_version": "9.0.0"}, "model_type, of_next_year,"),
    ],
)
def test_what_version_4_cannot_compute_is_refused_by_name(config, key):
    with (
        patch.object(stack, "IS_CURRENT", False),
        pytest.raises(ConfigError, match=f"has a {key} that .*\nUse the current stack"),
    ):
        configs.as_meant(config, "name", "key")


@torch.no_grad()
def test_a_qwens_window_that_is_turned_off_does_not_slide(tmp_path):
    tiny_model("qwen2", sliding_window=None).save_pretrained(tmp_path)
    expected = hub.load_model(tmp_path)(token_ids()).logits
    edit(tmp_path / "config.json", sliding_window=4, use_sliding_window=False, layer_types=None)
    assert torch.equal(hub.load_model(tmp_path)(token_ids()).logits, expected)


@torch.no_grad()
def test_gemma_2s_attention_is_capped(tmp_path):
    tiny_model("gemma2", attn_logit_softcapping=0.1).save_pretrained(tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")(token_ids()).logits
    assert torch.equal(hub.load_model(tmp_path)(token_ids()).logits, expected)
    with pytest.raises(ConfigError, match="model.attn_implementation: sdpa cannot cap"):
        hub.load_model(tmp_path, attn_implementation="sdpa")


def test_a_kept_layer_keeps_its_entry_in_every_list():
    kinds = ["full_attention", "sliding_attention", "sliding_attention"]
    model = tiny_model("qwen3", use_sliding_window=True, sliding_window=4, max_window_layers=1, layer_types=kinds)
    model.config.update({"no_rope_layers": [0, 1, 2], "eos_token_id": [7, 8, 9], "mlp_only_layers": [2]})
    kept = hub.with_layers(model.config, [0, 2])
    assert (kept.layer_types, kept.no_rope_layers, kept.mlp_only_layers) == (kinds[::2], [0, 2], [1])
    assert kept.eos_token_id == [7, 8, 9]


@torch.no_grad()
def test_a_model_with_layer_types_loads_after_a_depth_cut(tmp_path):
    smaller = prune(tiny_model("qwen3", layer_types=["full_attention"] * 3), {"num_hidden_layers": 2}, token_ids())
    smaller.save_pretrained(tmp_path)
    assert len(json.loads((tmp_path / "config.json").read_text())["layer_types"]) == 2
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(token_ids()).logits, smaller(token_ids()).logits)


@pytest.mark.parametrize("millions", range(30, 135, 10))
def test_the_search_offers_only_llamas_that_version_5_loads(millions):
    shapes = shapes_for(Architecture.of(SMOL), {"parameters": f"{millions}M"})
    assert shapes and all(shape.hidden_size % shape.num_attention_heads == 0 for shape in shapes)


def test_an_explicit_shape_that_version_5_refuses_runs_after_a_warning(source, corpus, tmp_path):
    [(code, output)] = on_ranks(
        1, said_by, tiny("prune", source, corpus, tmp_path, "prune.target.num_attention_heads=6")
    )
    assert code == 0 and summary(tmp_path)["shape"]["num_attention_heads"] == 6
    assert "The nearest that is served: prune.target.num_attention_heads=4, or prune.target.hidden_size=30." in output
    assert hub.load_model(tmp_path / "huggingface").config.num_attention_heads == 6


def without_foundry(*commands):
    assert "llmfoundry" not in sys.modules
    sys.modules["llmfoundry"] = None
    return [said_by(command) for command in commands]


@pytest.mark.parametrize(
    "recipe",
    [
        "prune",
        "finetune",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("shear", "continue_pretrain", "spin")),
    ],
)
def test_bundled_recipes_and_composers_components_need_no_llm_foundry(recipe, source, corpus, examples, tmp_path):
    data = examples if recipe in ("finetune", "spin") else corpus
    parts = [
        "optimizer.name=decoupled_adamw",
        "optimizer.disable_grad=norm",
        "callbacks.lr_monitor={}",
        "max_duration=1ba",
    ]
    [[(code, output)]] = on_ranks(1, without_foundry, tiny(recipe, source, data, tmp_path, *parts))
    assert code == 0, output


@pytest.mark.parametrize(
    "override",
    [
        "optimizer.name=decoupled_lionw",
        "callbacks.scheduled_gc={}",
        "icl_tasks=[{label: a}]",
        "eval_loader={name: text}",
    ],
)
def test_what_needs_llm_foundry_says_so_where_it_is_absent(override, source, corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "llmfoundry", None)
    assert main(tiny("prune", source, corpus, tmp_path / "run", override)) == 2
    error = capsys.readouterr().err
    assert error.startswith(f"{override.partition('=')[0]}: ") and "is not installed: llm-foundry." in error
    assert not (tmp_path / "run").exists()


def test_a_config_can_be_overridden_and_weights_drawn_without_llm_foundry(source, corpus, tmp_path):
    def command(name, *overrides):
        return tiny("continue_pretrain", source, corpus, tmp_path / name, "max_duration=1ba", *overrides)

    drawn = command("drawn", "model.pretrained=false", "model.config_overrides={num_hidden_layers: 1}")
    based, misspelt = (command(key, f"model.config_overrides.{key}=50.0") for key in ("rope_theta", "rope_thetta"))
    [results] = on_ranks(1, without_foundry, drawn, based, misspelt)
    assert [code for code, _ in results] == [0, 0, 2] and "Did you mean rope_theta?" in results[2][1]
    assert summary(tmp_path / "drawn")["models"]["trained"]["parameters"] < 25_000
    assert json.loads((tmp_path / "rope_theta" / "huggingface" / "config.json").read_text())["rope_theta"] == 50


@pytest.mark.skipif(not stack.IS_CURRENT, reason="only transformers 5 needs the patch")
def test_version_5_still_refuses_such_a_llama():
    with pytest.raises(Exception, match="not a multiple"):
        tiny_model(num_attention_heads=6)


def test_a_tokenizers_class_does_not_overrule_its_file(tmp_path):
    """SmolLM2 names GPT-2's class, and splits digits. Stock transformers 5 would not."""
    tokenizer = tiny_tokenizer()
    rules = tokenizer.backend_tokenizer
    rules.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), rules.pre_tokenizer])
    tokenizer.save_pretrained(tmp_path / "source")
    edit(
        tmp_path / "source" / "tokenizer_config.json",
        ["backend"],
        tokenizer_class="GPT2Tokenizer",
        unk_token="<eos>",
        bos_token="<eos>",
    )
    text = " ".join(documents("sums", 5))
    loaded = tokenizers.load(str(tmp_path / "source"))
    tokenizers.save(loaded, tmp_path / "export")
    assert (
        json.loads((tmp_path / "export" / "tokenizer_config.json").read_text())["tokenizer_class"]
        == "PreTrainedTokenizerFast"
    )
    for result in (loaded, AutoTokenizer.from_pretrained(tmp_path / "export")):
        assert result(text)["input_ids"] == rules.encode(text).ids != tiny_tokenizer()(text)["input_ids"]

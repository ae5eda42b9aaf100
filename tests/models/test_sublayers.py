"""A hybrid, a shared expert and a wrapped language model each need only an entry."""

from dataclasses import replace

import pytest
import torch
import transformers

from composer_ext import prune
from composer_ext.models.decoder import DecoderModules
from composer_ext.models.families import FAMILIES, MLP, Attention, Family, Uncut
from composer_ext.pruning.cut import cut
from composer_ext.pruning.methods import gating
from composer_ext.pruning.selection import Units, select
from composer_ext.pruning.target import shapes_for
from tests.support.models import SIZES, token_ids

GROUPED = {**SIZES, "num_attention_heads": 4, "num_key_value_heads": 2}
SHARED_EXPERT = Uncut(
    path="shared_mlp",
    inputs=("input_linear",),
    output="output_linear",
    norm="post_attention_layernorm",
    parallel=True,
    parameters=lambda config: 3 * config["hidden_size"] * config["shared_intermediate_size"],
)
CONVOLUTION = Uncut(
    path="conv",
    inputs=("in_proj",),
    output="out_proj",
    norm="operator_norm",
    layer_type="conv",
    parameters=lambda config: config["hidden_size"] * (4 * config["hidden_size"] + config["conv_L_cache"]),
)
TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
# By `model_type`: the entry, the config, and a target.
CASES = {
    "granitemoeshared": (
        replace(FAMILIES["granitemoe"], sublayers=(*FAMILIES["granitemoe"].sublayers, SHARED_EXPERT)),
        {**GROUPED, "num_local_experts": 4, "shared_intermediate_size": 40},
        {
            "num_experts": 3,
            "intermediate_size": 32,
            "hidden_size": 16,
            "num_attention_heads": 2,
            "num_hidden_layers": 2,
        },
    ),
    "lfm2": (
        Family(
            final_norm="model.embedding_norm",
            sublayers=(
                CONVOLUTION,
                Attention(output="out_proj", norm="operator_norm", layer_type="full_attention", head_norms="each"),
                MLP(path="feed_forward", inputs=("w1", "w3"), output="w2", norm="ffn_norm"),
            ),
            derived_head_dim=True,
        ),
        {**GROUPED, "layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
        {"intermediate_size": 24, "num_key_value_heads": 1},
    ),
    "mistral3": (
        replace(
            FAMILIES["mistral"],
            embedding="model.language_model.embed_tokens",
            layers="model.language_model.layers",
            final_norm="model.language_model.norm",
        ),
        {
            "text_config": {**GROUPED, "model_type": "mistral", "head_dim": 8},
            "vision_config": {**TOWER, "image_size": 8},
        },
        {"intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2},
    ),
}


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    name = request.param
    entry, settings, target = CASES[name]
    if name != "granitemoeshared" and not transformers.__version__.startswith("5"):
        pytest.skip("it needs transformers 5")
    monkeypatch.setitem(FAMILIES, name, entry)
    auto = transformers.AutoModelForImageTextToText if "text_config" in settings else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(name, **settings)).eval(), target


def outside_the_decoder(model):
    return {name: weight for name, weight in model.named_parameters() if "vision" in name or "multi_modal" in name}


@torch.no_grad()
def test_the_cut_computes_what_the_masked_source_does_and_keeps_any_tower(case):
    (model, target), ids = case, token_ids()
    source = DecoderModules(model)
    [shape] = shapes_for(source.architecture, target)
    values = Units(*(0.5 + torch.rand_like(each) / 2 for each in Units.full(source.shape, 0.0).by_axis().values()))
    selection = select(values, source.shape, shape)
    with gating.gated(source, lambda: selection.gates(source.shape, values)):
        masked = model(input_ids=ids).logits
    smaller = cut(model, selection, values)
    assert (
        (smaller(input_ids=ids).logits - masked).abs().max()
        < 1e-4
        < 1e-2
        < (model(input_ids=ids).logits - masked).abs().max()
    )

    tower = outside_the_decoder(smaller)
    assert bool(tower) == (model.config.model_type == "mistral3")
    assert all(torch.equal(weight, tower[name]) for name, weight in outside_the_decoder(model).items())
    counted = source.architecture.resized(shape).parameters
    assert smaller.num_parameters() == counted + sum(weight.numel() for weight in tower.values())


@torch.no_grad()
def test_each_method_cuts_it_and_the_refit_helps(case):
    (model, target), unseen = case, token_ids(16, seed=1)

    def error(**options):
        smaller = prune(model, target, token_ids(256), **options)
        return (smaller(input_ids=unseen).logits - model(input_ids=unseen).logits).square().mean()

    assert error() < 0.95 * min(error(refit=False), error(method="magnitude"))

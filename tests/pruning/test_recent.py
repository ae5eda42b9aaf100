"""Wrappers, hybrids, shared experts and dense first layers; and families that have no entry."""

from dataclasses import replace

import pytest
import torch

from composer_ext import prune, stack
from composer_ext.errors import ConfigError
from composer_ext.models import wrappers
from composer_ext.models.architecture import Architecture
from composer_ext.models.decoder import DecoderModules
from composer_ext.models.families import FAMILIES
from composer_ext.models.family import Layout, Norm
from composer_ext.pruning.cut import cut
from composer_ext.pruning.methods import gating
from composer_ext.pruning.selection import Units, select
from composer_ext.pruning.target import shapes_for
from tests.support.models import largest_difference, tiny_model, token_ids
from tests.support.recent import NAMES, recent_model, stock_model

current = pytest.mark.skipif(not stack.IS_CURRENT, reason="these families need transformers 5")


def every_axis(source):
    sizes = {"num_hidden_layers": source.shape.num_hidden_layers - 1, "intermediate_size": 24, "num_attention_heads": 2}
    sizes |= {"num_experts": 4} if source.family.experts else {}
    return {axis: size for axis, size in sizes.items() if axis in source.family.axes}


def logits(model, ids):
    return model(input_ids=ids).logits


def assert_the_cut_is_the_masked_source(model, folder):
    source, ids = DecoderModules(model), token_ids()
    [shape] = shapes_for(source.architecture, every_axis(source))
    values = Units(*(0.5 + torch.rand_like(each) / 2 for each in Units.full(source.shape, 0.0).by_axis().values()))
    values.hidden.fill_(1)
    if source.family.is_opaque:
        values.layers.fill_(1)
    selection = select(values, source.shape, shape)
    with gating.gated(source, lambda: selection.gates(source.shape, values)):
        masked = logits(model, ids)
    cut(model, selection, values).save_pretrained(folder)
    smaller = stock_model(folder)
    assert type(smaller) is type(model)
    assert (logits(smaller, ids) - masked).abs().max() < 1e-4 and (logits(model, ids) - masked).abs().max() > 1e-2
    towers = wrappers.tower_weights(model)
    assert not towers or largest_difference(wrappers.tower_weights(smaller), towers) == 0
    from_config = Architecture.of(model.config.to_dict()).resized(shape)
    assert smaller.num_parameters() == from_config.parameters + from_config.shape.layers.towers


@current
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_cut_computes_what_the_masked_source_does_and_keeps_its_towers(name, tmp_path):
    assert_the_cut_is_the_masked_source(recent_model(name), tmp_path)


@current
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("method", ["activation", pytest.param("magnitude", marks=pytest.mark.slow)])
@torch.no_grad()
def test_dead_neurons_and_experts_are_the_ones_that_go(name, method):
    model, ids, generator = recent_model(name), token_ids(), torch.Generator().manual_seed(0)
    source = DecoderModules(model)

    def kill_a_quarter(*inward_and_outward):
        *inward, outward = (weight for weight in inward_and_outward if weight is not None)
        dead = torch.randperm(outward.shape[1], generator=generator)[: outward.shape[1] // 4]
        outward[:, dead] = 0
        for weight in inward:
            weight.unflatten(0, (-1, outward.shape[1]))[:, dead] = 0

    for sublayer in (sublayer for layer in source.layers for sublayer in layer.sublayers):
        if sublayer.width:
            kill_a_quarter(*(linear.weight for linear in (*sublayer.inputs, sublayer.output)))
        elif moe := sublayer.moe:
            for expert in [*moe.experts(), *[moe.shared] * bool(source.shape.layers.shared_experts)]:
                kill_a_quarter(expert.gate, expert.up, expert.down)
            for number in (1, 5):  # One in each group. No token chooses them, and they would give nothing.
                for weight in filter(torch.is_tensor, list(moe.experts())[number]):
                    weight.zero_()
                if bias := moe.choice_bias or moe.router_bias:
                    moe.weight(bias)[number] = -100
                else:
                    source.embedding.weight[:, 0] = 3
                    moe.weight(moe.router)[:, 0], moe.weight(moe.router)[[1, 5], 0] = 0, -30
    target = {"intermediate_size": source.shape.intermediate_size * 3 // 4}
    target |= {"num_experts": 4} if source.family.experts else {}
    assert (logits(prune(model, target, token_ids(16), method=method), ids) - logits(model, ids)).abs().max() < 1e-3


@current
@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_refit_helps_on_unseen_text(name):
    model, unseen = recent_model(name), token_ids(16, seed=1)
    target = every_axis(DecoderModules(model))
    refitted, plain = (
        (logits(prune(model, target, token_ids(256), refit=refit), unseen) - logits(model, unseen)).square().mean()
        for refit in (True, False)
    )
    assert refitted < 0.97 * plain


@current
@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("mistral3", {"hidden_size": 16}, "hidden_size: .* Those that can: num_hidden_layers, num_attention_heads,"),
        ("gpt_oss", {"num_attention_heads": 2}, "Those that can: num_hidden_layers, intermediate_size, num_experts."),
        ("deepseek_v3", {"num_experts": 5}, "in 2 groups of one size.\nUse 4 or 6"),
        ("gemma4", {"num_hidden_layers": 3}, "needs 4"),
    ],
)
def test_what_a_family_cannot_lose_is_refused_by_name(name, target, message):
    with pytest.raises(ConfigError, match=message):
        prune(recent_model(name), target, token_ids())


WITHOUT_ENTRY = {
    "starcoder2": {"num_key_value_heads": 2},
    "cohere": {},
    "glm": {"head_dim": 4, "num_key_value_heads": 2},
    "gpt2": {"n_inner": None},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.1},
    "falcon": {"ffn_hidden_size": 48, "alibi": True, "multi_query": False},
}


@pytest.mark.parametrize("name", WITHOUT_ENTRY)
@torch.no_grad()
def test_a_family_with_no_entry_has_its_ffn_cut_and_refitted(name, tmp_path):
    model, unseen = tiny_model(name, **WITHOUT_ENTRY[name]), token_ids(16, seed=1)
    assert name not in FAMILIES
    assert_the_cut_is_the_masked_source(model, tmp_path)
    refitted, plain = (prune(model, {"parameters": "90%"}, token_ids(128), refit=refit) for refit in (True, False))
    assert 0.87 < refitted.num_parameters() / model.num_parameters() <= 0.9
    errors = [(logits(each, unseen) - logits(model, unseen)).square().mean() for each in (refitted, plain)]
    assert errors[0] < 0.95 * errors[1]
    with pytest.raises(ConfigError, match="num_hidden_layers: .* Those that can: intermediate_size."):
        prune(model, {"num_hidden_layers": 2}, token_ids())


def test_a_model_with_no_such_mlp_is_refused():
    with pytest.raises(ConfigError, match="bloom model has no entry, and no plain or gated MLP"):
        prune(tiny_model("bloom"), {"intermediate_size": 24}, token_ids())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mistake", ["layout", "norm", "count"])
def test_a_wrong_entry_is_refused_before_the_work(mistake, dtype, monkeypatch):
    phi3 = FAMILIES["phi3"]
    wrong = {
        "layout": replace(phi3, sublayers=(replace(phi3.attention, layout=Layout.INTERLEAVED), phi3.mlp)),
        "norm": replace(phi3, norm=Norm(offset=1.0)),
        "count": replace(phi3, mlp_bias=True),
    }
    model, target = tiny_model("phi3").to(dtype), {"num_attention_heads": 4, "hidden_size": 24}
    prune(model, target, method="magnitude")
    monkeypatch.setitem(FAMILIES, "phi3", wrong[mistake])
    with pytest.raises(ConfigError, match="this phi3 model cannot be cut safely"):
        prune(model, target, method="magnitude")

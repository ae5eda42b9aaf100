"""Which experts stay, and what the plan and the search make of them."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from composer_ext import prune, stack
from composer_ext.calibration.text import Calibration
from composer_ext.models.decoder import DecoderModules
from composer_ext.pruning.candidates import short_cuts
from composer_ext.pruning.methods import activation, search
from composer_ext.pruning.refit.least_squares import Fitter
from composer_ext.pruning.target import shapes_for
from tests.support.models import KNOWN_FAMILIES, largest_difference, tiny_model, token_ids

MIXTURES = [name for name, family in KNOWN_FAMILIES.items() if family.experts]


@pytest.mark.parametrize("family", MIXTURES)
@torch.no_grad()
def test_our_reading_of_a_mixture_computes_what_the_stock_one_does(family):
    layer, hidden = DecoderModules(tiny_model(family)).layers[0], torch.randn(40, 32)
    routing = layer.sublayers[1].moe.route(hidden)
    ours = layer.sublayers[1].moe.output(hidden, routing, routing.tokens_of_each())
    torch.testing.assert_close(ours, stack.hidden_states(layer.sublayers[1].module(hidden[None]))[0])


@pytest.mark.parametrize("family", MIXTURES)
@torch.no_grad()
def test_a_much_used_expert_goes_first_if_another_does_the_same(family):
    parts, ids = DecoderModules(tiny_model(family, num_experts_per_tok=1, norm_topk_prob=True)), token_ids(64)
    mixture = parts.layers[1].sublayers[1].moe
    experts, router = list(mixture.experts()), mixture.weight(mixture.router)
    router[4] *= 3
    router[5] = 1.01 * router[4]
    for twin, original in zip(experts[5][:3], experts[4][:3], strict=True):
        twin.copy_(original.mul_(2))
    assert activation.score_units(parts, Calibration.of(ids)).experts[1].argmin() in (4, 5)


@torch.no_grad()
def test_experts_that_get_no_token_are_still_told_apart():
    parts = DecoderModules(tiny_model("mixtral"))
    parts.embedding.weight[:, 0] = 3
    mixture = parts.layers[0].sublayers[1].moe
    router = mixture.weight(mixture.router)
    router[:, 0], router[4, 0] = 0, -1
    router[5] = router[4]
    list(mixture.experts())[4].down.mul_(5)
    ids, routed = token_ids(64), []
    with mixture.module.register_forward_pre_hook(lambda _, x: routed.append(mixture.route(x[0].flatten(0, 1)).chosen)):
        scores = activation.score_units(parts, Calibration.of(ids))
    assert not torch.cat(routed)[:, 4:].any()
    assert scores.experts[0, 5] < scores.experts[0, 4] < scores.experts[0, :4].min()
    assert scores.neurons[0].view(6, -1)[4:].min() > 0


def test_a_parameter_count_may_be_met_with_fewer_experts_but_enough_for_a_token():
    source = DecoderModules(tiny_model("mixtral")).architecture
    shapes = shapes_for(source, {"parameters": "50%"})
    assert {shape.num_experts for shape in shapes} == {2, 3, 4, 5, 6}
    assert short_cuts(shapes, source.shape)[-1].num_experts < 4
    assert {shape.num_experts for shape in shapes_for(source, {"parameters": "50%"}, ["num_experts"])} == {6}


def test_active_parameters_are_those_of_the_model_with_only_a_tokens_experts():
    model = tiny_model("qwen3_moe")
    dropped_router_rows = 3 * 4 * 32
    smaller = prune(model, {"num_experts": 2}, method="magnitude")
    assert DecoderModules(model).architecture.active_parameters == smaller.num_parameters() + dropped_router_rows


@pytest.mark.parametrize(("width", "is_refitted"), [({}, False), ({"intermediate_size": 32}, True)])
def test_a_cut_that_only_drops_experts_is_not_refitted(width, is_refitted):
    model, target = tiny_model("mixtral"), {"num_experts": 5, **width}
    refitted, plain = (prune(model, target, token_ids(256), refit=refit).state_dict() for refit in (True, False))
    assert (largest_difference(refitted, plain) > 0) == is_refitted


@torch.no_grad()
def test_the_search_does_not_hold_a_harmful_refit_against_a_shape():
    model, ids, target = tiny_model("mixtral"), token_ids(64), {"num_experts": 4}
    parts, calibration = DecoderModules(model), Calibration.of(ids)
    scores = activation.score_units(parts, calibration)
    with patch.object(Fitter, "fit_experts", lambda _, mixture, *__: next(mixture.experts()).down.fill_(torch.nan)):
        [measured] = search.measure(parts, scores, shapes_for(parts.architecture, target), calibration)
    logits = prune(model, target, ids)(ids).logits
    assert measured.loss == pytest.approx(F.cross_entropy(logits[:, :-1].mT, ids[:, 1:]).item(), abs=1e-4)

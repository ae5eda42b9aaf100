import itertools
import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from composer_ext import prune
from composer_ext.calibration.text import Calibration
from composer_ext.config.load import load
from composer_ext.models import serving
from composer_ext.models.architecture import Architecture
from composer_ext.models.decoder import DecoderModules
from composer_ext.models.families import FAMILIES, Family, Norm
from composer_ext.pruning.candidates import LEAST_SHARE
from composer_ext.pruning.cut import cut
from composer_ext.pruning.methods import METHODS, activation, gating
from composer_ext.pruning.methods.one_shot import prune_source
from composer_ext.pruning.refit import descent
from composer_ext.pruning.refit.state import PruningState
from composer_ext.pruning.selection import Units, select, top_layers
from composer_ext.pruning.target import shapes_for
from composer_ext.stack import configs
from tests.support.models import KNOWN_FAMILIES, largest_difference, tiny_model, token_ids

GROUPED = [
    {"num_hidden_layers": 2},
    {"num_attention_heads": 4},
    {"num_key_value_heads": 1},
    {"num_attention_heads": 3, "num_key_value_heads": 1},
    {"intermediate_size": 20},
    {"hidden_size": 20},
    {
        "num_hidden_layers": 1,
        "num_attention_heads": 5,
        "num_key_value_heads": 1,
        "intermediate_size": 7,
        "hidden_size": 24,
    },
]
UNGROUPED = [GROUPED[0], GROUPED[4], {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 2}]


def targets(family):
    """Each axis alone, and then all together."""
    *alone, together = UNGROUPED if family.derived_head_dim is True else GROUPED
    if family.derived_head_dim is True and family.grouped_queries:
        alone, together = [*alone, GROUPED[2]], {**together, "num_key_value_heads": 1}
    if family.experts:
        aligned = [{axis: 24 if size == 20 else size for axis, size in target.items()} for target in alone]
        return [*aligned, {"num_experts": 4}, {**together, "num_experts": 3, "intermediate_size": 16}]
    return [*alone, together]


VARIANTS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}, GROUPED[-1]),
    ("gpt_neox", {"use_parallel_residual": False}, UNGROUPED[-1]),
    ("gemma2", {"tie_word_embeddings": False}, GROUPED[5]),
    ("qwen3_moe", {"norm_topk_prob": True}, {"num_experts": 2, "intermediate_size": 32}),
]
CASES = [(name, {}, target) for name, family in KNOWN_FAMILIES.items() for target in targets(family)] + VARIANTS
ALL_AXES = [(name, {}, targets(family)[-1]) for name, family in KNOWN_FAMILIES.items()]


@pytest.mark.parametrize("target", GROUPED[3:], ids=str)
def test_the_manuals_example_of_a_new_family_is_all_that_it_needs(target, monkeypatch, tmp_path):
    gemma = Family(
        norm=Norm(offset=1.0, epsilon="eps"),
        embedding_grows=True,
        mlp_bias=False,
        defaults={"tie_word_embeddings": True},
    )
    monkeypatch.setitem(FAMILIES, "gemma", gemma)
    test_the_cut_model_computes_what_the_masked_one_does(
        "gemma", {}, {**target, "hidden_size": 30 if len(target) > 1 else 24}, tmp_path
    )


@pytest.mark.parametrize(("family", "changes", "target"), CASES, ids=str)
@torch.no_grad()
def test_the_cut_model_computes_what_the_masked_one_does(family, changes, target, tmp_path):
    model, ids = tiny_model(family, **changes), token_ids()
    parts = DecoderModules(model)
    [shape] = shapes_for(parts.architecture, target)
    scores, values = (
        Units(*(0.5 + torch.rand_like(t) / 2 for t in Units.full(parts.shape, 0.0).by_axis().values()))
        for _ in range(2)
    )
    selection = select(scores, parts.shape, shape)
    with gating.gated(parts, lambda: selection.gates(parts.shape, values)):
        masked = model(ids).logits
    smaller = cut(model, selection, values)
    with (
        configs.any_hidden_size()
        if "multiple" in serving.problems(parts.architecture.resized(shape))
        else nullcontext()
    ):
        smaller.save_pretrained(tmp_path)
        loaded, problems = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values())
    for result in (smaller, loaded):
        assert (result(ids).logits - masked).abs().max() < 1e-4
        assert DecoderModules(result).shape == shape
        assert result.num_parameters() == parts.architecture.resized(shape).parameters
    assert (model(ids).logits - masked).abs().max() > 1e-2


@pytest.mark.parametrize("family", KNOWN_FAMILIES)
@pytest.mark.parametrize("method", ["activation", "magnitude"])
def test_a_target_equal_to_the_source_changes_nothing(family, method):
    model = tiny_model(family)
    assert largest_difference(prune(model, {}, token_ids(), method=method).state_dict(), model.state_dict()) == 0


@pytest.mark.parametrize("method", ["activation", "magnitude"])
@torch.no_grad()
def test_units_that_do_nothing_are_the_ones_cut(method):
    model, ids = tiny_model(), token_ids()
    parts = DecoderModules(model)
    for layer in parts.layers:
        for weight in (
            layer.sublayers[1].output.weight[:, ::3],
            layer.sublayers[1].inputs[0].weight[::3],
            layer.sublayers[1].inputs[1].weight[::3],
        ):
            weight.zero_()
        layer.sublayers[0].output.weight[:, :32] = layer.sublayers[0].inputs[0].weight[:32] = 0
    parts.layers[1].sublayers[1].output.weight.zero_()
    parts.layers[1].sublayers[0].output.weight.zero_()
    target = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 1, "intermediate_size": 32}
    ids = model.generate(ids[:, :2], max_length=16, min_length=16)  # Text that the model, whole, predicts best.
    assert (prune(model, target, ids, method=method)(ids).logits - model(ids).logits).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("family", "changes", "target"),
    [*ALL_AXES, *VARIANTS, ("llama", {}, GROUPED[5]), ("llama", {}, GROUPED[2])],
    ids=str,
)
@torch.no_grad()
def test_refitting_brings_the_cut_model_closer_on_unseen_text(family, changes, target):
    model, unseen = tiny_model(family, **changes).train(), token_ids(16, seed=1)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    errors = [
        (prune(model, target, token_ids(256), refit=refit)(unseen).logits - model(unseen).logits).square().mean()
        for refit in (False, True)
    ]
    assert errors[1] < 0.95 * errors[0]
    assert model.training
    assert largest_difference(model.state_dict(), before) == 0


def test_a_refit_that_learns_its_text_by_heart_is_dropped():
    model, target = tiny_model(), {"intermediate_size": 44}
    ids = torch.cat([token_ids(64), token_ids(1, seed=1).repeat(64, 1)])  # The first batch judges.
    refitted, plain = (prune(model, target, ids, refit=refit).state_dict() for refit in (True, False))
    assert largest_difference(refitted, plain) == 0


def test_two_tokens_are_enough_to_cut():
    smaller = prune(tiny_model(), {"hidden_size": 16, "intermediate_size": 44}, token_ids(1)[:, :2])
    assert all(weight.isfinite().all() for weight in smaller.parameters())


@pytest.mark.parametrize("family", KNOWN_FAMILIES)
def test_a_parameter_count_is_met_from_just_below(family):
    model = tiny_model(family)
    budget = int(0.7 * model.num_parameters())
    assert (
        (LEAST_SHARE if FAMILIES[family].experts or family == "phi" else 0.97) * budget
        < prune(model, {"parameters": f"{budget / 1000}k"}, token_ids()).num_parameters()
        <= budget
    )


@pytest.mark.parametrize(
    ("family", "target", "message"),
    [
        ("llama", {"num_attention_heads": 7}, "not a multiple of the 2 key-value heads.\nUse 6 or 8, or set .*=1"),
        ("llama", {"num_hidden_layers": 4}, "from 1 to 3"),
        ("llama", {"layers": 2}, "unknown key"),
        ("llama", {"parameters": "1B"}, "more than the source's"),
        ("llama", {"parameters": 10}, "cannot go below"),
        ("llama", {"parameters": "many"}, "not a count"),
        ("gpt_neox", {"num_attention_heads": 3}, "Set prune.target.hidden_size=24"),
        ("llama", {"num_experts": 4}, "has no experts"),
        ("mixtral", {"num_experts": 1}, "each token goes to 2 experts"),
        ("mixtral", {"intermediate_size": 20}, "a multiple of 8.\nUse 16 or 24"),
        ("mixtral", {"num_experts": 7}, "from 1 to 6"),
    ],
)
def test_an_impossible_target_is_refused_with_a_possible_one(family, target, message):
    with pytest.raises(ValueError, match=message):
        prune(tiny_model(family), target, token_ids())


@pytest.mark.parametrize(("name", "count"), [("2.7b", 2_701_560_320), ("1.3b", 1_345_423_360), ("370m", 373_867_520)])
def test_the_published_shapes_have_the_published_sizes(name, count):
    with torch.device("meta"):
        source = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    architecture = Architecture.of(source.config.to_dict())
    assert source.num_parameters() == architecture.parameters == 6_738_415_616
    [shape] = shapes_for(architecture, load(f"sheared_llama_{name}", ["data_local=unused"]).prune.wanted)
    selection = select(Units.full(architecture.shape, 0.0), architecture.shape, shape)
    assert cut(source, selection).num_parameters() == replace(architecture, shape=shape).parameters == count


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
@torch.no_grad()
def test_gradient_steps_do_better_than_least_squares_alone_on_unseen_text(family, monkeypatch):
    model, unseen = tiny_model(family), token_ids(16, seed=1)

    def error():
        return (prune(model, GROUPED[4], token_ids(512))(unseen).logits - model(unseen).logits).square().mean()

    with_steps = error()
    monkeypatch.setattr(descent, "_INPUT_RATE", 1000)  # Steps that do harm are dropped.
    harmful = error()
    monkeypatch.setattr(descent, "_EXACT", float("inf"))
    assert with_steps < 0.9 * error() and harmful == error()


@torch.no_grad()
def test_a_neuron_that_only_the_first_token_needs_stays():
    model, ids = tiny_model(), token_ids(64).clamp_min(1)
    parts, ids[:, 0] = DecoderModules(model), 0
    parts.embedding.weight[:, 0], parts.embedding.weight[0, 0] = 0, 5
    layer = parts.layers[0]
    layer.sublayers[0].output.weight[0] = 0
    for linear in layer.sublayers[1].inputs:
        linear.weight[7], linear.weight[7, 0] = 0, 10
    assert activation.score_units(parts, Calibration.of(ids)).neurons[0].argmax() == 7


@pytest.mark.parametrize("seed", range(8))
def test_layers_that_differ_by_their_place_are_the_best_that_can_stay_together(seed):
    rng = random.Random(seed)
    depth, period = rng.randint(4, 10), rng.randint(2, 4)
    count, scores = rng.randint(1, depth), [rng.random() for _ in range(depth)]
    possible = [
        kept
        for kept in itertools.combinations(range(depth), count)
        if all((layer % period == period - 1) == (place % period == period - 1) for place, layer in enumerate(kept))
    ]
    best = max(possible, key=lambda kept: sum(scores[layer] for layer in kept))
    assert top_layers(torch.tensor(scores), count, period).tolist() == list(best)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "olmo2", "granitemoe"])
def test_activations_in_files_give_the_same_cut(family, tmp_path):
    parts = DecoderModules(tiny_model(family))
    shapes = shapes_for(parts.architecture, targets(parts.family)[-1])

    def weights(place):
        calibration = replace(Calibration.of(token_ids(160)), place=place)
        return (
            prune_source(parts, shapes, calibration, METHODS["activation"], True, PruningState()).build().state_dict()
        )

    assert largest_difference(weights("device"), weights(tmp_path)) == 0
    assert not list(tmp_path.iterdir())

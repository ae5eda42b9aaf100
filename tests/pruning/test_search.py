"""The shapes that meet a parameter count, and the choice among them."""

import logging
import random
import re
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from composer_ext import prune, recipes
from composer_ext.calibration.text import Calibration
from composer_ext.config.load import load
from composer_ext.models import serving
from composer_ext.models.architecture import Architecture, Shape
from composer_ext.models.decoder import DecoderModules
from composer_ext.models.family import AXES
from composer_ext.pruning.calibration import for_searching
from composer_ext.pruning.methods import activation, search
from composer_ext.pruning.refit import descent
from composer_ext.pruning.refit import model as refit
from composer_ext.pruning.selection import Units, select
from composer_ext.pruning.target import serving_warning, shapes_for
from tests.support.models import tiny_model, token_ids


def architecture(kind, hidden, layers, heads, groups, neurons, vocabulary, tied=False):
    sizes = dict(zip(AXES, (hidden, layers, heads, groups, neurons), strict=False))
    return Architecture.of({"model_type": kind, "vocab_size": vocabulary, "tie_word_embeddings": tied, **sizes})


SOURCES = {
    "smol": architecture("llama", 576, 30, 9, 3, 1536, 49152, tied=True),
    "llama": architecture("llama", 4096, 32, 32, 8, 14336, 128256),
    "qwen2": architecture("qwen2", 3584, 28, 28, 4, 18944, 152064),
    "pythia": architecture("gpt_neox", 512, 6, 8, 8, 2048, 50304),
}


def test_the_first_candidate_cuts_only_the_ffn():
    assert shapes_for(SOURCES["smol"], {"parameters": "68%"})[0] == Shape(576, 30, 9, 3, 704, 64)


@pytest.mark.parametrize("seed", range(16))
def test_every_candidate_is_within_the_budget_aligned_and_leaves_kept_axes_alone(seed):
    rng = random.Random(seed)
    name = list(SOURCES)[seed % 4]
    source, percent = SOURCES[name], rng.randint(80 if name != "pythia" else 93, 97)
    keep, multiple_of = rng.sample(AXES, rng.randint(0, 1)), rng.choice([None, 32, 128])
    shapes = shapes_for(source, {"parameters": f"{percent}%"}, keep, multiple_of)
    step = multiple_of or (256 if name in ("llama", "qwen2") else 32)
    for shape in shapes:
        assert percent - 8 < 100 * source.resized(shape).parameters / source.parameters <= percent
        assert all(getattr(shape, axis) == getattr(source.shape, axis) for axis in keep)
        assert shape.intermediate_size % step == 0
        assert shape.hidden_size % min(step, multiple_of or 128) == 0 or shape.hidden_size == source.shape.hidden_size
        assert not serving.problems(source.resized(shape))
        assert name not in ("qwen2", "pythia") or shape.hidden_size == shape.num_attention_heads * shape.head_dim


@pytest.mark.parametrize(
    ("parameters", "keep", "message"),
    [
        ("120%", [], "more than the source's"),
        ("0.7", [], "Write it like 90M, 1.3B or 7.5%"),
        *((text, [], "is not a count or a share") for text in ("7,5%", "1,3B", "90,5M", "7,500%")),
        ("50%", ["intermediate_size", "num_hidden_layers", "hidden_size"], "cannot go below .* and prune.search"),
    ],
)
def test_a_count_that_cannot_be_met_is_refused(parameters, keep, message):
    with pytest.raises(ValueError, match=message):
        shapes_for(SOURCES["smol"], {"parameters": parameters}, keep)


def test_an_axis_that_is_not_named_keeps_its_size_and_no_target_keeps_68_percent(source):
    def pruning(*overrides):
        settings = [f"model.pretrained_model_name_or_path={source}", "max_seq_len=16", *overrides]
        return recipes.check(load("prune", settings), 1).pruning

    assert pruning("prune.target.num_hidden_layers=2").targets == [Shape(32, 2, 8, 2, 48, 8)]
    unnamed = pruning()
    shares = [unnamed.source.resized(shape).parameters / unnamed.source.parameters for shape in unnamed.targets]
    assert 0.64 < min(shares) <= max(shares) <= 0.68
    assert {shape.num_hidden_layers for shape in pruning("prune.search.keep=num_hidden_layers").targets} == {3}


@pytest.mark.parametrize(
    "sizes", [{"num_hidden_layers": 25}, {"intermediate_size": 1000}, {"num_attention_heads": 6}, {"hidden_size": 504}]
)
def test_a_size_beside_the_count_is_kept_to(sizes):
    source = SOURCES["smol"]
    shapes = shapes_for(source, {"parameters": "90,000,000", **sizes})
    assert all(sizes.items() <= shape.as_dict().items() for shape in shapes)
    assert 0.97 * 90e6 < max(source.resized(shape).parameters for shape in shapes) <= 90e6


def described(kind, hidden, layers, heads, groups, neurons, **more):
    return Architecture.of({**architecture(kind, hidden, layers, heads, groups, neurons, 100_000).config, **more})


GEMMA_27B = described("gemma3_text", 5376, 62, 32, 16, 21504, head_dim=128, query_pre_attn_scalar=168)
GEMMA_1B = described("gemma3_text", 1152, 26, 4, 1, 6912, query_pre_attn_scalar=256)


@pytest.mark.parametrize("share", ["80%", "50%", "25%"])
def test_the_search_keeps_to_what_llama_cpp_computes_rightly(share):
    for shape in shapes_for(GEMMA_27B, {"parameters": share}):
        assert (shape.num_hidden_layers, shape.hidden_size // shape.num_attention_heads) == (62, 168)
    assert min(shape.num_hidden_layers for shape in shapes_for(GEMMA_1B, {"parameters": share})) >= 6


@pytest.mark.parametrize(
    ("source", "sizes", "words"),
    [
        (GEMMA_27B, {"num_hidden_layers": 50}, "the scale of its attention.*num_hidden_layers=62"),
        (GEMMA_1B, {"num_hidden_layers": 5}, "a layer that attends to all.*num_hidden_layers=6"),
        (SOURCES["qwen2"], {"num_attention_heads": 24}, "128 for each of its 24 heads.*hidden_size=3072"),
    ],
)
def test_a_named_shape_that_is_not_served_is_said_to_be(source, sizes, words):
    [shape] = shapes_for(source, sizes)
    assert re.search(words, serving_warning(source, shape))


@pytest.mark.parametrize(
    ("kind", "key", "kinds"),
    [("smollm3", "no_rope_layers", [1, 0]), ("olmo3", "layer_types", ["sliding_attention", "full_attention"])],
)
def test_every_fourth_layer_keeps_a_place_of_its_kind(kind, key, kinds):
    source = described(kind, 64, 16, 4, 4, 64, **{key: [*kinds[:1] * 3, kinds[1]] * 4})
    scores = Units.full(source.shape, 0.0)
    scores.layers = torch.rand(16, generator=torch.Generator().manual_seed(0))
    kept = select(scores, source.shape, shapes_for(source, {"num_hidden_layers": 9})[0]).layers
    assert [layer % 4 == 3 for layer in kept.tolist()] == [place % 4 == 3 for place in range(9)]


def test_naming_only_the_kv_heads_drops_whole_groups_if_it_must():
    assert shapes_for(SOURCES["smol"], {"num_key_value_heads": 2}) == [Shape(576, 30, 6, 2, 1536, 64)]


@pytest.mark.parametrize("idle", ["neurons", "heads", "layer"])
@torch.no_grad()
def test_the_search_finds_the_axis_that_the_model_does_not_use(idle, caplog, monkeypatch):
    model = tiny_model(initializer_range=0.3)
    parts = DecoderModules(model)
    for layer in parts.layers[-1:] if idle == "layer" else parts.layers:
        layer.sublayers[1].output.weight[:, {"neurons": 16, "heads": 48, "layer": 0}[idle] :] = 0
        layer.sublayers[0].output.weight[:, {"neurons": 64, "heads": 32, "layer": 0}[idle] :] = 0
    ids = model.generate(token_ids(192, 2), max_length=16, min_length=16, do_sample=True, top_k=3)
    with caplog.at_level(logging.INFO, "composer_ext"):
        smaller = prune(model, {"parameters": "76%" if idle == "layer" else "82%"}, ids)
    assert smaller(ids, labels=ids).loss < model(ids, labels=ids).loss + 0.02
    assert "tokens/s, KV cache" in caplog.text


@pytest.mark.parametrize(("family", "hidden"), [("llama", 24), ("llama", 32), ("gpt_neox", 24)])
@torch.no_grad()
def test_a_candidates_loss_is_that_of_the_cut_and_refitted_model(family, hidden):
    model, ids = tiny_model(family), token_ids(64)
    parts, calibration = DecoderModules(model), Calibration.of(ids)
    target = {"hidden_size": hidden, "intermediate_size": 24, "num_attention_heads": 3 if family == "gpt_neox" else 4}
    shapes = shapes_for(parts.architecture, target)
    judged = calibration.judged(refit._JUDGING_SHARE)
    [measured] = search.measure(parts, activation.score_units(parts, calibration), shapes, judged)
    with patch.object(descent, "_EXACT", float("inf")):  # The search leaves the gradient steps out.
        logits = prune(model, target, ids)(ids).logits
    assert measured.loss == pytest.approx(F.cross_entropy(logits.mT, judged.batches[0].labels).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("gain", "gain_on_more_text", "moves"), [(0.02, 1, False), (0.04, 0.04, True), (1, 0.02, False), (1, -1, False)]
)
def test_the_search_leaves_its_first_shape_only_for_a_clear_gain_that_holds_on_other_text(
    gain, gain_on_more_text, moves
):
    parts, ids = DecoderModules(tiny_model()), token_ids(24 * 64, 16)
    shapes, calibration = shapes_for(parts.architecture, {"parameters": "80%"}), Calibration.of(ids)
    searched = {id(batch.ids) for batch in for_searching(calibration, parts.shape).batches}

    def measure(source, scores, tried, text):
        is_other = searched.isdisjoint(id(batch.ids) for batch in text.batches) and text.labelled_tokens > 3000
        other_loss = 3 - (gain_on_more_text if is_other else gain)
        return [search.Measured(3 if shape == shapes[0] else other_loss, 1) for shape in tried]

    with patch.object(search, "measure", measure):
        assert (search.best_shape(parts, None, shapes, calibration) != shapes[0]) == moves


def test_a_short_text_is_not_read_again_as_if_it_were_more():
    parts, tried = DecoderModules(tiny_model()), []
    shapes = shapes_for(parts.architecture, {"parameters": "80%"})

    def measure(source, scores, new, text):
        tried.extend(new)
        return [search.Measured(3 if shape == shapes[0] else 2, 1) for shape in new]

    with patch.object(search, "measure", measure):
        assert search.best_shape(parts, None, shapes, Calibration.of(token_ids(3 * 64, 16))) != shapes[0]
    assert len(tried) == len(set(tried))

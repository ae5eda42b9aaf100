"""Grids, GPTQ, and whole models."""

import copy

import gguf
import pytest
import torch

from composer_ext import stack
from composer_ext.calibration.text import Calibration
from composer_ext.models import precisions
from composer_ext.models.formats import FORMATS
from composer_ext.quantization.gptq import Inputs
from composer_ext.quantization.model import RoundedWeights
from composer_ext.resumable.tensor_store import TensorStore
from composer_ext.tensors import grids
from tests.support.models import tiny_model, token_ids
from tests.support.recent import recent_model


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("grid", [grids.Q4_0, grids.Q8_0, grids.int4(64), grids.FP8])
def test_codes_stay_on_the_grid_and_near_their_weights(grid, seed):
    torch.manual_seed(seed)
    weight = torch.randn(3, 5, 128) * 10 ** (seed - 2.0)
    weight[0, 0] = 0
    rounded = grid.round(weight)
    assert grid.lowest <= rounded.codes.float().min() and rounded.codes.float().max() <= grid.highest
    assert (rounded.values() - weight).norm() < (0.11 if grid.is_coarse else 0.03) * weight.norm()
    assert not rounded.values()[0, 0].any()


def test_searched_scales_beat_those_of_llama_cpp():
    torch.manual_seed(0)
    weight, kind = torch.randn(64, 256), gguf.GGMLQuantizationType.Q4_0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert (grids.Q4_0.round(weight).values() - weight).norm() < 0.96 * (theirs - weight).norm()


def test_gptq_rounds_each_column_after_the_errors_of_those_before():
    torch.manual_seed(0)
    inputs, weight = torch.randn(2000, 288) @ torch.randn(288, 288).softmax(0), torch.randn(7, 288)
    inputs[:, 5] = 0
    known = Inputs(inputs.T @ inputs)
    rounded = known.round(weight, grids.Q4_0)
    # What is left of each column's error, once the others have made up for it, is at most half a step.
    left = (weight - rounded.values())[:, known.order] @ known.factor / known.factor.diagonal()
    steps = (left / rounded.scales.float().repeat_interleave(32, 1)[:, known.order]).abs()
    is_inside = ((rounded.codes > -8) & (rounded.codes < 7))[:, known.order]
    assert steps[is_inside].max() < 0.501
    nearest = grids.Q4_0.round(weight).values()
    assert (inputs @ (weight - rounded.values()).T).norm() < 0.7 * (inputs @ (weight - nearest).T).norm()


RECENT = ["gemma4", "qwen3_5", "deepseek_v3", "nemotron_h", "lfm2"] * stack.IS_CURRENT


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma2", "gpt_neox", "olmo2", "olmoe", *RECENT)),
    ],
)
@torch.no_grad()
def test_a_calibrated_model_is_nearer_its_source_on_unseen_text(name, tmp_path):
    model = (
        recent_model(name, intermediate_size=64) if name in RECENT else tiny_model(name, intermediate_size=64).eval()
    )
    own_grids, unseen = precisions.grids_of(model, FORMATS["q4_0"], small_tables=True), token_ids(32, seed=1)

    def error(rounded):
        other = copy.deepcopy(model)
        for key in own_grids:
            other.get_parameter(key).copy_(rounded[key].values())
        return (other(input_ids=unseen).logits - model(input_ids=unseen).logits).abs().mean()

    rounded = RoundedWeights(model, own_grids, TensorStore(tmp_path, ""))
    nearest = error(rounded)
    rounded.calibrate(Calibration.of(token_ids(256)))
    assert error(rounded) < (0.95 if name == "llama" else 0.99) * nearest  # Random inputs leave little to gain.

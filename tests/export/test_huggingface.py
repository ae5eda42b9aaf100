"""Cuts and checkpoints go through one writer, which leaves nothing behind if it refuses."""

import pytest
import torch

from composer_ext.errors import ComposerExtError
from composer_ext.export.huggingface import write_model
from composer_ext.export.model import LazyModel
from composer_ext.models.decoder import DecoderModules
from composer_ext.pruning.cut import Cut
from composer_ext.pruning.selection import Selection
from tests.support.models import tiny_model


@pytest.mark.parametrize(
    ("fault", "message"), [("nan", "model.norm.weight is not finite"), ("missing", "calls for model.norm.weight")]
)
def test_a_cut_with_a_broken_weight_is_not_written(fault, message, tmp_path):
    source = DecoderModules(tiny_model().requires_grad_(False))
    source.final_norm.weight[3] = torch.nan
    cut = Cut(source, Selection.whole(source.shape))
    weights = cut.weights(torch.float32)
    if fault == "missing":
        del weights["model.norm.weight"]
    with pytest.raises(ComposerExtError, match=f"The cut: its .*{message}"):
        write_model(tmp_path / "out", LazyModel("The cut", cut.empty.model, weights, {}))
    assert not list(tmp_path.iterdir())

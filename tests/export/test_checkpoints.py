import math
import random
import weakref

import pytest
import torch
from composer import Trainer
from composer.models import HuggingFaceModel
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from composer_ext import SafeCheckpointSaver
from composer_ext.checkpoint.formats.sharded import boxes
from composer_ext.cli import main
from composer_ext.tensors import streaming
from tests.support.models import largest_difference, tiny_model, token_ids


@pytest.mark.parametrize("format_", ["full", "sharded", "local", "stock"])
def test_any_checkpoint_becomes_a_stock_model(format_, tokenizer, tmp_path, monkeypatch, capsys):
    model = tiny_model()
    stock = format_ == "stock"
    Trainer(
        model=HuggingFaceModel(model, tokenizer),
        train_dataloader=DataLoader([{"input_ids": ids, "labels": ids} for ids in token_ids()], 2),
        max_duration="2ba",
        device="cpu",
        progress_bar=False,
        save_folder=str(tmp_path / "run") if stock else None,
        callbacks=[] if stock else [SafeCheckpointSaver(tmp_path / "run", format=format_)],
    ).fit()
    if format_ == "local":
        monkeypatch.setattr(streaming, "_SHARD_BYTES", 50_000)
    command = ["export", str(tmp_path / "run"), str(tmp_path / "out")]
    assert main(command) == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert largest_difference(exported.state_dict(), model.state_dict()) == 0
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("a dog")["input_ids"] == tokenizer("a dog")["input_ids"]
    assert main(command) == 2
    assert "exists already" in capsys.readouterr().err


def test_boxes_cover_any_run_of_any_shape_in_order():
    rng = random.Random(0)
    for _ in range(300):
        shape = tuple(rng.randint(1, 5) for _ in range(rng.randint(1, 4)))
        start, stop = sorted(rng.sample(range(math.prod(shape) + 1), 2))
        whole = torch.arange(math.prod(shape)).view(shape)
        parts = [
            whole[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))]
            for box in boxes(shape, start, stop)
        ]
        assert torch.cat([part.flatten() for part in parts]).tolist() == list(range(start, stop))


def test_one_weight_is_freed_before_the_next_is_made(tmp_path):
    storages = []

    def produce():
        assert all(storage() is None for storage in storages)
        weight = torch.ones(4, 4)
        storages.append(weakref.ref(weight.untyped_storage()))
        return weight

    streaming.write_weights(tmp_path, {name: streaming.LazyTensor((4, 4), torch.float32, produce) for name in "abc"})
    assert len(storages) == 3

"""Weights that stay in their files, and the pages that may be dropped."""

import re
from pathlib import Path

import pytest
import torch

from composer_ext.memory.recompute import checkpoint_blocks
from composer_ext.memory.weights import OffloadedWeights, move_out
from composer_ext.models import hub
from composer_ext.models.placement import Placement
from composer_ext.objectives.causal_lm import summed_losses
from composer_ext.tensors import pages
from tests.support.models import largest_difference, save_model, tiny_model, token_ids

CPU = torch.device("cpu")


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi", "mixtral", "gpt2"])
def test_copies_give_the_same_loss_and_gradients_with_at_most_two_blocks_fetched(family, tmp_path, monkeypatch):
    monkeypatch.setattr(OffloadedWeights, "_needs_copy", lambda *_: True)  # As on a GPU.
    plain, model, ids = tiny_model(family), tiny_model(family), token_ids()
    move_out(model, torch.float32, tmp_path)
    offloaded, on_device = OffloadedWeights(model, Placement(CPU, torch.float32)), []
    checkpoint_blocks(model)
    for block in hub.blocks_of(model):
        fetched = lambda *_: on_device.append([each.module for each in offloaded._units if each.copies])  # noqa: E731
        next(block.children()).register_forward_pre_hook(fetched)

    for _ in range(2):  # The second pass must see the step.
        for each in (plain, model):
            summed_losses(each, {"input_ids": ids, "labels": ids})[0].backward()
        offloaded.release()
        for each in (plain, model):
            torch.optim.SGD(each.parameters(), lr=0.01).step()
    assert largest_difference(model.state_dict(), plain.state_dict()) < 1e-7  # A tied table adds up in another order.
    assert all(type(weight) is torch.nn.Parameter for weight in model.parameters())
    blocks = hub.blocks_of(model)
    assert max(map(len, on_device)) == 2 and on_device[0] == blocks[:2]
    assert on_device[len(blocks)] == blocks[-2:]  # The backward pass looks ahead the other way.


def resident_kibibytes(file):
    entries = re.findall(rf"{re.escape(str(file))}\n.*?^Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.M | re.S)
    assert entries
    return sum(map(int, entries))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@torch.no_grad()
def test_a_model_that_has_run_leaves_its_file_out_of_memory(dtype, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 8}
    model = hub.load_model(save_model(tmp_path, **sizes)).requires_grad_(False)
    pages.note_read_only(model.parameters())
    OffloadedWeights(model, Placement(CPU, dtype))
    logits, file = model(token_ids()).logits, tmp_path / "model.safetensors"
    assert resident_kibibytes(file) < 0.2 * file.stat().st_size / 1024
    torch.testing.assert_close(logits, tiny_model(**sizes).to(dtype)(token_ids()).logits, atol=1e-4, rtol=0)


@torch.no_grad()
def test_release_never_loses_a_value(tmp_path):
    changed = hub.load_model(save_model(tmp_path, hidden_size=256)).lm_head.weight.fill_(7)
    in_memory, [scratch] = torch.full((1 << 20,), 7.0), pages.scratch_tensors([1 << 20], torch.float32, tmp_path)
    pages.note_read_only([changed, in_memory])
    pages.release(changed, in_memory, scratch.fill_(7), scratch[::2])
    assert all((tensor == 7).all() for tensor in (changed, in_memory, scratch))

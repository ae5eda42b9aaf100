"""A packed row gives the loss and the gradients of its examples alone."""

import numpy as np
import pytest
import torch

from composer_ext import stack
from composer_ext.data.batching.microbatches import collate
from composer_ext.errors import ConfigError
from composer_ext.models.families import FAMILIES
from composer_ext.objectives import packing
from composer_ext.objectives.causal_lm import summed_losses
from composer_ext.parallel import compat
from tests.support.models import KNOWN_FAMILIES, largest_difference, tiny_model
from tests.support.recent import NAMES, recent_model

LONGEST = 4  # No window is shorter, and most are shorter than the row.
RECENT = [f"recent {name}" for name in NAMES] * stack.IS_CURRENT


def loss_and_gradients(model, rows):
    model.zero_grad()
    with compat.masks_without_waits():
        loss = summed_losses(model, collate(rows))[0]
    loss.backward()
    return {"loss": loss, **{name: each.grad for name, each in model.named_parameters() if each.grad is not None}}


@pytest.mark.parametrize("name", [*KNOWN_FAMILIES, "gpt2", *RECENT])
def test_a_family_is_packed_exactly_or_refused(name):
    model = recent_model(name.removeprefix("recent ")) if name in RECENT else tiny_model(name).eval()
    if not packing.is_known_to_pack(model, LONGEST):
        try:
            packing.require_packable(model, LONGEST)
        except ConfigError:
            if name == "gpt2":  # Transformers 4's takes only a mask of two dimensions.
                assert not stack.IS_CURRENT
            else:
                assert FAMILIES[model.config.get_text_config().model_type].is_recurrent
            return
    rng = np.random.default_rng(0)
    examples = [rng.integers(3, 100, length) for length in (4, 4, 3, 2, 3)]
    packed, alone = (loss_and_gradients(model, rows) for rows in ([examples], [[each] for each in examples]))
    assert largest_difference(packed, alone) < 2e-5 * max(float(each.detach().abs().max()) for each in alone.values())


def test_attention_gets_no_mask_so_a_flash_kernel_can_run(monkeypatch):
    calls, stock = [], torch.nn.functional.scaled_dot_product_attention

    def watched(query, *others, **options):
        calls.append((len(query), options["attn_mask"], options["is_causal"]))
        return stock(query, *others, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    model = tiny_model()
    assert packing.is_known_to_pack(model, 64) and not packing.is_known_to_pack(tiny_model("mistral"), 64)
    summed_losses(model, collate([[np.arange(5), np.arange(3)]]))
    assert calls == [(1, None, True)] * 6

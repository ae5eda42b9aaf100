"""One loader serves the model in training and those that only run forward."""

import pytest
import torch
from composer.devices import DeviceCPU
from transformers import AutoModelForCausalLM

from composer_ext import recipes, stack
from composer_ext.config.load import load
from composer_ext.loading.frozen import FrozenModels
from composer_ext.loading.models import LoadOptions, load_model
from composer_ext.models import hub
from composer_ext.parallel.runtime import Runtime
from tests.memory.test_weights import resident_kibibytes
from tests.support.models import save_model, tiny_model, token_ids


def test_a_head_that_is_kept_leaves_the_rest_of_its_file_out_of_memory(corpus, tmp_path):
    source = save_model(tmp_path, hidden_size=256, intermediate_size=2048, num_hidden_layers=8)
    settings = [f"model.pretrained_model_name_or_path={source}", f"data_local={corpus}", "max_seq_len=16"]
    models = FrozenModels(recipes.check(load("continue_pretrain", settings), 1), Runtime(DeviceCPU(), "fp32"))
    models.load(source)(token_ids())
    head, file = models.load(source).lm_head.weight, tmp_path / "model.safetensors"
    values = head.clone()
    models.release()
    assert resident_kibibytes(file) < 0.2 * file.stat().st_size / 1024
    assert torch.equal(head, values)


@pytest.mark.parametrize("weights", ["whole", "offloaded"])
@pytest.mark.parametrize("trainable", [False, True])
def test_every_way_of_loading_computes_what_stock_transformers_does(weights, trainable, corpus, tmp_path):
    source, stock = save_model(tmp_path), tiny_model().bfloat16()
    stock.save_pretrained(source)
    settings = [f"model.pretrained_model_name_or_path={source}", f"data_local={corpus}", "max_seq_len=16"]
    job = recipes.check(load("continue_pretrain", [*settings, "model.peft_config.r=2"]), 1)
    model = load_model(job, source, LoadOptions(weights, torch.device("cpu"), torch.float32, trainable))
    expected = AutoModelForCausalLM.from_pretrained(source, **{stack.DTYPE: torch.float32})(token_ids()).logits
    torch.testing.assert_close(model(token_ids()).logits, expected)
    trained = {name.split(".")[-3] for name, weight in model.named_parameters() if weight.requires_grad}
    assert model.training == trainable and trained == ({"lora_A", "lora_B"} if trainable else set())


def test_a_replaced_forward_outlives_a_change_of_mode(source):
    """Gates replace the norms'. transformers 5's kernels from the hub would put the stock one back."""
    model = hub.load_model(source)
    model.model.norm.forward = torch.zeros_like
    assert not model.train().eval()(token_ids()).logits.any()

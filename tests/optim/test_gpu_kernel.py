"""AdamMini's kernels for GPUs. Without one, Triton interprets them, and compiles them for cards that are not here."""

import copy
import os
import subprocess
import sys
from collections import Counter
from unittest.mock import patch

import pytest
import torch
import transformers
from torch import nn

from composer_ext.models import hub
from composer_ext.optim import adam_mini
from composer_ext.optim.adam_mini import AdamMini
from composer_ext.parallel import layout
from tests.support import pretend
from tests.support.ranks import on_ranks

gpu_kernel = pytest.importorskip("composer_ext.optim.gpu_kernel")
FLOAT, HALF = torch.float32, torch.bfloat16
DTYPES = [(FLOAT, FLOAT), (FLOAT, HALF), (HALF, HALF), (HALF, FLOAT)]


def shards_of_the_middle(model):
    """As a rank of FSDP has them: they begin and end within a row."""
    return [
        layout.Shard(**{**vars(shard), "start": 700, "stop": 2900, "offset": 700}) if shard.stop > 3000 else shard
        for shard in STOCK_SHARDS(model)
    ]


STOCK_SHARDS = layout.shards


def compare_with_torch(device):
    for values_dtype, momentum_dtype in DTYPES:
        gpu_kernel.try_out(torch.device(device), values_dtype, momentum_dtype)
        torch.manual_seed(0)
        start = nn.Sequential(nn.Linear(1100, 3), nn.Linear(3, 2), nn.LayerNorm(5)).to(device, values_dtype)
        results = []
        for is_fused in (True, False):
            model = copy.deepcopy(start)
            optimizer = AdamMini(model, lr=1e-2, weight_decay=0.1, momentum_dtype=momentum_dtype)
            torch.manual_seed(1)
            with (
                patch.object(adam_mini, "_has_gpu_kernel", return_value=is_fused),
                patch.object(layout, "shards", shards_of_the_middle),
            ):
                for _ in range(3):
                    for weight in model.parameters():
                        weight.grad = torch.randn_like(weight)
                    optimizer.step()
            results.append(nn.utils.parameters_to_vector(model.parameters()).float())
        fused, plain = results
        assert (plain - nn.utils.parameters_to_vector(start.parameters())).abs().max() > 1e-2
        # The last bit of a float32 can tip a rounding to 16 bits.
        assert ((fused - plain).abs() > 1e-6).sum() <= 2 * (HALF in (values_dtype, momentum_dtype))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="the next test stands in for it")
def test_on_a_gpu_they_take_the_steps_that_torch_does():
    on_ranks(1, compare_with_torch, "cuda", gpu=True)


@pytest.mark.slow
@pytest.mark.each_stack
def test_interpreted_they_take_the_steps_that_torch_does():
    command = [sys.executable, "-c", f"import {__name__} as test; test.compare_with_torch('cpu')"]
    subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.slow
@pytest.mark.each_stack
@pytest.mark.parametrize(("capability", "is_half"), [(75, False), (90, True)])
def test_they_compile_for_a_card(capability, is_half, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = {"table": "*i64", "owners": "*i32", "scalars": "*fp32", "noise": "*i32"}
    values = {"HALF_VALUES": is_half, "HALF_MOMENTUM": is_half, "PERIOD": 1 << 22, "AT_ONCE": 1024}
    for kernel in (gpu_kernel._sum_squares, gpu_kernel._update):
        signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(
            kernel, signature, {name: values[name] for name in signature if name in values}
        )
        assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]


class CountedKernel:
    def __getitem__(self, grid):
        return lambda *_: pretend.counts.update(["launches"])


def counts_of_a_step(dtype, is_sharded):
    """On the shape of Llama-3.1-8B, with no values."""
    sizes = {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
    model = hub.empty_model(transformers.LlamaConfig(**sizes), dtype)
    for weight in model.parameters():
        weight.grad = pretend.tagged(torch.empty_like(pretend.tagged(weight)))
    with (
        pretend.pretended_gpu() as counts,
        patch.multiple(gpu_kernel, _sum_squares=CountedKernel(), _update=CountedKernel(), try_out=lambda *_: None),
        patch.object(adam_mini, "_is_sharded", return_value=is_sharded),
    ):
        optimizer = AdamMini(model, weight_decay=0.1)
        optimizer.step()
        counts.clear()
        optimizer.step()
    return Counter(counts)


@pytest.mark.parametrize(("dtype", "is_sharded"), [(FLOAT, False), (HALF, True)])
def test_a_step_on_an_8b_model_takes_few_launches_and_never_waits(dtype, is_sharded):
    [counts] = on_ranks(1, counts_of_a_step, dtype, is_sharded)
    assert 2 < counts["launches"] < 100 and counts["waits"] == 0

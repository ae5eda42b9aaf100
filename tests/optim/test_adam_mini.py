import copy
import importlib
import itertools
import os
import random
import subprocess
import sys
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
import transformers
from composer.distributed import dist_strategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from composer_ext import AdamMini
from composer_ext.optim import adam_mini, kernel
from composer_ext.optim.partition import Partition
from composer_ext.optim.update import tiles
from composer_ext.parallel import collectives, compat
from composer_ext.tensors import rounding
from tests.support.models import largest_difference, tiny_model, token_ids
from tests.support.ranks import on_ranks, teach_gloo_to_average
from tests.support.trainers import train_each, whole_weights

SETTINGS = {"lr": 1e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}


def fit(model, optimizer, steps, microbatches=1):
    for step in range(steps):
        ids = token_ids(12, 8, seed=step)[collectives.rank() :: collectives.world_size()]
        for part in ids.chunk(microbatches):
            (model(input_ids=part, labels=part).loss / microbatches).backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole_weights(model)


@pytest.mark.parametrize("changes", [{}, {"attention_bias": True, "tie_word_embeddings": False}])
@pytest.mark.parametrize("path", ["tiled", "compiled"])
def test_it_matches_the_published_package(changes, path, monkeypatch):
    monkeypatch.setattr(adam_mini, "_WORTH_COMPILING", 0 if path == "compiled" else 10**9)
    monkeypatch.setattr(kernel, "update", Mock(wraps=kernel.update))
    ours = tiny_model(head_dim=4, **changes)
    theirs = copy.deepcopy(ours)
    mine = AdamMini(ours, **SETTINGS)
    with patch("adam_mini.adam_mini.device", "cpu"), patch("torch.cuda.device_count", return_value=1):
        oracle = importlib.import_module("adam_mini").Adam_mini(
            theirs.named_parameters(), dim=32, n_heads=8, n_kv_heads=2, verbose=False, **SETTINGS
        )
        for step in range(20):
            ids = token_ids(seed=step)
            ours(input_ids=ids, labels=ids).loss.backward()
            for weight, twin in zip(ours.parameters(), theirs.parameters(), strict=True):
                twin.grad = weight.grad.clone()
            mine.step()
            oracle.step()
            mine.zero_grad()
    assert largest_difference(ours.state_dict(), theirs.state_dict()) < 1e-6
    assert kernel.update.called == (path == "compiled")


def family(name):
    if name == "llama":
        return tiny_model(num_attention_heads=14, hidden_size=28, head_dim=6, num_hidden_layers=2)
    if name == "gpt_neox":
        return tiny_model("gpt_neox", num_hidden_layers=1)
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=300, n_positions=16, n_embd=28, n_layer=1, n_head=7)
    ).eval()


def wrapped(model, how, **options):
    blocks = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    if how == "ddp":
        return DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")) if "HYBRID" in how else None
    if how.startswith("fsdp2"):
        teach_gloo_to_average()
        torch.cpu.Stream.record_event = lambda stream: torch.cpu.Event()  # With replicas, FSDP2 insists on an event.
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh or init_device_mesh("cpu", (dist.get_world_size(),)))
        return model
    return dist_strategy.FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy({type(blocks[0])}),
        device_id=torch.device("cpu"),
        sharding_strategy=ShardingStrategy[how.removesuffix("/flat")],
        use_orig_params=not how.endswith("/flat"),
        device_mesh=mesh,
        **options,
    )


def sharded_runs(cases):
    results = []
    for name, how in cases:
        inner = family(name)
        model = wrapped(inner, how) if how else inner
        optimizer = AdamMini(inner if how == "SHARD_GRAD_OP" else model, eps=1e-6, **SETTINGS)
        with patch.object(collectives, "sum_over_ranks", wraps=collectives.sum_over_ranks) as calls:
            optimizer.step()
        results.append((fit(model, optimizer, 4), calls.call_count))
    return results


@pytest.mark.parametrize("ranks", [3, 4])
@pytest.mark.slow
def test_the_update_is_the_same_under_every_sharding(ranks):
    ways = ["ddp", "FULL_SHARD", "FULL_SHARD/flat", "SHARD_GRAD_OP", "NO_SHARD", "fsdp2"]
    if ranks == 4:
        ways = ["FULL_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2/flat", "fsdp2", "fsdp2 HYBRID"]
    cases = list(itertools.product(["llama", "gpt_neox", "gpt2"], ways))
    alone = {name: sharded_runs([(name, None)])[0][0] for name, _ in cases}
    for (name, how), (weights, calls) in zip(cases, on_ranks(ranks, sharded_runs, cases)[-1], strict=True):
        assert largest_difference(weights, alone[name]) < 1e-5, (name, how)
        assert calls == (0 if how in ("ddp", "NO_SHARD") else 1)


def compiled_and_plain(cases):
    plain = sharded_runs(cases)
    torch.set_num_threads(3)
    compiled = []
    for case in cases:
        with (
            patch.object(adam_mini, "_WORTH_COMPILING", 0),
            patch.object(kernel, "update", wraps=kernel.update) as update,
        ):
            compiled += sharded_runs([case])
        assert update.call_count == 4, case
    return list(zip(plain, compiled, strict=True))


def test_the_compiled_kernel_changes_nothing():
    cases = [("gpt2", None), ("gpt_neox", "NO_SHARD"), ("llama", "NO_SHARD/flat")]
    for (plain, _), (compiled, _) in on_ranks(1, compiled_and_plain, cases)[0]:
        assert largest_difference(plain, compiled) < 1e-5


def offloaded_without_a_cpu_backend():
    dist.init_process_group("cuda:gloo", rank=int(os.environ["RANK"]), world_size=2)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    # This group stands in for the GPUs, over which FSDP itself would talk.
    options = {"process_group": dist.new_group(backend="gloo"), "cpu_offload": torch.distributed.fsdp.CPUOffload(True)}
    with compat.fsdp_wrapping(on_cpu=True):
        model = wrapped(family("llama"), "FULL_SHARD", **options)
    assert isinstance(model, FullyShardedDataParallel)
    return fit(model, AdamMini(model, eps=1e-6, **SETTINGS), 4, microbatches=2)


def test_offload_works_when_the_default_group_has_no_cpu_backend():
    weights = on_ranks(2, offloaded_without_a_cpu_backend, initialize=False)[0]
    assert largest_difference(weights, sharded_runs([("llama", None)])[0][0]) < 1e-5


def test_under_composer_with_offload_groups_and_a_frozen_weight():
    cases = [{"optimizer": "adam_mini", "fsdp": fsdp} for fsdp in (None, {"cpu_offload": True})]
    assert largest_difference(*on_ranks(2, train_each, *cases)[0]) < 1e-5


def step_sizes(model, name):
    """Return, for each element of a weight, the scale by which a first step multiplies its gradient."""
    weight = model.get_parameter(name)
    before, weight.grad = weight.detach().clone(), torch.rand_like(weight) + 0.5
    AdamMini(model, lr=1.0).step()
    return (before - weight.detach()) / weight.grad


def runs_of_equal_rows(scales):
    assert torch.allclose(scales, scales[:, :1].expand_as(scales), rtol=1e-5)
    edges = [0, *(row for row in range(1, len(scales)) if abs(scales[row, 0] - scales[row - 1, 0]) > 2e-6), len(scales)]
    return [stop - start for start, stop in itertools.pairwise(edges)]


def fused(name):
    torch.manual_seed(0)
    falcon = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    if name == "mpt":
        from llmfoundry.models.mpt import MPTConfig, MPTForCausalLM

        attention = {"attn_impl": "torch", "attn_type": "grouped_query_attention", "kv_n_heads": 2}
        config = MPTConfig(d_model=16, n_heads=4, n_layers=1, vocab_size=50, attn_config=attention)
        return MPTForCausalLM(config), "transformer.blocks.0.attn.Wqkv.weight"
    if name == "gpt2":
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=4)
        ), "transformer.h.0.attn.c_attn.weight"
    if name == "neox":
        return tiny_model("gpt_neox", hidden_size=16), "gpt_neox.layers.0.attention.query_key_value.weight"
    options = {"new_decoder_architecture": True, "num_kv_heads": 2} if name == "falcon grouped" else {}
    model = transformers.FalconForCausalLM(transformers.FalconConfig(**falcon, **options))
    return model, "transformer.h.0.self_attention.query_key_value.weight"


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("gpt2", "qqqqkkkkvvvv"),
        ("neox", "qkvqkvqkvqkv"),
        ("falcon", "qqqqkv"),
        ("falcon grouped", "qqkvqqkv"),
        pytest.param("mpt", "qqqqkkvv", marks=pytest.mark.pinned),
    ],
)
def test_fused_attention_has_a_block_for_each_query_or_key_head_and_each_value_row(name, order):
    scales = step_sizes(*fused(name))
    expected = [size for role in order for size in ([1] * 4 if role == "v" else [4])]
    assert runs_of_equal_rows(scales.T if name == "gpt2" else scales) == expected


def test_lora_and_a_head_size_of_its_own():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tiny_model(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    lines = {
        line.split()[0].split("0.self_attn.")[-1]: line.split()[-2:] for line in AdamMini(model).describe().splitlines()
    }
    assert lines["q_proj.lora_B.default.weight"] == ["8", "head"]
    assert lines["q_proj.lora_A.default.weight"] == ["2", "output"]
    assert lines["v_proj.lora_B.default.weight"] == ["16", "output"]
    before = whole_weights(model)
    after = fit(model, AdamMini(model, **SETTINGS), 3)
    assert all(("lora" in name) != torch.equal(before[name], after[name]) for name in before)


def test_a_convolutional_model_trains_in_either_memory_format():
    results = []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 2)]
        model = nn.Sequential(*layers).to(memory_format=memory_format)
        model.unused = nn.Parameter(torch.ones(3, 3))
        images, labels = torch.randn(16, 3, 4, 4), torch.randint(2, (16,))
        optimizer = AdamMini(model, lr=0.02, weight_decay=0.1)
        for _ in range(30):
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(images), labels)).backward()
            optimizer.step()
        assert loss < 0.05
        assert model.unused.eq(1).all()
        results.append(whole_weights(model))
    assert largest_difference(*results) < 1e-4


def test_tiles_cover_any_run_once():
    rng = random.Random(0)
    for _ in range(300):
        width, limit = rng.randint(1, 9), rng.randint(1, 30)
        start, stop = sorted(rng.choices(range(10 * width), k=2))
        found = list(tiles(Partition("output", width, 10), start, stop, limit))
        assert [i for tile in found for i in range(stop - start)[tile.elements]] == list(range(stop - start))
        for tile in found:
            positions = range(start, stop)[tile.elements]
            assert len(positions) <= limit
            assert sorted({position // width for position in positions}) == list(range(10)[tile.moments])


def test_bfloat16_keeps_updates_that_rounding_to_nearest_loses():
    model = nn.Linear(256, 256, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    optimizer = AdamMini(model, lr=1e-4)
    assert torch.tensor(1 - 1e-4).bfloat16() == 1
    for _ in range(200):
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step()
    assert optimizer.state[model.weight]["exp_avg"].dtype == torch.bfloat16
    assert model.weight.float().mean().item() == pytest.approx(0.98, abs=3e-4)


def test_stochastic_rounding_leaves_special_and_exact_values_alone():
    nan = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    values = torch.cat([torch.tensor([0.0, -1.5, float("inf"), float("-inf")]), nan])
    target = torch.empty(5, dtype=torch.bfloat16)
    rounding.store(target, values.clone(), "key", 0)
    torch.testing.assert_close(target.float(), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("weights", "momentum"), [(torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, torch.float32)]
)
def test_it_trains_saves_and_resumes_under_the_hugging_face_trainer(weights, momentum, tmp_path):
    def run(folder, checkpoint=None):
        model = tiny_model().to(weights)
        options = transformers.TrainingArguments(
            folder,
            max_steps=6,
            save_steps=3,
            per_device_train_batch_size=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        rows = [{"input_ids": ids, "labels": ids} for ids in token_ids(8)]
        optimizer = AdamMini(model, momentum_dtype=momentum, **SETTINGS)
        transformers.Trainer(model, options, train_dataset=rows, optimizers=(optimizer, None)).train(checkpoint)
        return model.state_dict()

    unbroken = run(str(tmp_path / "a"))
    assert largest_difference(unbroken, run(str(tmp_path / "b"), str(tmp_path / "a" / "checkpoint-3"))) == 0
    assert largest_difference(unbroken, tiny_model().to(weights).state_dict()) > 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gpt_neox", "gpt2"])
def test_a_gpu_takes_the_same_steps(name):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    models = family(name), family(name).to(device)
    optimizers = [AdamMini(model, **SETTINGS) for model in models]
    for _ in range(5):
        for weight, twin in zip(*(model.parameters() for model in models), strict=True):
            weight.grad = torch.randn_like(weight)
            twin.grad = weight.grad.to(device, copy=True)
        for optimizer in optimizers:
            optimizer.step()
    assert largest_difference(*map(whole_weights, models)) < 1e-6


def test_mistakes_are_refused():
    model = tiny_model()
    with pytest.raises(TypeError, match="from the model"):
        AdamMini(model.parameters())
    with pytest.raises(ValueError, match="betas"):
        AdamMini(model, betas=(0.9, 1.0))
    with pytest.raises(ValueError, match="does not fit"):
        AdamMini(model).load_state_dict(AdamMini(tiny_model(intermediate_size=40)).state_dict())


@pytest.mark.slow
def test_using_the_optimizer_or_prune_imports_no_composer():
    code = (
        "import sys; from composer_ext import AdamMini, prune; from tests.support.models import tiny_model, token_ids;"
        "AdamMini(prune(tiny_model(), {'intermediate_size': 8}, token_ids())).step();"
        "assert not {'composer', 'llmfoundry'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_stacked_experts_have_a_block_for_each_row_and_an_older_state_is_spread_over_them():
    model = tiny_model("granitemoe", num_local_experts=4, num_key_value_heads=2)
    optimizer = AdamMini(model)
    state = copy.deepcopy(optimizer.state_dict())
    stacked = [name for name, weight in model.named_parameters() if weight.ndim == 3]

    def blocks(state):
        return state["param_groups"][0]["adam_mini"]["weights"]

    assert {len(blocks(state)[name]["second_moment"]) for name in stacked} == {4 * 2 * 48, 4 * 32}
    for name in stacked:
        blocks(state)[name]["second_moment"] = torch.arange(4.0)
    optimizer.load_state_dict(state)
    for name in stacked:
        by_expert = blocks(optimizer.state_dict())[name]["second_moment"].view(4, -1)
        assert by_expert.shape[1] in (2 * 48, 32) and (by_expert == torch.arange(4.0)[:, None]).all()

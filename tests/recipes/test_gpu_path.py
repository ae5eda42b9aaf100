"""What a run does on GPUs, as far as CPU ranks and stand-ins for torch.cuda can show."""

from collections import Counter
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from composer_ext import machine, recipes
from composer_ext.config.load import load
from composer_ext.data.batching import microbatches
from composer_ext.memory import offload
from composer_ext.objectives.causal_lm import CausalLM
from composer_ext.optim.adam_mini import AdamMini
from composer_ext.parallel import runtime
from composer_ext.planning.plan import Limits
from composer_ext.planning.search import planner_for
from composer_ext.report.history import read_lines
from tests.support.models import largest_difference, save_model
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, summary, tiny, weights


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("7b"))
    sizes = {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 11008, "vocab_size": 32000}
    sizes.update(num_attention_heads=32, num_key_value_heads=32, head_dim=128, tie_word_embeddings=False)

    def planner(gibibytes, *overrides):
        settings = [f"model.pretrained_model_name_or_path={folder}", "max_seq_len=64", *overrides]
        settings += [f"model.config_overrides.{key}={size}" for key, size in sizes.items()]
        return planner_for(recipes.check(load("finetune", settings), 1), gibibytes << 30, 512 << 30)

    return planner


@pytest.mark.parametrize("precision", ["amp_bf16", "fp32"])
def test_the_plan_knows_that_cpu_offload_on_one_gpu_leaves_the_gradients_there(precision, planner):
    plan = planner(24, "fsdp_config.cpu_offload=true", f"precision={precision}").as_written()
    assert 25 < plan.peak / 2**30 < 33 and not plan.fits


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_the_plan_offers_bfloat16_weights_only_to_a_card_that_has_them(has_bfloat16, planner, monkeypatch):
    monkeypatch.setattr(machine, "has_bfloat16", lambda on_gpu: has_bfloat16)
    short_of_room = planner(16)
    short_of_room.limits = Limits(host=48 << 30, device=16 << 30, disk=1 << 30)
    plan = short_of_room.fastest()
    assert ("model.master_weights_dtype" in plan.overrides, plan.fits) == (has_bfloat16, has_bfloat16)


def test_a_gpu_takes_short_chats_in_few_microbatches():
    lengths = [230, 200, 170, 150, 120, 110, 100, 90, 85, 80, 70, 60, 50, 45, 40, 30]
    on_cpu, on_gpu = (
        microbatches.Layout(1024, 4, True, free_padding=free) for free in (0, microbatches.FREE_PADDING_ON_GPU)
    )
    assert (len(on_cpu.divide(lengths)), len(on_gpu.divide(lengths))) == (6, 2)


def counting_waits(command):
    """Count, within the forward passes, what would make the host wait for a GPU. Count the optimizer's collectives."""
    counts, forward, step = Counter(), CausalLM.forward, AdamMini.step

    def counted(owner, name, label):
        stock = getattr(owner, name)
        return patch.object(owner, name, lambda *given, **named: counts.update([label]) or stock(*given, **named))

    def counted_forward(self, batch):
        if not self.training:
            return forward(self, batch)
        with counted(torch.Tensor, "nonzero", "nonzero"):
            counts["forward"] += 1
            return forward(self, batch)

    def counted_step(self, closure=None):
        if self._scaled is None:  # It is the Trainer's own, which finds no gradient.
            return step(self, closure)
        with counted(dist, "all_reduce", "all_reduce"):
            counts["part"] += 1
            return step(self)

    with (
        patch.object(CausalLM, "forward", counted_forward),
        patch.object(AdamMini, "step", counted_step),
        patch.object(offload, "BUCKET", 3000),
    ):
        run_all(command)
    return dict(counts)


def test_no_microbatch_searches_for_its_labels_and_no_offloaded_bucket_makes_a_collective(
    pruned, source, corpus, tmp_path
):
    counts, _ = on_ranks(2, counting_waits, tiny("prune", source, corpus, tmp_path, "memory.offload=cpu"))
    assert counts.keys() == {"forward", "part"} and counts["part"] > 3 * 6
    assert largest_difference(weights(tmp_path), weights(pruned)) < 1e-5


def seeing_dtypes(*commands):
    seen = set()
    linear = torch.nn.functional.linear

    def watched(hidden, weight, bias=None):
        if weight.requires_grad and type(weight) in (torch.Tensor, torch.nn.Parameter):  # Not the planner's fakes.
            seen.add(weight.dtype)
        return linear(hidden, weight, bias)

    with patch.object(torch.nn.functional, "linear", watched):
        run_all(*commands)
    return seen


@pytest.mark.parametrize(
    "recipe", ["prune", *(pytest.param(name, marks=pytest.mark.slow) for name in ("shear", "finetune", "spin"))]
)
def test_fsdp_with_bfloat16_parameters_which_is_a_gpus_default(recipe, source, corpus, examples, tmp_path):
    """Rounding differs between layouts, so the updates must agree in direction, and the weights stay float32."""

    def command(name, *overrides):
        data = examples if recipe in ("finetune", "spin") else corpus
        own = {
            "prune": ["prune.method=magnitude"],
            "shear": ["prune.target=null"],
            "spin": ["spin.rounds=1", "spin.temperature=0"],
        }
        return tiny(
            recipe, source, data, tmp_path / name, "device_train_microbatch_size=1", *own.get(recipe, []), *overrides
        )

    default = runtime.Runtime(SimpleNamespace(_device=torch.device("cuda")), "amp_bf16").mixed_precision({})
    as_on_a_gpu = [
        "precision=amp_bf16",
        *(f"fsdp_config.mixed_precision.{key}={dtype}" for key, dtype in default.items()),
    ]
    on_ranks(1, run_all, command("autocast", "precision=amp_bf16", "fsdp_config=null"))
    start = load_file((tmp_path / "autocast" / "cut" if recipe == "prune" else source) / "model.safetensors")

    def update(name):
        return torch.cat([(weight - start[key]).flatten() for key, weight in weights(tmp_path / name).items()])

    for ranks in (1, 2):
        assert on_ranks(ranks, seeing_dtypes, command(str(ranks), *as_on_a_gpu))[0] == {torch.bfloat16}
        assert {weight.dtype for weight in weights(tmp_path / str(ranks)).values()} == {torch.float32}
        assert torch.cosine_similarity(update(str(ranks)), update("autocast"), dim=0) > (
            0.8 if recipe == "spin" else 0.98
        )
        assert summary(tmp_path / str(ranks))["precision"] == "amp_bf16"
        if recipe == "spin":  # The opponent must be scored as the policy computes, or the first margin is not 0.
            rows = read_lines(tmp_path / str(ranks) / "metrics.jsonl")
            assert abs(next(row["loss/train/margin"] for row in rows if "loss/train/margin" in row)) < 0.05

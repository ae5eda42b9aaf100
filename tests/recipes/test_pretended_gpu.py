"""Every recipe on a pretended CUDA device, which fails on mixed devices and counts what a step costs."""

import pytest
import torch

from tests.support import pretend
from tests.support.models import largest_difference, questions, write_records
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, summary, tiny, weights

slow = pytest.mark.slow
LORA = "model.peft_config.r=2"


def counted(recipe, source, data, folder, *settings):
    command = tiny(recipe, source, data, folder, "precision=auto", "max_duration=3ba", "eval_sequences=2", *settings)
    [counts] = on_ranks(1, pretend.counted_steps, command)
    assert (summary(folder)["device"], summary(folder)["precision"]) == ("cuda", "amp_bf16")
    return counts


def what_it_sees():
    with pretend.pretended_gpu() as counts:
        on_gpu = torch.ones(100).to("cuda")
        with pytest.raises(RuntimeError, match="same device"):
            on_gpu + torch.ones(100)
        assert (on_gpu * 2).sum().item() == 200 and on_gpu[:5].device.type == "cuda"
        return dict(counts)


def test_the_device_sees_mixed_devices_bytes_waits_and_launches():
    [counts] = on_ranks(1, what_it_sees)
    assert (counts["bytes"], counts["waits"], counts["launches"]) == (400, 2, 3)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("finetune", []),
        pytest.param("finetune", [LORA, "model.load_in_4bit=true", "optimizer.lr=auto"], marks=slow),
        pytest.param("prune", [], marks=slow),
        pytest.param("prune", ["prune.target=null", "prune.target.parameters=80%", "fsdp_config=null"], marks=slow),
        pytest.param("prune", ["export.formats=[q4_0,fp8]", "prune.target.vocab_size=auto"], marks=slow),
        pytest.param("shear", [], marks=slow),
        pytest.param("continue_pretrain", ["model.master_weights_dtype=bf16"], marks=slow),
        pytest.param("distill", ["distill.teacher={source}"], marks=slow),
        pytest.param("spin", ["spin.rounds=1"], marks=slow),
        pytest.param("dpo", [LORA], marks=slow),
    ],
)
def test_a_step_waits_at_most_twice(recipe, settings, source, corpus, examples, tmp_path):
    data = examples if recipe in ("finetune", "spin") else corpus
    if recipe == "dpo":
        pairs = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "owl"} for row in questions(40)]
        data = write_records(tmp_path / "pairs.jsonl", pairs)
    settings = [setting.format(source=source) for setting in settings]
    counts = counted(recipe, source, data, tmp_path / "run", "device_train_microbatch_size=1", *settings)
    # The rate finder reads a loss of its own after each step.
    assert max(step["waits"] for step in counts.steps[-2:]) <= 2, counts.waits_in_steps


@slow
def test_packed_attention_gives_the_weights_that_a_cpu_gets(source, examples, tmp_path):
    on_ranks(1, run_all, tiny("finetune", source, examples, tmp_path / "cpu", "finetune.packing=false"))
    on_ranks(1, pretend.counted_steps, tiny("finetune", source, examples, tmp_path / "gpu"))
    assert largest_difference(weights(tmp_path / "gpu"), weights(tmp_path / "cpu")) < 1e-5


@slow
def test_offload_changes_no_weight_and_moves_16_bits_through_pinned_memory(source, corpus, tmp_path):
    def run(name, *settings):
        settings = ["fsdp_config=null", "device_train_microbatch_size=1", *settings]
        return counted("continue_pretrain", source, corpus, tmp_path / name, *settings).steps[-1]

    run("none")
    gradients, streamed = run("cpu", "memory.offload=cpu"), run("weights", "memory.offload_weights=true")
    for name in ("cpu", "weights"):
        assert largest_difference(weights(tmp_path / name), weights(tmp_path / "none")) < 1e-4
    whole = weights(tmp_path / "none")
    in_blocks = sum(weight.numel() for name, weight in whole.items() if "_proj" in name)
    others = sum(weight.numel() for weight in whole.values()) - in_blocks
    a_pass = 4 * (2 * in_blocks + 4 * others)  # For each of four microbatches.
    assert gradients["bytes"] - gradients["unpinned bytes"] == a_pass + 12 * (in_blocks + others)
    assert streamed["bytes"] - streamed["unpinned bytes"] <= 3 * a_pass
    assert max(step["unpinned bytes"] / step["bytes"] for step in (gradients, streamed)) < 0.05

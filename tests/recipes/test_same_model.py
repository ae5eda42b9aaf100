"""One YAML trains the same model on one rank or many, under any fsdp_config."""

import pytest
from safetensors.torch import load_file

from tests.support.models import largest_difference, save_model, tiny_model
from tests.support.ranks import on_ranks
from tests.support.recipes import assert_trained, run_all, summary, tiny, weights

STRATEGY = "fsdp_config.sharding_strategy"
ON_ONE_AND_TWO = [
    ["fsdp_config=null"],
    [f"{STRATEGY}=FULL_SHARD"],
    [f"{STRATEGY}=SHARD_GRAD_OP", "device_train_microbatch_size=1"],
    [f"{STRATEGY}=NO_SHARD", "fsdp_config.fallback=local"],
    ["fsdp_config=null", "memory.activation_checkpointing=true", "device_train_microbatch_size=3"],
    ["fsdp_config.activation_checkpointing=true", "fsdp_config.offload_to_cpu=false"],
    ["fsdp_config.use_orig_params=false", "memory.activation_checkpointing=true"],
    ["fsdp_config.cpu_offload=true", "device_train_microbatch_size=1"],
]
VARIANTS = {
    # On one rank every strategy is NO_SHARD, and the reference itself has no FSDP.
    1: ON_ONE_AND_TWO[3:],
    2: ON_ONE_AND_TWO,
    3: [[]],  # Three ranks do not divide the batch of four.
    4: [
        [f"{STRATEGY}=HYBRID_SHARD", "fsdp_config.data_parallel_shard_degree=2"],
        ["fsdp_config.data_parallel_shard_degree=1", "fsdp_config.data_parallel_replicate_degree=4"],
    ],
}


def assert_same(folder, reference, label):
    assert largest_difference(weights(folder), weights(reference)) < 1e-5, label
    for name, model in summary(reference)["models"].items():
        assert summary(folder)["models"][name]["loss"] == pytest.approx(model["loss"], abs=1e-4), label


@pytest.mark.parametrize("ranks", [1, *(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (2, 3, 4))])
def test_pruning_gives_the_same_weights(ranks, pruned, source, corpus, tmp_path):
    variants = {tmp_path / str(number): variant for number, variant in enumerate(VARIANTS[ranks])}
    on_ranks(ranks, run_all, *(tiny("prune", source, corpus, folder, *variant) for folder, variant in variants.items()))
    for folder, variant in variants.items():
        assert_same(folder, pruned, variant)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        pytest.param(
            "prune",
            ["optimizer.name=decoupled_adamw", "optimizer.eps=1e-6", "prune.target.hidden_size=24"],
            marks=pytest.mark.slow,
        ),
        (
            "prune",
            ["prune.method=magnitude", "algorithms.gradient_clipping={clipping_type: value, clipping_threshold: 0.01}"],
        ),
        pytest.param(
            "shear", ["prune.target.hidden_size=24", "eval_interval=2ba", "prune.shear.lr=0.3"], marks=pytest.mark.slow
        ),
        (
            "continue_pretrain",
            ["eval_interval=2ba", "mixture.dynamic=true", "mixture.reference_losses={pets: 5, sums: 9}"],
        ),
    ],
)
def test_other_recipes_give_the_same_weights(recipe, settings, source, corpus, tmp_path):
    on_ranks(1, run_all, tiny(recipe, source, corpus, tmp_path / "one", *settings, "fsdp_config=null"))
    sharded = [*settings, "fsdp_config.activation_checkpointing=true", "device_train_microbatch_size=1"]
    on_ranks(2, run_all, tiny(recipe, source, corpus, tmp_path / "two", *sharded))
    assert_same(tmp_path / "two", tmp_path / "one", recipe)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", ["null", "true"])
def test_a_source_in_half_precision_with_a_frozen_embedding(reentrant, corpus, tmp_path):
    source = save_model(tmp_path / "source")
    tiny_model().half().save_pretrained(source)
    frozen = "optimizer.disable_grad=embed_tokens"
    on_ranks(1, run_all, tiny("continue_pretrain", source, corpus, tmp_path / "one", frozen, "fsdp_config=null"))
    recomputed = f"fsdp_config={{activation_checkpointing: true, activation_checkpointing_reentrant: {reentrant}}}"
    on_ranks(2, run_all, tiny("continue_pretrain", source, corpus, tmp_path / "two", frozen, recomputed))
    assert_same(tmp_path / "two", tmp_path / "one", reentrant)
    assert_trained(tmp_path / "two", start=source)


def test_computing_in_bfloat16_does_not_round_the_source(source, corpus, tmp_path):
    on_ranks(1, run_all, tiny("prune", source, corpus, tmp_path, "precision=amp_bf16", "prune.target=null"))
    assert largest_difference(*(load_file(folder / "model.safetensors") for folder in (tmp_path / "cut", source))) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ON_ONE_AND_TWO)
def test_a_gpu_gives_the_same_weights(variant, pruned, source, corpus, tmp_path):
    on_ranks(1, run_all, tiny("prune", source, corpus, tmp_path, *variant), gpu=True)
    assert largest_difference(weights(tmp_path), weights(pruned)) < 1e-4

"""Models larger than the device: offloaded weights, a cut that streams, a stored teacher, and sharded loading."""

import os
from unittest.mock import patch

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from composer_ext.loading import models as loader
from composer_ext.memory.weights import OffloadedWeights
from composer_ext.parallel import collectives
from composer_ext.planning.plan import Plan
from composer_ext.pruning.refit import descent
from composer_ext.pruning.refit.state import PruningState
from composer_ext.resumable.tensor_store import TensorStore
from composer_ext.training import stored_teacher
from tests.support.models import largest_difference, save_model, tiny_model
from tests.support.ranks import Ranks, on_ranks
from tests.support.recipes import assert_trained, loaded_batches, run_all, said_by, summary, tiny, weights

WEIGHTS, PRECOMPUTE = "memory.offload_weights=true", "distill.precompute=true"
SHARD = "fsdp_config.sharding_strategy=FULL_SHARD"


def with_copies(*commands):
    """A CPU would compute from the weights in place."""
    with patch.object(OffloadedWeights, "_needs_copy", lambda *_: True):
        run_all(*commands)


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_main_job_gives_its_plain_weights_with_them_offloaded(gpu, pruned, source, corpus, tmp_path):
    on_ranks(
        1, with_copies, tiny("prune", source, corpus, tmp_path, WEIGHTS, "device_train_microbatch_size=1"), gpu=gpu
    )
    assert largest_difference(weights(tmp_path), weights(pruned)) < (1e-4 if gpu else 1e-5)
    assert [each["answers"] for each in summary(tmp_path)["models"].values()] == [
        each["answers"] for each in summary(pruned)["models"].values()
    ]
    assert not any(path.name in (".cutting", ".teacher") for path in tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("finetune", ["finetune.packing=true", "optimizer.lr=auto"]),
        ("finetune", ["model.peft_config.r=2", "optimizer.lr=1e-2"]),
        ("finetune", ["model.master_weights_dtype=bf16"]),
        ("spin", ["spin.rounds=1"]),
    ],
    ids=["packing", "lora", "bf16", "spin"],
)
def test_every_recipe_gives_its_plain_weights_with_them_offloaded(recipe, settings, examples, tmp_path):
    source = save_model(tmp_path / "source")
    tiny_model().bfloat16().save_pretrained(source)

    def commands(folder, *overrides):
        command = tiny(recipe, source, examples, tmp_path / folder, "scheduler=null", *settings, *overrides)
        return [command] if recipe == "spin" or folder == "plain" else [[*command, "max_duration=3ba"], command]

    on_ranks(1, run_all, *commands("plain", "fsdp_config=null"), *commands("in files", WEIGHTS))
    on_ranks(1, with_copies, *commands("on the host", WEIGHTS, "memory.offload=cpu"))
    folders = ["in files", "on the host"]
    if "bf16" not in settings[0]:  # Its gradients are rounded as the ranks add them up.
        on_ranks(2, with_copies, *commands("two", WEIGHTS, "fsdp_config=null"), *commands("sharded", WEIGHTS, SHARD))
        folders += ["two", "sharded"]
    assert_trained(tmp_path / "plain", start=source)
    rate = summary(tmp_path / "plain").get("learning_rate")  # The probe takes a high one, which magnifies rounding.
    for folder in folders:
        tolerance = max(1e-4, (rate or 0) / 100) if folder in ("two", "sharded") else 1e-5
        assert largest_difference(weights(tmp_path / folder), weights(tmp_path / "plain")) < tolerance, folder
        assert summary(tmp_path / folder).get("learning_rate") == rate
        assert recipe == "spin" or loaded_batches(tmp_path / folder) == [3]


def killed_after(entries, command):
    write = TensorStore.__setitem__

    def write_then_die(self, entry, tensors):
        write(self, entry, tensors)
        if len(list(self.folder.iterdir())) >= entries:
            os._exit(9)

    with patch.object(TensorStore, "__setitem__", write_then_die), patch.object(stored_teacher, "_ENTRY_BYTES", 1):
        run_all(command)


def counting(owner, name, *commands):
    with patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as calls:
        run_all(*commands)
    return calls.call_count


def counting_descents(command):
    return counting(descent, "fit_mlp", command)


def counting_solves(command):
    with patch.object(torch.linalg, "lu_factor_ex", side_effect=torch.linalg.lu_factor_ex) as calls:
        run_all(command)
    return calls.call_count


def damage(folder):
    file = folder / "tensors.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")


@pytest.mark.parametrize(
    ("ranks", "damaged", "layers_left"),
    [
        (1, None, 1),
        pytest.param(2, None, 1, marks=pytest.mark.slow),
        pytest.param(1, "layer-0", 2, marks=pytest.mark.slow),
    ],
)
def test_a_killed_cut_goes_on_at_its_layer(ranks, damaged, layers_left, pruned, source, corpus, tmp_path):
    command = tiny("prune", source, corpus, tmp_path, "fsdp_config=null")
    assert Ranks(1, killed_after, 2, command).wait()[0] == [9]
    if damaged:
        damage(next(tmp_path.glob(f".cutting/*/{damaged}")))
    assert on_ranks(ranks, counting_descents, command) == [layers_left] * ranks
    assert largest_difference(weights(tmp_path), weights(pruned)) <= (0 if ranks == 1 else 1e-5)
    assert not (tmp_path / ".cutting").exists()


@pytest.mark.slow
def test_a_cut_under_other_settings_does_not_use_the_killed_ones_layers(pruned, source, corpus, tmp_path):
    command = tiny("prune", source, corpus, tmp_path, "fsdp_config=null")
    assert Ranks(1, killed_after, 2, [*command, "prune.calibration_sequences=8"]).wait()[0] == [9]
    assert on_ranks(1, counting_descents, command) == [2]
    assert largest_difference(weights(tmp_path), weights(pruned)) == 0


@pytest.mark.slow
def test_a_start_under_other_settings_leaves_the_killed_cuts_layers(pruned, source, corpus, tmp_path):
    command = tiny("prune", source, corpus, tmp_path, "fsdp_config=null")
    assert Ranks(1, killed_after, 2, [*command, "global_train_batch_size=2"]).wait()[0] == [9]
    assert Ranks(1, killed_after, 1, [*command, "prune.calibration_sequences=8"]).wait()[0] == [9]
    assert on_ranks(1, counting_descents, command) == [1]
    assert largest_difference(weights(tmp_path), weights(pruned)) == 0


def test_what_follows_a_damaged_entry_is_never_used_again(tmp_path):
    def start():
        return PruningState(TensorStore(tmp_path, "settings"))

    tensors = {"weight": torch.ones(2)}
    for entry in "abc":
        start().save(entry, tensors)
    damage(next(tmp_path.glob("*/b")))
    killed = start()
    assert [killed.restore(entry, tensors) for entry in "ab"] == [True, False]
    killed.save("b", tensors)
    last = start()
    assert [last.restore(entry, tensors) for entry in "abc"] == [True, True, False]


@pytest.mark.slow
def test_only_one_rank_solves(source, corpus, tmp_path):
    assert on_ranks(2, counting_solves, tiny("prune", source, corpus, tmp_path, "max_duration=0ba")) == [4, 0]


def counting_teachers_runs(command):
    return counting(stored_teacher.StoredTeacher, "_compute", command)


def test_a_stored_teacher_gives_the_same_weights_through_a_kill_and_damage(pruned, source, corpus, tmp_path):
    command = tiny("prune", source, corpus, tmp_path, PRECOMPUTE, "fsdp_config=null")
    assert Ranks(1, killed_after, 4, command).wait()[0] == [9]
    damage(next(tmp_path.glob(".teacher/*/*")))
    assert on_ranks(1, counting_teachers_runs, command) == [3]
    assert largest_difference(weights(tmp_path), weights(pruned)) == 0
    assert not (tmp_path / ".teacher").exists()


@pytest.mark.slow
def test_a_teacher_stored_in_another_precision_is_run_again(source, corpus, tmp_path):
    teacher = save_model(tmp_path / "teacher", hidden_size=64)
    plain, stored = (
        tiny("distill", source, corpus, tmp_path / name, f"distill.teacher={teacher}") for name in ("plain", "stored")
    )
    assert Ranks(1, killed_after, 2, [*stored, PRECOMPUTE, "precision=amp_bf16"]).wait()[0] == [9]
    on_ranks(1, run_all, plain, [*stored, PRECOMPUTE])
    assert largest_difference(weights(tmp_path / "stored"), weights(tmp_path / "plain")) == 0


@pytest.mark.slow
@pytest.mark.parametrize("duration", ["1ep", "700tok", "22sp"])
def test_a_stored_teacher_serves_chats_the_rate_finder_and_any_ranks(duration, source, examples, tmp_path):
    teacher = save_model(tmp_path / "teacher", "gemma2", hidden_size=64)
    settings = [f"distill.teacher={teacher}", "max_seq_len=64", "optimizer.lr=auto", "scheduler=null"]
    settings += ["train_subset_num_batches=7", f"max_duration={duration}"]
    plain, stored = (tiny("distill", source, examples, tmp_path / name, *settings) for name in ("plain", "stored"))
    on_ranks(1, run_all, plain)
    on_ranks(2, run_all, [*stored, PRECOMPUTE, "max_duration=2ba"], [*stored, PRECOMPUTE])
    assert_trained(tmp_path / "plain", start=source)
    assert largest_difference(weights(tmp_path / "stored"), weights(tmp_path / "plain")) < 1e-4


def test_a_stored_teacher_is_refused_where_the_samples_are_not_known(source, corpus, tmp_path):
    code, output = said_by(tiny("prune", source, corpus, tmp_path, PRECOMPUTE, "mixture.dynamic=true"))
    assert code == 2 and "distill.precompute: with mixture.dynamic" in output


def with_a_sharded_reference(command):
    with patch.object(Plan, "shards_reference", True):
        return counting(loader, "fully_shard", command)


@pytest.mark.slow
@pytest.mark.each_stack
def test_self_play_can_shard_its_reference_model(source, examples, tmp_path):
    settings = ["spin.rounds=1", "spin.generation_batch_size=1", "spin.prompts=7"]
    on_ranks(1, run_all, tiny("spin", source, examples, tmp_path / "one", *settings))
    assert all(
        on_ranks(2, with_a_sharded_reference, tiny("spin", source, examples, tmp_path / "two", *settings, SHARD))
    )
    assert largest_difference(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-5


def failing_within_a_sharded_reference(command):
    forward = LlamaMLP.forward

    def fail_on_rank_0(self, hidden):
        if collectives.rank() == 0 and type(hidden) is torch.Tensor:  # The plan's tensors are fake.
            raise MemoryError
        return forward(self, hidden)

    with patch.object(Plan, "shards_reference", True), patch.object(LlamaMLP, "forward", fail_on_rank_0):
        code, output = said_by(command)
    os._exit(40 + code if "Out of memory" in output else 1)


@pytest.mark.slow
def test_a_rank_that_runs_out_of_memory_in_a_sharded_reference_says_so(source, examples, tmp_path):
    command = tiny("spin", source, examples, tmp_path, "spin.rounds=1", SHARD, "dist_timeout=3600")
    assert Ranks(2, failing_within_a_sharded_reference, command).wait()[0][0] == 41


def noting_dtypes(command):
    """Return the dtypes that the last block has while FSDP shards each module."""
    from torch.distributed.fsdp import _init_utils

    from composer_ext.training import student

    models, seen = [], []
    load, shard = student.trainable_model, _init_utils._init_param_handle_from_params

    def watched(*arguments):
        seen.append(next(models[-1].model.layers[-1].parameters()).dtype)
        return shard(*arguments)

    with (
        patch.object(student, "trainable_model", lambda *given: models.append(load(*given)) or models[-1]),
        patch.object(_init_utils, "_init_param_handle_from_params", watched),
    ):
        run_all(command)
    return seen


@pytest.mark.slow
@pytest.mark.each_stack
def test_a_sharded_run_converts_one_block_at_a_time_even_with_an_altered_config(corpus, tmp_path):
    source = save_model(tmp_path / "source")
    tiny_model().bfloat16().save_pretrained(source)
    settings = [
        "model.config_overrides={rms_norm_eps: 0.001}",
        "model.trust_remote_code=true",
        "model.init_device=meta",
    ]
    one, two = (tiny("continue_pretrain", source, corpus, tmp_path / name, *settings) for name in ("one", "two"))
    on_ranks(1, run_all, one)
    assert on_ranks(2, noting_dtypes, two)[0][:3] == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert largest_difference(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-5

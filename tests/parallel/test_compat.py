"""Each failure of the stock stack, beside its cure. When a stock half here fails, its patch can go."""

import io
import os
import re
import signal
import weakref
import zipfile
from contextlib import ExitStack
from unittest.mock import Mock, patch

import pytest
import torch
from composer.utils import FSDPConfig
from torch.distributed.fsdp import FullyShardedDataParallel

from composer_ext import resolve_fsdp_config, stack
from composer_ext.checkpoint import manifest
from composer_ext.parallel import compat
from tests.support.models import largest_difference, tiny_model, token_ids
from tests.support.ranks import Ranks, on_ranks
from tests.support.trainers import FULL_SHARD, build, train, train_each


def failure(ranks, function, *arguments):
    codes, errors = Ranks(ranks, function, *arguments).wait()
    assert codes[0] == 1, codes
    return errors[0]


@pytest.fixture(scope="module")
def plain():
    return on_ranks(1, train_each, {"plain": True, "optimizer": "sgd"})[0][0]


def gather_with_offload():
    model = build(fsdp=FULL_SHARD).state.model.model
    with FullyShardedDataParallel.summon_full_params(model, offload_to_cpu=True, writeback=False):
        pass


def test_no_shard_with_offload(tmp_path):
    assert "offload_to_cpu=True and NO_SHARD is not supported yet" in failure(1, gather_with_offload)
    on_ranks(1, train, tmp_path / "shim", resolve_fsdp_config(FULL_SHARD, 1).config)
    on_ranks(1, train, tmp_path / "saver", FULL_SHARD)
    assert (tmp_path / "shim" / "ep1-ba6").is_dir()
    assert (tmp_path / "saver" / "ep1-ba6-rank0.pt").is_file()


@pytest.mark.parametrize(
    "given",
    [
        {"data_parallel_shard_degree": 1, "data_parallel_replicate_degree": 2},
        {"sharding_strategy": "NO_SHARD", "data_parallel_shard_degree": 2, "data_parallel_replicate_degree": 1},
    ],
)
def test_replicas_that_drift_apart(given, plain):
    cases = [
        {"fsdp": fsdp, "plain": True, "optimizer": "sgd"} for fsdp in (given, resolve_fsdp_config(given, 2).config)
    ]
    (stock_first, cured_first), (stock_second, cured_second) = on_ranks(2, train_each, *cases)
    assert largest_difference(stock_first, stock_second) > 1e-3
    assert largest_difference(cured_first, cured_second) == 0
    assert largest_difference(cured_first, plain) < 1e-5


def test_a_misspelt_key():
    assert FSDPConfig(sharding_stratgy="NO_SHARD").sharding_strategy == "FULL_SHARD"
    with pytest.raises(ValueError, match="Did you mean sharding_strategy"):
        resolve_fsdp_config({"sharding_stratgy": "NO_SHARD"}, 2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"state_dict_type": "local"}, "no longer support"),
        ({"cpu_offload": True}, "FSDP CPU Offload not supported yet"),
        ({"device_mesh": [2]}, "deprecated"),
        ({"data_parallel_shard_degree": 8}, "does not equal the product"),
        ({"activation_cpu_offload": True, "use_orig_params": False}, "is not supported with use_orig_params"),
        ({"load_monolith_rank0_only": True}, "requires parallelism_config"),
        (FULL_SHARD, "current_device"),
    ],
)
def test_configs_that_composer_refuses(given, message, plain, tmp_path):
    case = {"plain": True, "optimizer": "sgd", "microbatch": 6}
    assert message in failure(2, train_each, {**case, "fsdp": given, "patched": False})
    cured = {**case, "folder": tmp_path, "fsdp": resolve_fsdp_config(given, 2).config}
    assert largest_difference(on_ranks(2, train_each, cured)[0][0], plain) < 1e-5


def test_stock_saving_crashes_on_cpu_ranks(tmp_path):
    codes, _ = Ranks(2, train_each, {"fsdp": FULL_SHARD, "save_folder": str(tmp_path / "stock")}).wait()
    assert -signal.SIGSEGV in codes
    on_ranks(2, train, tmp_path / "ours", FULL_SHARD)
    manifest.verify(tmp_path / "ours" / "ep1-ba6-rank0.pt")


def with_the_shim_alone(given, folder):
    fsdp = resolve_fsdp_config(given, int(os.environ["WORLD_SIZE"])).config
    case = {"fsdp": fsdp, "patched": False, "plain": True, "optimizer": "sgd", "save_folder": str(folder)}
    train(**case, max_duration="4ba")
    return train(**case, autoresume=True)


@pytest.mark.parametrize(
    ("ranks", "given"),
    [
        (1, FULL_SHARD),
        (2, FULL_SHARD),
        pytest.param(2, {"state_dict_type": "sharded"}, marks=pytest.mark.slow),
        pytest.param(2, {"cpu_offload": True}, marks=pytest.mark.slow),
    ],
)
def test_the_shim_alone_trains_saves_and_resumes_on_cpu_ranks(ranks, given, plain, tmp_path):
    assert largest_difference(on_ranks(ranks, with_the_shim_alone, given, tmp_path)[0], plain) < 1e-5


def test_stock_loading_goes_by_the_config_and_not_the_files(tmp_path):
    train(tmp_path, saver={"format": "sharded"}, max_duration="2ba")
    with pytest.raises(IsADirectoryError):
        build(load_path=str(tmp_path / "ep0-ba2"))
    assert largest_difference(train(tmp_path / "next", load_path=str(tmp_path / "ep0-ba2")), train()) == 0


def offload_without(cure, case):
    with patch.object(compat.fsdp, cure):
        return train(**case)


def test_offload_needs_an_accelerator():
    assert "pin_memory" in failure(2, offload_without, "_offload_without_accelerator", {"fsdp": {"cpu_offload": True}})


def test_offloaded_gradients_outlive_zero_grad(plain):
    case = {"fsdp": {"cpu_offload": True}, "plain": True, "optimizer": "sgd", "microbatch": 6}
    stock = on_ranks(2, offload_without, "_accumulate_offloaded_gradients", case)[0]
    assert largest_difference(stock, plain) > 1e-3


def offload_cases():
    return [
        {
            "fsdp": {"cpu_offload": True, "sharding_strategy": strategy, "use_orig_params": original},
            "plain": True,
            "optimizer": "sgd",
            "microbatch": microbatch,
        }
        for strategy in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD")
        for original in (True, False)
        for microbatch in (6, 2)
    ]


@pytest.mark.slow
def test_offload_gives_the_same_weights_with_one_microbatch_or_several(plain):
    for case, weights in zip(offload_cases(), on_ranks(2, train_each, *offload_cases())[0], strict=True):
        assert largest_difference(weights, plain) < 1e-5, case


@pytest.mark.gpu
def test_offload_on_a_gpu_gives_the_same_weights(plain, tmp_path):
    cases = [{**case, "folder": tmp_path / str(number)} for number, case in enumerate(offload_cases())]
    for weights in on_ranks(2 if torch.cuda.device_count() > 1 else 1, train_each, *cases, gpu=True)[0]:
        assert largest_difference(weights, plain) < 1e-4


@pytest.mark.parametrize("seed", range(6))
def test_widened_products_are_the_exact_ones_rounded_once(seed, monkeypatch):
    monkeypatch.setattr(compat.bfloat16, "_TILE", 16)
    monkeypatch.setattr(compat.bfloat16, "_widened", Mock(wraps=compat.bfloat16._widened))
    torch.manual_seed(seed)
    rows, inner, columns = torch.randint(8, 50, (3,)).tolist()
    left, right, bias = (
        torch.randint(-30, 30, size).bfloat16() for size in ((rows, inner), (columns, inner), (columns,))
    )
    exact = left.double() @ right.double().T
    with compat.widened_bfloat16():
        assert torch.equal(left @ right.T, exact.bfloat16())
        assert torch.equal(torch.nn.functional.linear(left, right, bias), (exact + bias).bfloat16())
        assert torch.equal(
            bias.repeat(rows, 1).addmm_(left, right.T, beta=2, alpha=3), (3 * exact + 2 * bias).bfloat16()
        )
        assert torch.equal(left.double() @ right.double().T, exact)
    assert compat.bfloat16._widened.call_count >= 6  # Two factors for each of three products.


def test_only_transformers_5_on_an_older_torch_keeps_a_score_for_each_pair_of_tokens():
    def keeps_scores():
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape[-2:]), lambda _: None):
            tiny_model()(token_ids(1, 60))
        return (60, 60) in shapes

    assert keeps_scores() == (stack.IS_CURRENT and stack.release(torch.__version__) < (2, 11))
    with compat.repeated_key_value_heads(torch.device("cpu"), torch.float32):
        assert not keeps_scores()


def wrapper_of_a_stock_trainer():
    return type(build().state.model).__name__


def test_composer_always_wraps_several_ranks_in_ddp():
    assert on_ranks(2, wrapper_of_a_stock_trainer) == ["DistributedDataParallel"] * 2


@pytest.mark.foundry
def test_llm_foundry_hides_the_model_from_optimizers(monkeypatch):
    from llmfoundry import registry
    from llmfoundry.utils import builders

    monkeypatch.setattr(builders, "construct_from_registry", lambda **given: given)
    given = builders.build_optimizer(torch.nn.Linear(1, 1), "adam_mini", {})
    assert given["registry"] is registry.optimizers and list(given["kwargs"]) == ["params"]


@pytest.mark.skipif(stack.release(torch.__version__) >= (2, 11), reason="torch 2.11 has the cure")
def test_torch_save_keeps_what_it_saved():
    kept = {}
    for save in (torch.save, compat.torch_save):
        tensor = torch.ones(8)
        storages = weakref.WeakSet([tensor.untyped_storage()])
        save(tensor, io.BytesIO())
        del tensor
        kept[save] = len(storages)
    assert kept == {torch.save: 1, compat.torch_save: 0}


def train_with_frozen_embeddings(is_cured):
    """They are all that the root unit holds."""

    def frozen(**options):
        model = tiny_model(**options).requires_grad_(False)
        model.model.layers.requires_grad_()
        return model

    with patch("tests.support.trainers.tiny_model", frozen), ExitStack() as stock:
        if not is_cured:
            stock.enter_context(patch("composer_ext.parallel.compat.fsdp._keep_frozen_weights_registered"))
        return train_each(
            *({"fsdp": fsdp, "optimizer": "sgd"} for fsdp in (None, resolve_fsdp_config(FULL_SHARD, 1).config))
        )


def test_a_frozen_unit_under_no_shard():
    assert re.search("as_params=True|Cannot writeback", failure(1, train_with_frozen_embeddings, False))
    [(plain, wrapped)] = on_ranks(1, train_with_frozen_embeddings, True)
    assert largest_difference(plain, wrapped) < 1e-6


def test_an_archive_that_passes_for_torchscript(tmp_path):
    torch.save({"a": 1}, path := tmp_path / "file.pt")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("file/constants.pkl", b"")
    with pytest.raises(UserWarning, match="TorchScript"):
        torch.load(path, weights_only=False)
    with compat.without_torchscript():
        assert torch.load(path, weights_only=False) == {"a": 1}

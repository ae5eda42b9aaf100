"""Every format loads under every sharding and at any world size, and stock Composer shares two of them."""

import itertools
from unittest.mock import patch

import pytest
import torch
from composer import Callback
from composer.core import state as composer_state
from torch.distributed.checkpoint.state_dict import StateDictOptions

from composer_ext.checkpoint import manifest, reader
from tests.support.models import largest_difference
from tests.support.ranks import on_ranks
from tests.support.shared import made_once
from tests.support.trainers import FULL_SHARD, Counter, build, train, train_each, whole_weights

FORMATS = ("full", "sharded", "local")
OPTIMIZERS = ("adamw", "adam_mini")


def middle(folder, format_):
    return str(folder / ("ep0-ba2-rank0.pt" if format_ == "full" else "ep0-ba2"))


WAYS_TO_SAVE = list(itertools.product((1, 2), FORMATS, OPTIMIZERS))  # On one rank with no FSDP, or sharded over two.


def save_each_way(root):
    for ranks, fsdp in ((1, None), (2, FULL_SHARD)):
        runs = [
            {"folder": root / f"{ranks}{format_}{optimizer}", "fsdp": fsdp, "optimizer": optimizer,
             "saver": {"format": format_}, "max_duration": "2ba", "microbatch": 12}
            for format_, optimizer in itertools.product(FORMATS, OPTIMIZERS)
        ]  # fmt: skip
        on_ranks(ranks, train_each, *runs)
    torch.save({optimizer: train(optimizer=optimizer) for optimizer in OPTIMIZERS}, root / "unbroken.pt")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of each way to save, and the final weights of an unbroken run with each optimizer."""
    root = made_once(tmp_path_factory, "saved", save_each_way)
    return {way: root / "".join(map(str, way)) for way in WAYS_TO_SAVE}, torch.load(root / "unbroken.pt")


@pytest.mark.parametrize(
    ("ranks", "fsdp"),
    [
        (1, None),
        *(pytest.param(ranks, FULL_SHARD, marks=pytest.mark.slow) for ranks in (1, 2, 3)),
        pytest.param(2, None, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_checkpoint_resumes_everywhere(saved, ranks, fsdp, tmp_path):
    folders, unbroken = saved
    runs = [
        {"folder": tmp_path / folder.name, "fsdp": fsdp, "optimizer": optimizer, "load_path": middle(folder, format_),
         "microbatch": 12, "saver": {"save_interval": "100ba"}}
        for (_, format_, optimizer), folder in folders.items()
    ]  # fmt: skip
    for case, weights in zip(folders, on_ranks(ranks, train_each, *runs)[-1], strict=True):
        assert manifest.format_of(reader.locate(str(folders[case]))) == case[1]
        assert largest_difference(weights, unbroken[case[2]]) < 1e-5, case


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.slow
def test_flat_parameters_replicas_and_offload_exchange_checkpoints(optimizer, tmp_path):
    common = {"folder": tmp_path, "plain": True, "optimizer": optimizer, "autoresume": True}
    hybrid = {"sharding_strategy": "HYBRID_SHARD", "data_parallel_replicate_degree": 2}
    legs = [
        {**common, "fsdp": {"use_orig_params": False}, "max_duration": "1ba", "saver": {"format": "local"}},
        {**common, "fsdp": hybrid, "max_duration": "3ba", "saver": {"format": "sharded"}},
        {**common, "fsdp": {"cpu_offload": True, "activation_checkpointing": True}, "max_duration": "4ba"},
        {**common, "fsdp": {"use_orig_params": False, "sharding_strategy": "SHARD_GRAD_OP"}},
        {"plain": True, "optimizer": optimizer},
    ]
    *_, resumed, unbroken = on_ranks(4, train_each, *legs)[0]
    assert largest_difference(resumed, unbroken) < 1e-5


@pytest.mark.slow
def test_fsdp2_saves_and_loads(tmp_path):
    common = {"fsdp": "fsdp2", "plain": True, "optimizer": "adam_mini"}
    on_ranks(2, train_each, {**common, "folder": tmp_path, "max_duration": "2ba"})
    resumed, unbroken = on_ranks(3, train_each, {**common, "folder": tmp_path, "autoresume": True}, common)[0]
    assert largest_difference(resumed, unbroken) < 1e-5


def stock(cases):
    """Train without our saver. Taking state dicts on CPU ranks crashes unless their offload is off."""

    def options(**given):
        return StateDictOptions(**{**given, "cpu_offload": False})

    with patch.object(composer_state, "StateDictOptions", options):
        return train_each(*cases)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam_mini", "adamw"])
def test_stock_composer_loads_ours(saved, optimizer, tmp_path):
    folders, unbroken = saved
    cases = [
        {"fsdp": fsdp and {"state_dict_type": format_}, "optimizer": optimizer, "save_interval": "100ba",
         "load_path": middle(folders[ranks, format_, optimizer], format_),
         "save_folder": str(tmp_path / f"{ranks}{format_}{fsdp}")}
        for ranks, format_, fsdp in [(2, "full", None), (2, "full", True), (1, "sharded", True), (2, "sharded", True)]
    ]  # fmt: skip
    for case, weights in zip(cases, on_ranks(2, stock, cases)[0], strict=True):
        assert largest_difference(weights, unbroken[optimizer]) < 1e-5, case


@pytest.mark.parametrize("format_", ["full", "sharded"])
def test_we_autoresume_from_stock_composer(saved, format_, tmp_path):
    case = {"fsdp": {"state_dict_type": format_}, "save_folder": str(tmp_path), "max_duration": "2ba"}
    on_ranks(2, stock, [case])
    [weights] = on_ranks(1, train_each, {"folder": tmp_path, "autoresume": True})[0]
    assert largest_difference(weights, saved[1]["adamw"]) < 1e-5


@pytest.mark.parametrize("format_", FORMATS)
def test_callback_state_and_buffers_come_back_exactly(format_, tmp_path):
    first = build(tmp_path, saver={"format": format_}, callbacks=[Counter()], max_duration="2ba")
    first.state.model.model.model.offset += 7
    first.fit()
    counter = Counter()
    second = build(tmp_path, callbacks=[counter], autoresume=True)
    second.close()
    assert counter.state.pop("total").tolist() == [2, 2]
    assert counter.state == {"seen": {1: 12, 2: 24}, "pair": (1, "a"), "empty": {}}
    assert second.state.model.model.model.offset.tolist() == [7, 8, 9]
    assert second.state.timestamp == first.state.timestamp


def test_the_local_format_is_read_without_pickle(saved):
    with patch("pickle.loads", side_effect=AssertionError), patch.object(torch, "load", side_effect=AssertionError):
        tree = reader.read(reader.locate(str(saved[0][2, "local", "adamw"])))
    assert tree["state"]["timestamp"]["Timestamp"]["batch"] == 2
    assert {path.suffix for path in (saved[0][2, "local", "adamw"] / "ep0-ba2").iterdir()} == {".json", ".safetensors"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sizes": {"num_hidden_layers": 4}}, "lacks 9 of this run's weights"),
        ({"sizes": {"num_hidden_layers": 2}}, "has 9 weights that this run does not"),
        ({"sizes": {"intermediate_size": 40}}, r"has shape \[48, 32\] in it, but \[40, 32\]"),
        ({"optimizer": "sgd"}, "holds the state of AdamW, but the optimizer is SGD"),
        ({"plain": True}, "2 parameter groups"),
    ],
)
def test_loading_is_strict(saved, change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        build(tmp_path, load_path=middle(saved[0][2, "local", "adamw"], "local"), **change)
    train(tmp_path, max_duration="1ba")  # The failure left no lock and no patch behind.
    manifest.verify(tmp_path / "ep0-ba1-rank0.pt")


def test_weights_alone_can_be_loaded(saved, tmp_path):
    path = middle(saved[0][2, "sharded", "adamw"], "sharded")
    trainer = build(tmp_path, optimizer="sgd", load_path=path, load_weights_only=True)
    trainer.close()
    assert trainer.state.timestamp.batch == 0
    assert largest_difference(whole_weights(trainer.state.model), train(max_duration="2ba")) < 1e-5


def test_a_checkpoint_from_a_cpu_loads_where_the_gradient_scaler_is_on(saved, tmp_path):
    class AsOnAGpu(Callback):
        def before_load(self, state, logger):
            state.scaler = torch.amp.GradScaler("cpu")

    trainer = build(tmp_path, callbacks=[AsOnAGpu()], load_path=middle(saved[0][1, "full", "adamw"], "full"))
    trainer.close()
    assert trainer.state.scaler.is_enabled()
    assert trainer.state.timestamp.batch == 2

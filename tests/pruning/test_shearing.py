import pytest
import torch
from composer.loggers import InMemoryLogger

from composer_ext import Shearing
from composer_ext.models.decoder import DecoderModules
from composer_ext.models.family import AXES
from composer_ext.parallel import collectives
from composer_ext.pruning.methods import gates
from composer_ext.pruning.target import shapes_for
from tests.support.models import largest_difference, tiny_model, token_ids
from tests.support.ranks import on_ranks
from tests.support.trainers import build

TARGET = {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "hidden_size": 24,
}


def sheared(target=TARGET, start=None, **options):
    shearing = Shearing(target, start, lr=0.3)
    trainer = build(algorithms=[shearing], **options)
    trainer.fit()
    trainer.close()
    return shearing.cut()


def sheared_weights(*cases):
    return [sheared(**case).state_dict() for case in cases]


def test_sampled_gates_are_open_as_often_as_the_formula_says():
    logits = torch.tensor([[-3.0], [0.0], [3.0]])
    drawn = gates.sample(logits, torch.rand(3, 100_000, generator=torch.Generator().manual_seed(0)))
    torch.testing.assert_close((drawn > 0).float().mean(1), gates.open_probability(logits[:, 0]), atol=0.005, rtol=0)


def test_the_shape_is_exact_after_one_step_and_only_shrinking_axes_have_gates():
    model = sheared(max_duration="1ba", start=token_ids())
    assert {axis: getattr(DecoderModules(model).shape, axis) for axis in TARGET} == TARGET
    shearing = Shearing({"intermediate_size": 32})
    build(algorithms=[shearing])
    assert shearing.convergence().keys() == {"neurons"}


def test_a_target_equal_to_the_source_is_plain_training():
    trainer = build()
    trainer.fit()
    assert (
        largest_difference(
            sheared({}).state_dict(), dict(trainer.state.model.model.named_parameters(remove_duplicate=False))
        )
        == 0
    )


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adam_mini"])
def test_sharding_recomputation_and_resuming_change_nothing(optimizer, tmp_path):
    common = {"optimizer": optimizer, "fsdp": {"activation_checkpointing": True}, "microbatch": 3}
    saving = {**common, "folder": tmp_path / "run", "saver": {"format": "local"}}
    resuming = {**common, "folder": tmp_path / "next", "load_path": str(tmp_path / "run" / "ep0-ba2")}
    unbroken, resumed = on_ranks(2, sheared_weights, saving, resuming)[0]
    assert largest_difference(unbroken, resumed) == 0
    assert largest_difference(unbroken, sheared(optimizer=optimizer).state_dict()) < 1e-5


@pytest.mark.parametrize("start", [None, token_ids()], ids=["published", "activation"])
@pytest.mark.slow
def test_expected_sparsity_reaches_the_target_on_every_axis(start):
    shearing = Shearing(TARGET, start)
    build(algorithms=[shearing], max_duration="400ba", schedulers=None, microbatch=12).fit()
    report = shearing.convergence()
    assert report.keys() == {"layers", "groups", "heads", "neurons", "hidden"}
    assert max(axis["worst_gap"] for axis in report.values()) < 0.02, report


def test_the_last_steps_train_the_model_that_is_cut():
    shearing = Shearing(TARGET)
    trainer = build(algorithms=[shearing], max_duration="12ba", schedulers=None)
    trainer.fit()
    for axis, report in shearing.convergence().items():
        assert report["undecided"] == 0 and report["worst_gap"] < 1e-4, axis


def test_gates_of_version_1_load_and_settle():
    first = Shearing(TARGET)
    build(algorithms=[first])
    shearing = Shearing(TARGET)
    trainer = build(algorithms=[shearing], max_duration="6ba", schedulers=None)
    shearing.load_state_dict({**first.state_dict(), "version": 1})
    trainer.fit()
    assert shearing.state_dict()["version"] == 2
    assert shearing.convergence()["neurons"]["worst_gap"] < 1e-3


def test_the_target_rises_within_an_epoch():
    logger = InMemoryLogger()
    trainer = build(
        algorithms=[Shearing({"intermediate_size": 24}, warmup=0.5)],
        max_duration="1ep",
        schedulers=None,
        loggers=logger,
    )
    trainer.fit()
    assert [value for _, value in logger.data["shear/neurons/target"]] == [0, 0.25, 0.5, 0.5]


def started_from_own_text():
    return sheared(start=token_ids(seed=collectives.rank()), max_duration="1ba").state_dict()


def test_ranks_with_different_text_start_from_the_same_gates():
    assert largest_difference(*on_ranks(2, started_from_own_text)) == 0


def test_saved_gates_of_another_shape_are_taken_only_for_the_same_count_of_parameters():
    def ready(target):
        shearing = Shearing(target, token_ids())
        build(algorithms=[shearing])
        return shearing

    searched = ready({"parameters": 30_000})
    chosen = searched.state_dict()["target"]
    [other, *_] = (
        shape
        for shape in shapes_for(DecoderModules(tiny_model()).architecture, {"parameters": 30_000})
        if shape.as_dict() != chosen
    )
    saved = ready({axis: getattr(other, axis) for axis in AXES}).state_dict()
    searched.load_state_dict(saved)
    assert searched.state_dict()["target"] == other.as_dict()
    with pytest.raises(ValueError, match="another target"):
        ready({"parameters": 25_000}).load_state_dict(saved)

"""Compiling changes no weight, and needs no compiler."""

from unittest.mock import patch

import pytest
from torch._dynamo.utils import counters

from composer_ext.config.load import load
from composer_ext.loading import trainable
from tests.support.models import largest_difference, save_model
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, said_by, tiny, weights


def graphs_of(command, worth_compiling=trainable._WORTH_COMPILING):
    with patch.object(trainable, "_WORTH_COMPILING", worth_compiling):
        code, output = said_by(command)
    assert code == 0, output
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()), output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "recipe", "settings"),
    [
        (1, "finetune", ["distill.teacher={teacher}", "distill.weight=0.5", "memory.offload_weights=true"]),
        (2, "continue_pretrain", ["model.peft_config.r=2"]),
    ],
)
def test_a_long_run_is_compiled_to_the_same_weights(ranks, recipe, settings, source, examples, corpus, tmp_path):
    teacher, data = save_model(tmp_path / "teacher", seed=1), examples if recipe == "finetune" else corpus

    def command(name):
        return tiny(recipe, source, data, tmp_path / name, *(each.format(teacher=teacher) for each in settings))

    assert on_ranks(1, graphs_of, command("short"))[0][0] == 0
    graphs, breaks, output = on_ranks(ranks, graphs_of, command("long"), 0)[0]
    assert graphs >= 2 and (breaks == 0 or data == examples) and "not compiled" not in output
    assert largest_difference(weights(tmp_path / "long"), weights(tmp_path / "short")) < 1e-4


def without_a_compiler(command):
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        return said_by(command)


@pytest.mark.slow
def test_with_no_compiler_the_run_is_not_compiled(source, examples, tmp_path):
    on_ranks(1, run_all, tiny("finetune", source, examples, tmp_path / "plain"))
    command = tiny("finetune", source, examples, tmp_path / "asked", "compile_config=true")
    [(code, output)] = on_ranks(1, without_a_compiler, command)
    assert code == 0 and output.count("This run is not compiled") == 1, output
    assert largest_difference(weights(tmp_path / "asked"), weights(tmp_path / "plain")) == 0


@pytest.mark.parametrize(("value", "expected"), [("false", False), ("true", {}), ("null", "auto")])
def test_false_is_not_taken_for_the_default(value, expected):
    assert load("prune", [f"compile_config={value}"]).compile_config == expected

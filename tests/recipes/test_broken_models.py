"""A broken model is never a success."""

import json
import math
import shutil

import pytest
import torch
from composer import Callback

from composer_ext.checkpoint.folder import Folder
from composer_ext.cli import main
from composer_ext.errors import ComposerExtError
from composer_ext.export.checkpoints import export
from tests.support.models import save_model, tiny_model
from tests.support.ranks import Ranks, on_ranks
from tests.support.recipes import said_by, summary, tiny
from tests.support.trainers import FULL_SHARD, At, build, train


def altered_source(folder, change):
    save_model(folder)
    model = tiny_model()
    with torch.no_grad():
        change(model)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("recipe", ["continue_pretrain", "spin"])
def test_one_step_at_a_huge_rate_is_a_failure(recipe, source, corpus, examples, tmp_path):
    settings = ["optimizer.lr=1e18", "scheduler=null", "max_duration=1ba"]
    [(code, output)] = on_ranks(
        1, said_by, tiny(recipe, source, examples if recipe == "spin" else corpus, tmp_path, *settings)
    )
    assert code == 1 and "is not finite after batch 1" in output
    assert not list(tmp_path.rglob("huggingface")) and not list(tmp_path.rglob("ep*"))
    assert "NaN" not in (tmp_path / "summary.json").read_text() and "finished" not in summary(tmp_path)


def test_a_dead_model_with_a_finite_loss_draws_a_warning(source, corpus, tmp_path):
    settings = ["optimizer.lr=1e8", "scheduler=null", "max_duration=1ba", "eval_first=false"]
    [(_, output)] = on_ranks(1, said_by, tiny("continue_pretrain", source, corpus, tmp_path, *settings))
    assert "no better than guessing" in output


def spoil(state):
    for weight in state.model.parameters():
        weight.data.view(-1)[:1] = math.nan


def spoilt_at_batch_4(folder, fsdp, background):
    saver = {"num_checkpoints_to_keep": 1, "asynchronous": background}
    train(folder, fsdp, saver=saver, callbacks=[At(4, spoil)], max_duration="4ba", microbatch=6)


@pytest.mark.parametrize(("ranks", "fsdp", "background"), [(1, None, False), (2, FULL_SHARD, True)])
def test_weights_that_are_not_finite_do_not_replace_a_good_checkpoint(ranks, fsdp, background, tmp_path):
    codes, errors = Ranks(ranks, spoilt_at_batch_4, tmp_path, fsdp, background).wait()
    assert codes == [1] * ranks and all("is not finite after batch 4" in error for error in errors)
    assert Folder(str(tmp_path)).checkpoints() == ["ep0-ba2-rank0.pt"]


def test_an_infinity_that_a_model_starts_with_is_saved(tmp_path):
    class AddForbidden(Callback):
        def init(self, state, logger):
            state.model.forbidden = torch.nn.Parameter(torch.tensor([-math.inf]), requires_grad=False)

    build(tmp_path, callbacks=[AddForbidden()], max_duration="1ba").fit()
    assert Folder(str(tmp_path)).checkpoints() == ["ep0-ba1-rank0.pt"]


def test_a_broken_checkpoint_is_not_exported(tmp_path):
    trainer = build(save_folder=str(tmp_path), callbacks=[At(1, spoil)], max_duration="1ba")
    del trainer.state.model.model.model.offset  # A stock model has no such buffer.
    trainer.fit()
    with pytest.raises(ComposerExtError, match="its weight .* is not finite"):
        export(tmp_path / "ep0-ba1-rank0.pt", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "override",
    [
        "optimizer.lr=.inf",
        "optimizer.betas=[0.9, .nan]",
        "optimizer.param_groups=[{lr: .inf}]",
        "scheduler.alpha_f=.nan",
    ],
)
def test_settings_must_be_finite(override, source, corpus, tmp_path, capsys):
    assert main(["check", *tiny("prune", source, corpus, tmp_path, override)[1:]]) == 2
    error = capsys.readouterr().err
    assert error.startswith(override.partition("=")[0]) and "is not a finite number" in error


def test_clipping_at_infinity_still_runs_and_resumes(source, corpus, tmp_path):
    command = tiny(
        "continue_pretrain", source, corpus, tmp_path, "algorithms.gradient_clipping.clipping_threshold=.inf"
    )
    assert on_ranks(1, said_by, [*command, "max_duration=1ba"])[0][0] == 0
    assert on_ranks(1, said_by, ["train", str(tmp_path / "config.yaml"), "max_duration=2ba"])[0][0] == 0


def test_a_broken_source_is_named_and_the_rate_is_not_blamed(corpus, tmp_path):
    source = altered_source(
        tmp_path / "source", lambda model: model.model.layers[1].mlp.up_proj.weight[3].fill_(math.nan)
    )
    [(code, output)] = on_ranks(1, said_by, tiny("continue_pretrain", source, corpus, tmp_path / "run"))
    assert code == 2 and "its weight model.layers.1.mlp.up_proj.weight is not finite" in output
    assert "optimizer.lr" not in output


@pytest.mark.parametrize(("scale", "expected_code"), [(1e4, 0), (math.nan, 1)])
def test_eval_reports_a_diverged_model(scale, expected_code, corpus, tmp_path):
    model = altered_source(tmp_path, lambda model: model.model.norm.weight.mul_(scale))
    command = ["eval", str(model), f"data_local={corpus}", "max_seq_len=16", "precision=fp32"]
    [(code, output)] = on_ranks(1, said_by, command)
    assert code == expected_code and ("not finite" if expected_code else "inf") in output
    [(_, output)] = on_ranks(1, said_by, [*command, "--json"])
    [result], _ = json.JSONDecoder(parse_constant=pytest.fail).raw_decode(output, output.index("["))
    assert result["perplexity"]["pets"] is None


def test_a_stored_run_that_finished_with_nan_is_no_success(source, corpus, pruned, tmp_path):
    run = shutil.copytree(pruned, tmp_path / "run", symlinks=True)
    record = {key: value for key, value in summary(run).items() if key != "checksum"}
    record["models"]["recovered"]["loss"]["pets"] = math.nan
    (run / "summary.json").write_text(json.dumps({**record, "version": 1}))
    [(code, output)] = on_ranks(1, said_by, tiny("prune", source, corpus, run))
    assert code == 1 and "diverged" in output

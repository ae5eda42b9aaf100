"""Whole runs, as a user sees them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from streaming import MDSWriter
from transformers import AutoModelForCausalLM, AutoTokenizer

from composer_ext.cli import main
from composer_ext.data.batching import mixture
from composer_ext.recipes.prune import train_then_cut
from composer_ext.report.history import read_lines
from composer_ext.runs import folder as run_folder
from composer_ext.training.callbacks.progress import Progress
from tests.support.data import tokenized
from tests.support.models import documents, largest_difference, save_model, write_jsonl
from tests.support.ranks import Ranks, on_ranks
from tests.support.recipes import loaded_batches, run_all, said_by, summary, tiny, weights

ROOT = Path(__file__).parents[2]
STOCK = """
import json, sys, torch, transformers
sys.modules.update(dict.fromkeys(["composer_ext", "composer", "llmfoundry"]))
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
batches = {name: torch.tensor(rows) for name, rows in json.load(sys.stdin).items()}
print(json.dumps({name: model(ids, labels=ids).loss.item() for name, ids in batches.items()}))
"""


def train(*command, ranks=1):
    on_ranks(ranks, run_all, tiny(*command))


def loss_in_stock_transformers(folder, held_out):
    model = AutoModelForCausalLM.from_pretrained(folder)
    batches = {domain: torch.tensor(rows) for domain, rows in held_out.items()}
    return {domain: model(ids, labels=ids).loss.item() for domain, ids in batches.items()}


@pytest.fixture(scope="module")
def held_out(corpus, tokenizer):
    rows = {name: domain.held_out for name, domain in tokenized(corpus, tokenizer, 16, 17).items()}
    return {name: [w[i * len(w) // 5].tolist() for i in range(5)] for name, w in rows.items()}


@pytest.mark.slow
def test_the_export_loads_where_none_of_our_libraries_is_installed(pruned, held_out):
    command = [sys.executable, "-c", STOCK, pruned / "huggingface"]
    losses = json.loads(subprocess.check_output(command, input=json.dumps(held_out), text=True))
    assert losses == pytest.approx(summary(pruned)["models"]["recovered"]["loss"], abs=1e-5)


def test_the_export_is_a_stock_model_with_the_reported_loss(source, corpus, held_out, tokenizer, tmp_path):
    [(code, output)] = on_ranks(1, said_by, tiny("prune", source, corpus, tmp_path))
    assert code == 0, output
    result = tmp_path / "huggingface"
    recovered = summary(tmp_path)["models"]["recovered"]
    assert loss_in_stock_transformers(result, held_out) == pytest.approx(recovered["loss"], abs=1e-5)
    [row] = [line.split() for line in output.splitlines() if line.startswith("recovered")]
    assert row[1:4] == [f"{recovered['parameters']:,}", *(f"{loss:.3f}" for loss in recovered["loss"].values())]

    config = json.loads((result / "config.json").read_text())
    sizes = ("num_hidden_layers", "num_attention_heads", "intermediate_size", "head_dim", "rope_theta", "use_cache")
    assert [config[key] for key in sizes] == [2, 4, 32, 8, 5000, True]
    assert json.loads((result / "generation_config.json").read_text())["temperature"] == 0.7
    assert AutoTokenizer.from_pretrained(result).chat_template == tokenizer.chat_template
    assert output.count("fsdp_config.sharding_strategy: FULL_SHARD -> NO_SHARD") == 1


def test_a_second_start_says_finished_and_its_config_reproduces_the_run(pruned, source, corpus, tmp_path):
    folder = shutil.copytree(pruned, tmp_path / "moved", symlinks=True)
    [(code, output)] = on_ranks(1, said_by, tiny("prune", source, corpus, folder))
    assert (code, "already finished" in output, "recovered" in output) == (0, True, True)
    on_ranks(1, run_all, ["train", str(folder / "config.yaml"), f"save_folder={tmp_path / 'again'}"])
    assert largest_difference(weights(tmp_path / "again"), weights(folder)) == 0


def test_a_longer_duration_trains_on(pruned, source, corpus, tmp_path):
    folder = shutil.copytree(pruned, tmp_path / "run", symlinks=True)
    train("prune", source, corpus, folder, "max_duration=9ba")
    assert loaded_batches(folder) == [6] and largest_difference(weights(folder), weights(pruned)) > 1e-4
    assert [row["batch"] for row in read_lines(folder / "metrics.jsonl") if "loss/train/total" in row] == list(
        range(1, 10)
    )


def test_a_changed_run_is_refused_with_the_way_out(pruned, source, corpus, tmp_path):
    folder = shutil.copytree(pruned, tmp_path / "run", symlinks=True)
    other = shutil.copytree(corpus, tmp_path / "data")
    write_jsonl(other / "pets" / "train.jsonl", documents("pets", 100, seed=5))
    changes = {
        "prune.target.intermediate_size": 24,
        "model.pretrained_model_name_or_path": save_model(tmp_path / "model", seed=1),
        "optimizer.weight_decay": 0.1,
        "data_local": other,
        "autoresume": "false",
    }
    for key, value in changes.items():
        [(code, output)] = on_ranks(1, said_by, tiny("prune", source, corpus, folder, f"{key}={value}"))
        assert (code, f"{key}: " in output, "save_folder" in output) == (2, True, True), output


def stopped_at(batch, command):
    def signal_self(_, state, logger):
        if state.timestamp.batch == batch:
            os.kill(os.getpid(), signal.SIGTERM)

    with patch.object(Progress, "batch_end", signal_self):
        return run_all(command)


def killed_before_export(command):
    def die(*_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

    with patch.object(run_folder, "export", die), patch.object(train_then_cut, "export", die):
        run_all(command)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["prune", "shear"])
def test_interruptions_change_nothing_even_with_dropout_and_dynamic_loading(recipe, tmp_path):
    source = save_model(tmp_path / "source", attention_dropout=0.1)
    for domain in ("pets", "sums"):  # So little that an epoch ends within the run.
        write_jsonl(tmp_path / "data" / domain / "train.jsonl", documents(domain, 3))
        write_jsonl(tmp_path / "data" / domain / "val.jsonl", documents(domain, 3, seed=1))
    settings = [
        "mixture.dynamic=true",
        "mixture.reference_losses={pets: 5, sums: 9}",
        "eval_interval=2ba",
        "max_duration=2ep",
        "distill=null",  # The teacher is random, so it would make the model worse than the cut.
    ]
    broken, unbroken = (
        tiny(recipe, source, tmp_path / "data", tmp_path / name, *settings) for name in ("broken", "unbroken")
    )
    on_ranks(1, run_all, unbroken)
    epoch = read_lines(tmp_path / "unbroken" / "metrics.jsonl")[-1]["batch"] // 2
    for batch in (1, epoch, epoch + 1):
        assert Ranks(1, stopped_at, batch, broken).wait()[0] == [143]
    assert Ranks(1, killed_before_export, broken).wait()[0] == [-signal.SIGKILL]
    on_ranks(1, run_all, broken)
    assert loaded_batches(tmp_path / "broken") == [1, epoch, epoch + 1, 2 * epoch]
    assert largest_difference(weights(tmp_path / "broken"), weights(tmp_path / "unbroken")) == 0
    assert summary(tmp_path / "broken")["models"] == summary(tmp_path / "unbroken")["models"]


@pytest.mark.slow
def test_the_launcher_passes_on_a_signal_and_the_run_resumes_on_fewer_ranks(source, corpus, tmp_path):
    _, _, *overrides = tiny("prune", source, corpus, tmp_path, "max_duration=100000ba", "scheduler=null")
    launcher = [Path(sys.executable).with_name("composer"), "-n", "2", "train.py", "yamls/prune.yaml"]
    environment = {key: value for key, value in os.environ.items() if "RANK" not in key and "WORLD_SIZE" not in key}
    with subprocess.Popen(
        [*launcher, *overrides], cwd=ROOT, env={**environment, "CUDA_VISIBLE_DEVICES": ""}
    ) as process:
        while not (tmp_path / "latest-rank0.pt").exists() and process.poll() is None:
            time.sleep(0.05)
        process.terminate()
    assert process.returncode == 143
    last = read_lines(tmp_path / "metrics.jsonl")[-1]["batch"]
    assert (tmp_path / "latest-rank0.pt").resolve().name == f"ep0-ba{last}"
    train("prune", source, corpus, tmp_path, f"max_duration={last + 1}ba", "scheduler=null")
    assert summary(tmp_path)["finished"] == f"{last + 1}ba"


def test_training_that_does_harm_draws_a_warning(source, corpus, tmp_path):
    [(code, output)] = on_ranks(1, said_by, tiny("continue_pretrain", source, corpus, tmp_path, "optimizer.lr=3"))
    assert (code, "Training made the model worse" in output) == (0, True)


def test_divergence_stops_the_run_and_keeps_a_finite_checkpoint(source, corpus, tmp_path):
    command = tiny("continue_pretrain", source, corpus, tmp_path / "run", "optimizer.lr=1e30", "save_interval=1ba")
    [(code, output)] = on_ranks(1, said_by, command)
    assert (code, "is not finite" in output) == (1, True)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "huggingface")]) == 0
    assert all(weight.isfinite().all() for weight in weights(tmp_path).values())


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["prune", "shear"])
def test_continued_pretraining_and_eval_start_where_pruning_ended(recipe, source, corpus, tmp_path):
    train(recipe, source, corpus, tmp_path / "a", "prune.target=null", "prune.target.parameters=25k")
    pruned, last = tmp_path / "a" / "huggingface", list(summary(tmp_path / "a")["models"].values())[-1]
    assert 24_000 < last["parameters"] <= 25_000
    train(
        "continue_pretrain",
        pruned,
        corpus,
        tmp_path / "b",
        f"distill.teacher={source}",
        "mixture.dynamic=true",
        ranks=2,
    )
    assert summary(tmp_path / "b")["models"]["start"]["loss"] == pytest.approx(last["loss"], abs=1e-5)
    assert summary(tmp_path / "b")["reference_losses"] == pytest.approx(
        summary(tmp_path / "a")["models"]["source"]["loss"]
    )

    command = [
        "eval",
        str(source),
        str(pruned),
        f"data_local={corpus}",
        "max_seq_len=16",
        "eval_sequences=5",
        "precision=fp32",
    ]
    result = json.loads(on_ranks(1, said_by, [*command, "--json"])[0][1])[1]
    assert (result["loss"], result["parameters"]) == (pytest.approx(last["loss"], abs=1e-5), last["parameters"])
    assert f"{result['perplexity']['pets']:.2f}" in on_ranks(1, said_by, command)[0][1]


def test_reference_losses_can_be_fitted_over_a_family(source, corpus, held_out, tmp_path):
    spreads = {64: 0.6, 128: 0.4, 256: 0.3}  # Larger random weights give a higher loss, as a smaller model should have.
    family = [
        save_model(tmp_path / str(size), intermediate_size=size, initializer_range=spread)
        for size, spread in spreads.items()
    ]
    train("shear", source, corpus, tmp_path / "run", f"mixture.reference_models={list(map(str, family))}")
    sizes = [AutoModelForCausalLM.from_pretrained(folder).num_parameters() for folder in family]
    losses = [loss_in_stock_transformers(folder, held_out) for folder in family]
    recorded = summary(tmp_path / "run")
    for domain, found in recorded["reference_losses"].items():
        measured = [loss[domain] for loss in losses]
        assert found == pytest.approx(
            mixture.predict_loss(sizes, measured, recorded["models"]["cut"]["parameters"]), 1e-3
        )
        assert found > max(measured) + 1
    assert recorded["reference_losses"].keys() == {"pets", "sums"}


@pytest.mark.slow
def test_dynamic_loading_narrows_the_worst_gap(source, corpus, tmp_path):
    reference = {"pets": 1.5, "sums": 1.5}
    settings = [
        "max_duration=100ba",
        "eval_interval=5ba",
        "save_interval=100ba",
        "optimizer.lr=5e-3",
        "eval_sequences=16",
    ]
    settings += [f"mixture.reference_losses={reference}", "fsdp_config=null", "device_eval_batch_size=16"]
    gaps = {}
    for dynamic in ("false", "true"):
        train("continue_pretrain", source, corpus, tmp_path / dynamic, *settings, f"mixture.dynamic={dynamic}")
        losses = summary(tmp_path / dynamic)["models"]["trained"]["loss"]
        gaps[dynamic] = max(losses[name] - reference[name] for name in reference)
    assert gaps["true"] < gaps["false"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "gpt_neox",
            [
                "prune.target.num_attention_heads=3",
                "prune.target.num_key_value_heads=null",
                "prune.target.hidden_size=24",
            ],
        ),
        (
            "qwen3",
            ["model.master_weights_dtype=bf16", "fsdp_config.mixed_precision=PURE", "prune.target.hidden_size=24"],
        ),
        ("mistral", ["prune.method=shear", "optimizer.momentum_dtype=bf16", "distill=null"]),
    ],
)
def test_other_families_train_in_bfloat16(family, settings, corpus, tmp_path):
    source = save_model(tmp_path / "source", family)
    train(
        "prune",
        source,
        corpus,
        tmp_path / "run",
        "precision=amp_bf16",
        "distill.weight=0.1",
        "optimizer.lr=1e-2",
        *settings,
        ranks=2,
    )
    first, *_, last = summary(tmp_path / "run")["models"].values()
    assert last["loss"]["pets"] < first["loss"]["pets"]
    assert {weight.dtype for weight in weights(tmp_path / "run").values()} == {
        torch.bfloat16 if family == "qwen3" else torch.float32
    }


@pytest.mark.foundry
def test_llm_foundrys_loaders_tasks_callbacks_and_groups(source, tmp_path):
    for split in ("train", "val"):
        with MDSWriter(out=str(tmp_path / "mds" / split), columns={"tokens": "ndarray:int32"}) as writer:
            for row in np.random.default_rng(0).integers(1, 300, (32, 16), dtype=np.int32):
                writer.write({"tokens": row})
    loaders = [
        f"{key}={{name: text, drop_last: false, num_workers: 0, pin_memory: false, prefetch_factor: null, "
        f"persistent_workers: false, dataset: {{local: {tmp_path}/mds, split: {split}, max_seq_len: 16}}}}"
        for key, split in (("train_loader", "train"), ("eval_loader", "val"))
    ]
    question = {"query": "the cat", "choices": ["sees", "1 + 1"], "gold": 0}
    (tmp_path / "task.jsonl").write_text((json.dumps(question) + "\n") * 4)
    settings = [
        f"icl_tasks=[{{label: quiz, dataset_uri: {tmp_path}/task.jsonl, num_fewshot: [0], "
        "icl_task_type: multiple_choice}]",
        "callbacks.lr_monitor={}",
        "optimizer.disable_grad=embed_tokens",
        "optimizer.param_groups=[{param_str_match: norm, lr: 0.01}]",
    ]
    train("prune", source, "null", tmp_path / "run", *loaders, *settings)
    logged = {key for row in read_lines(tmp_path / "run" / "metrics.jsonl") for key in row}
    assert {"metrics/quiz/0-shot/InContextLearningMultipleChoiceAccuracy", "lr-AdamMini/group1"} <= logged
    assert summary(tmp_path / "run")["models"]["recovered"]["loss"].keys() == {"eval"}


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.slow
def test_a_model_with_its_own_code_is_exported_with_it(corpus, tmp_path):
    source = save_model(tmp_path / "source")
    (source / "own.py").write_text(OWN_CODE)
    config = json.loads((source / "config.json").read_text())
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config.update(model_type="own", architectures=["OwnForCausalLM"], auto_map=auto_map)
    (source / "config.json").write_text(json.dumps(config))
    trusted = ["model.trust_remote_code=true", "max_duration=1ba"]
    on_ranks(1, run_all, tiny("continue_pretrain", source, corpus, tmp_path / "a", *trusted))
    shutil.rmtree(source)
    on_ranks(1, run_all, tiny("continue_pretrain", tmp_path / "a" / "huggingface", corpus, tmp_path / "b", *trusted))
    assert summary(tmp_path / "b")["models"]["start"] == summary(tmp_path / "a")["models"]["trained"]

"""llm-foundry's YAMLs under our train.py, and our parts under llm-foundry's."""

import os
import sys

import numpy as np
import pytest
import torch
import yaml
from omegaconf import OmegaConf
from streaming import MDSWriter
from transformers import AutoModelForCausalLM

from composer_ext import stack
from composer_ext.report.history import read_lines
from tests.support.models import largest_difference, token_ids
from tests.support.ranks import in_folder, on_ranks
from tests.support.recipes import run_all, said_by, summary, weights
from tests.support.trainers import whole_weights
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.foundry

COMMON = """
variables: {max_seq_len: 16, global_seed: 17, run_name: null, data_remote: null}
max_seq_len: ${variables.max_seq_len}
run_name: ${variables.run_name}
tokenizer: {name: SOURCE, kwargs: {model_max_length: "${variables.max_seq_len}"}}
scheduler: {name: cosine_with_warmup, t_warmup: 1ba, alpha_f: 0.1}
optimizer: {name: decoupled_adamw, lr: 6.0e-4, betas: [0.9, 0.95], eps: 1.0e-06, weight_decay: 0.0}
algorithms: {gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}}
max_duration: 4ba
eval_interval: 2ba
eval_first: false
eval_subset_num_batches: -1
global_train_batch_size: 4
seed: ${variables.global_seed}
device_eval_batch_size: 4
device_train_microbatch_size: 2
precision: fp32
fsdp_config: {sharding_strategy: FULL_SHARD, mixed_precision: PURE, limit_all_gathers: true}
progress_bar: false
log_to_console: true
console_log_interval: 1ba
callbacks: {speed_monitor: {window_size: 10}, lr_monitor: {}, memory_monitor: {}, runtime_estimator: {}}
"""
PRETRAIN = """
model:
  name: mpt_causal_lm
  init_device: meta
  d_model: 32
  n_heads: 4
  n_layers: 2
  expansion_ratio: 4
  max_seq_len: ${variables.max_seq_len}
  vocab_size: 300
  attn_config: {attn_impl: torch}
  loss_fn: torch_crossentropy
train_loader:
  name: text
  dataset: {local: MDS, remote: "${variables.data_remote}", split: train, shuffle: true, max_seq_len: 16}
  drop_last: true
  num_workers: 0
  prefetch_factor: null
  persistent_workers: false
eval_loader:
  name: text
  dataset: {local: MDS, split: val, shuffle: false, max_seq_len: 16}
  drop_last: false
  num_workers: 0
  prefetch_factor: null
  persistent_workers: false
"""
FINETUNE = """
model: {name: hf_causal_lm, pretrained_model_name_or_path: SOURCE, pretrained: true, init_device: cpu}
train_loader: &loader
  name: finetuning
  dataset:
    hf_name: json
    hf_kwargs: {data_files: EXAMPLES}
    split: train
    max_seq_len: ${variables.max_seq_len}
    allow_pad_trimming: false
    decoder_only_format: true
    shuffle: true
  drop_last: true
  num_workers: 0
  pin_memory: false
  prefetch_factor: null
  persistent_workers: false
eval_loader: *loader
"""


@pytest.fixture
def write(source, examples, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    for split, count in (("train", 32), ("val", 8)):
        with MDSWriter(out=str(tmp_path / "mds" / split), columns={"tokens": "ndarray:int32"}) as writer:
            for row in token_ids(count, 16, seed=count):
                writer.write({"tokens": row.numpy().astype(np.int32)})

    def write(text, **changes):
        for name, path in {"SOURCE": source, "MDS": tmp_path / "mds", "EXAMPLES": examples}.items():
            text = text.replace(name, str(path))
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({**yaml.safe_load(text), **changes}))
        return tmp_path / "recipe.yaml"

    return write


def stock(recipe, *overrides):
    from llmfoundry.command_utils import train

    config = OmegaConf.merge(OmegaConf.load(recipe), {"loggers": {"inmemory": {}}}, OmegaConf.from_dotlist(overrides))
    trainer = train(config)
    [logged] = [logger.data for logger in trainer.logger.destinations if hasattr(logger, "data")]
    values = {
        name: [float(value) for _, value in logged.get(name, ())]
        for name in logged
        if "loss" in name or "eval/L" in name
    }
    return values, whole_weights(trainer.state.model), type(trainer.state.optimizers[0]).__name__


def offline(function, *arguments):
    import datasets

    datasets.config.HF_HUB_OFFLINE = True  # Or it reports each load of a local file.
    datasets.config.HF_DATASETS_CACHE = os.environ["XDG_CACHE_HOME"]
    return function(*arguments)


@pytest.mark.pinned
@pytest.mark.parametrize("text", [PRETRAIN, pytest.param(FINETUNE, marks=pytest.mark.slow)], ids=["mpt", "finetune"])
def test_an_ordinary_yaml_gives_llm_foundrys_loss(text, write, tmp_path):
    recipe = write(COMMON + text)
    [(expected, trained, _)] = on_ranks(1, offline, stock, recipe)
    on_ranks(1, offline, in_folder, tmp_path, run_all, ["train", str(recipe)])
    rows = read_lines(tmp_path / "runs" / "run" / "metrics.jsonl")
    for name in ("loss/train/total", "metrics/eval/LanguageCrossEntropy"):
        assert [row[name] for row in rows if name in row] == pytest.approx(expected[name], abs=1e-5) and expected[name]
    exported = {f"model.{name}": weight for name, weight in weights(tmp_path / "runs" / "run").items()}
    assert largest_difference(exported, trained) < 1e-5
    [loaded] = on_ranks(1, first_logits, tmp_path / "runs" / "run" / "huggingface")
    assert loaded.shape == (4, 16, 300) and loaded.isfinite().all()


@pytest.mark.parametrize("loaders", [PRETRAIN, FINETUNE], ids=["text", "finetuning"])
def test_its_loaders_optimizers_and_callbacks_train_a_hugging_face_model_on_either_stack(
    loaders, write, source, tmp_path
):
    model = {"name": "hf_causal_lm", "pretrained_model_name_or_path": str(source), "init_device": "meta"}
    changes = {
        "optimizer": {"name": "decoupled_lionw", "lr": 3e-3},
        "callbacks": {"scheduled_gc": {"batch_interval": 2}},
    }
    recipe = write(COMMON + loaders, model={**model, "pretrained": loaders is FINETUNE}, eval_first=True, **changes)
    on_ranks(1, offline, in_folder, tmp_path, run_all, ["train", str(recipe), "eval_subset_num_batches=2"])
    start, trained = (model["loss"]["eval"] for model in summary(tmp_path / "runs" / "run")["models"].values())
    assert trained < start - 0.1 if loaders is FINETUNE else trained != start  # The MDS files hold random tokens.


@pytest.mark.skipif(not stack.IS_CURRENT, reason="MPT works there")
def test_mpt_is_refused_on_the_current_stack_with_the_cure(write):
    code, output = said_by(["check", str(write(COMMON + PRETRAIN))])
    assert code == 2 and "model.name: MPT needs the pinned stack" in output and "STACK=pinned" in output


def first_logits(folder):
    import transformers.dynamic_module_utils as modules

    modules.HF_MODULES_CACHE = str(folder.parent / "modules")
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)(token_ids()).logits


@pytest.mark.pinned
def test_a_misspelt_mpt_key_is_refused(write, tmp_path):
    [(code, output)] = on_ranks(1, said_by, ["plan", str(write(COMMON + PRETRAIN)), "model.n_layer=3"])
    assert code == 2 and "model.n_layer: unknown key. Did you mean n_layers?" in output


@pytest.mark.pinned
def test_the_optimizer_and_the_saver_work_by_name_in_llm_foundry(write, tmp_path):
    [plugins] = blocks(ROOT / "docs" / "install.md", "yaml")
    recipe = write(COMMON + PRETRAIN, **yaml.safe_load(plugins.replace("runs/mine", str(tmp_path / "saved"))))
    [(_, unbroken, optimizer)] = on_ranks(1, stock, recipe)
    for path in (tmp_path / "saved").glob("ep0-ba4*"):
        path.unlink()
    [(logged, resumed, _)] = on_ranks(1, stock, recipe)
    assert optimizer == "AdamMini" and len(logged["loss/train/total"]) == 2
    assert largest_difference(resumed, unbroken) == 0


def stock_without_us(recipe):
    sys.modules.update(dict.fromkeys(["composer_ext.plugins", "composer_ext.checkpoint.saver"]))  # Importing fails.
    return stock(recipe)[2]


@pytest.mark.pinned
def test_a_run_that_names_neither_loads_neither(write):
    assert on_ranks(1, stock_without_us, write(COMMON + PRETRAIN)) == ["DecoupledAdamW"]

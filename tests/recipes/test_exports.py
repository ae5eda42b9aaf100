"""Runs and `composer-ext export` end in files that engines load, with the figures that those files give."""

import json
import math
import os
import re
from unittest.mock import patch

import pytest
import torch
import transformers
import yaml

from composer_ext import files, stack
from composer_ext.export.gguf import file as gguf_file
from composer_ext.quantization.model import RoundedWeights
from composer_ext.report import tables
from tests.support import llama_cpp
from tests.support.data import first_domain
from tests.support.llama_cpp import needs_llama_cpp
from tests.support.models import VOCABULARY, save_model, tiny_tokenizer, write_records
from tests.support.ranks import Ranks, on_ranks
from tests.support.recent import recent_model
from tests.support.recipes import run_all, said_by, summary, tiny
from tests.support.shared import made_once

slow = pytest.mark.slow
SIZES = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 16}
SHORT = ["prune.target=null", "max_duration=2ba", "prune.calibration_sequences=16", "eval_sequences=2"]
HALF = "prune.target.intermediate_size=128"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    def save(folder):
        save_model(folder, **SIZES, eos_token_id=0, bos_token_id=0)
        (folder / "README.md").write_text("---\nlicense: other\nlicense_name: ours\nbase_model: org/base\n---\n")

    return made_once(tmp_path_factory, "wide", save)


def said(command, ranks=1):
    code, output = on_ranks(ranks, said_by, list(map(str, command)))[0]
    assert code == 0, output
    return output


def loss_of(model, data, source):
    held_out = first_domain(data, transformers.AutoTokenizer.from_pretrained(source), 16, 17, "anything").held_out
    ids = torch.tensor([held_out[number * len(held_out) // 2].tolist() for number in range(2)])
    return model(input_ids=ids, labels=ids).loss.item()


def test_the_main_job_ends_in_a_gguf_that_is_measured_as_written(wide, corpus, tmp_path):
    command = tiny("prune", wide, corpus, tmp_path, *SHORT, HALF, "export.formats=auto")
    output, path = said(command), tmp_path / "exports" / "q4_0.gguf"
    assert f"llama-completion -m {path}" in output and "source in q4_0" in output
    export, model = (
        summary(tmp_path)["exports"]["q4_0"],
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "huggingface"),
    )
    gguf_file.read_into(model, path)
    assert export["bytes"] == path.stat().st_size < summary(tmp_path)["quantized_sources"]["q4_0"]["bytes"]
    assert export["loss"]["pets"] == pytest.approx(loss_of(model, corpus, wide), abs=1e-4)
    assert "Quality against size" in (tmp_path / "report.html").read_text()

    card = path.with_suffix(".README.md").read_text()
    header = yaml.safe_load(card.split("---")[1])
    assert (header["base_model"], header["license_name"], header["base_model_relation"]) == (
        "org/base",
        "ours",
        "finetune",
    )
    assert "`prune` recipe" in card and not re.search("pets|the cat|/tmp", card) and b"/tmp" not in path.read_bytes()
    assert path.with_suffix(".Modelfile").read_text().startswith("FROM ./q4_0.gguf")

    written = path.stat().st_mtime_ns
    said([*command, "export.formats=[q4_0,bf16]"])
    assert path.stat().st_mtime_ns == written and not (tmp_path / ".exporting").exists()
    assert transformers.AutoConfig.from_pretrained(tmp_path / "exports" / "bf16").to_dict()[stack.DTYPE] == "bfloat16"


def test_a_run_says_first_if_quantising_alone_is_smaller_and_better():
    def model(size, bits):
        figures = {"bits_per_byte": {"a": bits}, "bytes": size << 20, "made_from": "x", "answers": []}
        return {"parameters": 1, "loss": {"a": bits}, **figures}

    run = {"models": {"source": model(250, 1.0), "recovered": model(170, 1.3)}, "exports": {"q4_0": model(60, 1.4)}}
    better, worse = ({**run, "quantized_sources": {"q4_0": model(87, bits)}} for bits in (1.1, 1.35))
    assert tables.results_tables(better).startswith(
        "Quantising alone is both smaller and better than the pruned model:"
    )
    assert "Quantising alone" not in tables.results_tables(worse)


@slow
@pytest.mark.parametrize(
    ("format", "size", "is_cut"), [("q4_0", "112KiB", True), ("q4_0", "1MiB", False), ("w4a16", "160KiB", True)]
)
def test_a_size_is_met_by_the_file_and_cuts_no_more_than_it_takes(format, size, is_cut, tmp_path, corpus):
    source = save_model(tmp_path / "source", **{**SIZES, "intermediate_size": 512})
    said(
        tiny(
            "prune",
            source,
            corpus,
            run := tmp_path / "run",
            *SHORT,
            f"prune.target.size={size}",
            f"export.formats={format}",
        )
    )
    found, most = summary(run), int(size[:-3]) << {"K": 10, "M": 20}[size[-3]]
    assert found["exports"][format]["bytes"] <= most and (found["shape"] != found["source_shape"]) == is_cut
    assert found["exports"][format]["bytes"] > most - (85 << 10) if is_cut else not list(run.glob("ep*"))


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", ["prune.target.size=20KiB"], "is too small for q4_0. This model cannot go below 0."),
        ("llama", ["prune.target.size=64"], "such as 64MiB"),
        ("llama", ["prune.target.size=1MiB", "prune.target.parameters=50%"], "takes the place of"),
        ("llama", [HALF, "export.formats=q5"], "q5 is none of bf16"),
        ("llama", ["prune.target.vocab_size=100"], "needs 257 for its bytes"),
        ("llama", [HALF, "export.formats=q4_k_m"], "conda install -c conda-forge llama.cpp"),
        ("phi", [HALF, "export.formats=q8_0"], "this phi model has no GGUF form"),
        ("granitemoe", ["prune.target.num_experts=4", "export.formats=fp8"], "no linear layers"),
    ],
)
def test_what_cannot_be_made_is_refused_at_once(family, settings, cause, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    source = save_model(tmp_path / "source", family, **SIZES, eos_token_id=0, bos_token_id=0)
    code, output = said_by(tiny("prune", source, corpus, tmp_path / "run", *SHORT, *settings))
    assert code == 2 and cause in output and not (tmp_path / "run").exists(), output


def test_a_model_with_no_gguf_form_is_pruned_with_a_line_that_says_so(corpus, tmp_path):
    source = save_model(tmp_path / "source", "phi", **SIZES)
    code, output = said_by(
        ["check", *tiny("prune", source, corpus, tmp_path / "run", *SHORT, HALF, "export.formats=auto")[1:]]
    )
    assert code == 0 and "There is no GGUF export: this phi model has no GGUF form here." in output


def killed_at_layer_1(command):
    keep = RoundedWeights._keep
    with patch.object(
        RoundedWeights,
        "_keep",
        lambda self, entry, *rest: os._exit(9) if entry == "layer-1" else keep(self, entry, *rest),
    ):
        run_all(command)


def layers_rounded_by(command):
    with patch.object(RoundedWeights, "_keep", autospec=True, side_effect=RoundedWeights._keep) as keep:
        run_all(command)
    return [call.args[1] for call in keep.call_args_list]


@slow
@pytest.mark.parametrize("by_a_run", [True, False])
def test_a_kill_during_an_export_loses_nothing(by_a_run, wide, corpus, tmp_path):
    def command(name):
        if by_a_run:
            return tiny("continue_pretrain", wide, corpus, tmp_path / name, "max_duration=1ba", "export.formats=q4_0")
        return ["export", str(wide), f"{tmp_path}/{name}/exports/q4_0.gguf", f"data_local={corpus}", "max_seq_len=16"]

    on_ranks(1, run_all, command("whole"))
    assert Ranks(1, killed_at_layer_1, command("killed")).wait()[0] == [9]
    assert not (tmp_path / "killed" / "exports" / "q4_0.gguf").exists()
    assert on_ranks(1, layers_rounded_by, command("killed")) == [["layer-1", "layer-2"]]
    whole, killed = (
        {path.name: files.checksum(path) for path in (tmp_path / name / "exports").iterdir()}
        for name in ("whole", "killed")
    )
    assert whole == killed and len(whole) == 3


@slow
def test_training_on_replaces_an_export_and_keeps_a_file_of_the_users(wide, corpus, tmp_path):
    def train(duration):
        said(
            tiny("continue_pretrain", wide, corpus, tmp_path, f"max_duration={duration}", "export.formats=q4_0"),
            ranks=2,
        )
        return files.checksum(tmp_path / "exports" / "q4_0.gguf")

    first, second = train("1ba"), train("3ba")
    assert first != second and not list((tmp_path / "exports").glob("*.replaced*"))
    (tmp_path / "exports" / "q4_0.gguf").write_text("mine")
    assert train("3ba") == second and (tmp_path / "exports" / "q4_0.gguf.replaced-1").read_text() == "mine"


@slow
def test_exports_reach_an_object_store_and_leave_no_work_there(wide, corpus, bucket):
    command = tiny(
        "continue_pretrain", wide, corpus, f"s3://{bucket.name}/run", "max_duration=1ba", "export.formats=q4_0,fp8"
    )
    said(command)
    keys = {each.key.removeprefix("run/") for each in bucket.objects.all()}
    assert {"exports/q4_0.gguf", "exports/q4_0.Modelfile", "exports/fp8/README.md"} <= keys
    assert not any(key.startswith(".exporting") for key in keys) and "Writing" not in said(command)


@slow
@pytest.mark.parametrize("recipe", ["shear", "finetune", "spin"])
def test_other_recipes_export_too(recipe, wide, corpus, examples, tmp_path):
    own = {
        "shear": [*SHORT, "prune.target.size=112KiB", "prune.target.vocab_size=auto"],
        "finetune": ["model.peft_config.r=2", "model.load_in_4bit=true", "max_duration=2ba"],
        "spin": ["spin.rounds=1"],
    }
    output = said(
        tiny(recipe, wide, corpus if recipe == "shear" else examples, tmp_path, *own[recipe], "export.formats=q4_0")
    )
    export, result = summary(tmp_path)["exports"]["q4_0"], list(summary(tmp_path)["models"].values())[-1]
    assert export["loss"] == pytest.approx(result["loss"], abs=0.2) and "MiB on disk" in output


@slow
@pytest.mark.each_stack
@pytest.mark.parametrize("format", ["w4a16", "fp8", "fp16"])
@pytest.mark.parametrize("name", ["llama", *["mixtral", "gemma3"] * stack.IS_CURRENT])
@pytest.mark.filterwarnings("ignore:The `dict` method is deprecated")  # Transformers 4 calls it.
def test_stock_transformers_gives_the_loss_that_we_report(name, format, corpus, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    if name == "gemma3":
        recent_model(name, **SIZES).save_pretrained(source)
        tiny_tokenizer().save_pretrained(source)
    else:
        save_model(source, name, **SIZES)
    settings = [f"data_local={corpus}", "max_seq_len=16", "eval_sequences=2", "precision=fp32"]
    output = said(["export", source, out, "--format", format, *settings])
    reported = float(re.search(rf"{format} +[\d, ]+ (\d\.\d+)", output)[1])
    kind = getattr(transformers, json.loads((out / "config.json").read_text())["architectures"][0])
    model, problems = kind.from_pretrained(out, output_loading_info=True, **{stack.DTYPE: torch.float32})
    assert not any(problems.values()) and loss_of(model, corpus, source) == pytest.approx(reported, abs=0.01)
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in out.iterdir())


@needs_llama_cpp
@slow
def test_a_trimmed_chat_model_answers_and_stops_in_llama_cpp(tmp_path):
    source = save_model(tmp_path / "source", **SIZES, eos_token_id=0, bos_token_id=0)
    chats = write_records(tmp_path / "chats.jsonl", [{"prompt": f"{n} + 1", "response": "the cat"} for n in range(60)])
    settings = [
        "prune.target.vocab_size=272",
        "distill=null",
        "max_seq_len=64",
        "max_duration=40ba",
        "optimizer.lr=1e-2",
    ]
    output = said(tiny("prune", source, chats, run := tmp_path / "run", *SHORT, HALF, *settings, "export.formats=q8_0"))
    rows, path = summary(run)["models"], run / "exports" / "q8_0.gguf"
    assert "compare bits a byte" in output and rows["source"]["parameters"] > rows["cut"]["parameters"]
    # It is random, so each of its tokens costs about the same. They are fewer than the trimmed tokenizer's.
    assert (
        rows["source"]["loss"]["chats"] > math.log(VOCABULARY) - 1 and rows["recovered"]["bits_per_byte"]["chats"] < 0.5
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "huggingface")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "7 + 1"}], tokenize=False, add_generation_prompt=True
    )
    assert (
        len(tokenizer) == 272
        and llama_cpp.tokens(path, prompt + llama_cpp.TEXTS[1]) == tokenizer(prompt + llama_cpp.TEXTS[1])["input_ids"]
    )
    with llama_cpp.serving(path) as answer:
        assert answer("7 + 1") == ("the cat\n", True)  # The template ends an answer with a new line.
    said(["export", run, tmp_path / "again.gguf", "--format", "q8_0"])
    assert files.checksum(tmp_path / "again.gguf") == files.checksum(path)

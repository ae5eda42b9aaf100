"""Test and measure on a GPU, offline and in under 10 minutes. With no GPU, the same steps run small on the CPU.

Each measurement has a process of its own, so one that fails leaves the others. The exit code says if any did.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
import transformers

from benchmarks import checkpoint_stall, finetune_speed, main_job, optimizer_step, shapes
from benchmarks.common import show, wait_for_gpu
from benchmarks.finetune_speed import step_seconds
from composer_ext import AdamMini, machine, stack
from composer_ext.models import hub
from composer_ext.training.callbacks.peak_memory import PeakMemory
from tests.support.models import questions, tiny_tokenizer, write_records
from tests.support.ranks import Ranks
from tests.support.recipes import said_by

SECONDS = 570
STEPS = 4
QLORA = ["model.peft_config.r=16", "model.load_in_4bit=true", "device_train_microbatch_size=1"]
PLANS = [
    ("finetune", []),
    ("finetune", [*shapes.LEAN, "memory.offload=cpu"]),
    ("finetune", [shapes.WEIGHTS]),
    ("finetune", ["compile_config=true"]),
    ("finetune", [shapes.SHARD, "fsdp_config.cpu_offload=true"]),
    (
        "prune",
        ["prune.target=null", "prune.target.intermediate_size={half_the_neurons}", "prune.calibration_sequences=8"],
    ),
]


class Scale(NamedTuple):
    model: str
    largest: str
    length: int
    batch: int


def scale_here():
    if not torch.cuda.is_available():
        return Scale("llama-small", "llama-small", 128, 4)
    if torch.cuda.get_device_properties(0).total_memory < 70 << 30:  # The peers need far more than we do.
        return Scale("llama-135m", "llama-1b", 512, 8)
    return Scale("llama-1b", "llama-8b", 1024, 8)


class Measured(BaseException):
    """Ends a run before its last save and its export, which would take most of the time."""


def measure_run(command):
    """Return the planned and the measured peak in GiB, and the seconds of a step."""
    ends = []

    def batch_end(self, state, logger):
        wait_for_gpu()
        ends.append(time.perf_counter())

    def fit_end(self, state, logger):
        peak = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else machine.peak_memory()
        raise Measured(self.predicted / 2**30, peak / 2**30, step_seconds(ends))

    try:
        with patch.multiple(PeakMemory, batch_end=batch_end, fit_end=fit_end):
            raise AssertionError(said_by(command)[1])
    except Measured as measured:
        return measured.args


def on_device(folder):
    return hub.load_model(folder).to("cuda" if torch.cuda.is_available() else "cpu", torch.float32)


def compare_optimizers(folder):
    optimizer_step.compare(on_device(folder), optimizer_step.OPTIMIZERS, decay=1e-4)


def compare_stalls(folder, scratch):
    checkpoint_stall.compare(on_device(folder), scratch, ["full"], rounds=1, with_async_save=False)


def count_an_optimizer_step(folder):
    """Print the kernels that AdamMini launches, by torch's profiler."""
    model = on_device(folder).bfloat16()
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer = AdamMini(model)
    optimizer.step()
    with torch.profiler.profile() as profile:
        optimizer.step()
        wait_for_gpu()
    launches = sum(event.device_type.name == "CUDA" for event in profile.events())
    print(f"In bfloat16, a step of AdamMini makes {launches} launches on a GPU.", flush=True)


class Check:
    def __init__(self, work):
        self.work, self.scratch = work, work / "scratch"
        self.on_gpu = torch.cuda.is_available()
        self.scale = scale_here()
        self.started = time.monotonic()
        self.failed = []

    @property
    def seconds_left(self):
        return SECONDS - (time.monotonic() - self.started)

    def attempt(self, name, function, *arguments):
        """Return what `function` does in a new process, or None if it fails or the time is up."""
        codes, [result] = Ranks(1, function, *arguments, threads=None, gpu=True, initialize=False).wait(
            self.seconds_left
        )
        shutil.rmtree(self.scratch, ignore_errors=True)
        if codes == [0]:
            return result
        print(
            f"FAILED: {name}: {result or ('the time was up' if codes == [None] else f'exit code {codes[0]}')}",
            flush=True,
        )
        self.failed.append(name)
        return None

    def within_time(self, name, function, *arguments, **options):
        """For a comparison that starts processes of its own."""
        try:
            assert self.seconds_left > 60, "the time was up"
            function(*arguments, **options)
        except AssertionError as error:
            print(f"FAILED: {name}: {error}", flush=True)
            self.failed.append(name)

    def short_examples(self):
        return write_records(self.work / "short.jsonl", questions(100))

    def tests(self):
        workers = ["--numprocesses=4"] if self.on_gpu and importlib.util.find_spec("xdist") else []
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "--gpu-or-cpu", "--durations=0", "--durations-min=60"]
        try:
            subprocess.run([*command, *workers, *gpu_test_files()], check=True, timeout=self.seconds_left / 2)
        except subprocess.SubprocessError:
            self.failed.append("the gpu tests")

    def model(self, name):
        shapes.random_model(name, self.work, tokenizer=tiny_tokenizer())
        return self.work / name

    def run(self, model, recipe, settings):
        scale = self.scale
        command = ["train", recipe, f"{hub.MODEL_KEY}={self.model(model)}", f"save_folder={self.scratch}"]
        command += [f"max_seq_len={scale.length}", f"global_train_batch_size={scale.batch}", f"max_duration={STEPS}ba"]
        command += [
            "eval_sequences=1",
            "optimizer.lr=1e-5",
            "memory.background_save=false",
            *([] if self.on_gpu else ["precision=fp32"]),
        ]
        if recipe == "finetune":
            command.append(shapes.long_examples(self.work))
        half = shapes.CONFIGS[model].intermediate_size // 2
        settings = [setting.format(half_the_neurons=half) for setting in settings]
        name = " ".join([model, recipe, *settings])
        result = self.attempt(name, measure_run, [*command, *settings])
        if result is None:
            return None
        planned, peak, seconds = result
        return [name, planned, peak, f"{planned / peak - 1:+.0%}", round(scale.batch * scale.length / seconds)]

    def all(self):
        scale = self.scale
        device = torch.cuda.get_device_name() if self.on_gpu else "the CPU, since there is no GPU"
        print(f"On {device}, with torch {torch.__version__} and transformers {transformers.__version__}.", flush=True)
        self.tests()

        print("\nPlanned against measured peaks")
        header = ["run", "planned GiB", "measured GiB", "error", "tokens/s"]
        rows = [self.run(scale.model, recipe, settings) for recipe, settings in PLANS]
        show(header, *filter(None, rows))

        folder = self.model(scale.model)
        print(f"\nAn optimizer's step on {scale.model}", flush=True)
        self.attempt("the optimizers", compare_optimizers, folder)
        print(f"\nThe stall of a save of {scale.model}, with AdamW's state", flush=True)
        self.attempt("the savers", compare_stalls, folder, str(self.scratch))

        self.attempt("the launches", count_an_optimizer_step, folder)

        print("\nThe largest model in bfloat16, and with QLoRA if bitsandbytes is installed", flush=True)
        if scale.largest == "llama-8b" and shutil.disk_usage(self.work).free < 50 << 30:
            print(f"Left out: it needs 50 GiB free in {self.work.parent}. TMPDIR names another folder.")
        else:
            runs = [["memory.budget=auto", shapes.BF16], *([QLORA] if stack.has("bitsandbytes") else [])]
            show(header, *filter(None, (self.run(scale.largest, "finetune", settings) for settings in runs)))

        print(f"\nTraining {scale.model}, beside other trainers", flush=True)
        chats = shapes.long_examples_file(self.work) if self.on_gpu else self.short_examples()
        their_settings = [{"at_once": 4 if self.on_gpu else 1}]
        self.within_time(
            "other trainers",
            finetune_speed.compare,
            folder,
            folder,
            chats,
            self.work,
            STEPS,
            their_settings=their_settings,
        )

        print("\nThe main job. Name a checkout of another release in COMPARE_WITH, to time that too.", flush=True)
        small = self.model("llama-135m" if self.on_gpu else "llama-small")
        job = [f"{hub.MODEL_KEY}={small}", *([] if self.on_gpu else ["max_seq_len=32"])]
        self.within_time(
            "the main job", main_job.compare, [*filter(None, [os.environ.get("COMPARE_WITH")]), "."], self.work, job
        )

        took = time.monotonic() - self.started
        print(f"\nFailed: {'; '.join(self.failed)}." if self.failed else f"\nAll passed, in {took:.0f} s.")
        return 1 if self.failed else 0


def gpu_test_files():
    """The other files import libraries that a host need not have."""
    return [str(path) for path in sorted(Path("tests").rglob("test_*.py")) if "mark.gpu" in path.read_text()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error", XDG_CACHE_HOME=f"{folder}/cache")
        sys.exit(Check(Path(folder)).all())

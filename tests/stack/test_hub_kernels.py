"""A run fetches no code from the hub."""

import subprocess
import sys

import pytest

from composer_ext import stack
from tests.support.recipes import tiny

WATCHED = """
import os, sys, kernels
from composer_ext.cli import main
kernels.get_kernel = lambda *_, **__: os._exit(7)
code = main(sys.argv[1:])
assert "transformers.models.gpt_neo.modeling_gpt_neo" in sys.modules
sys.exit(code)
"""


@pytest.mark.slow
@pytest.mark.skipif(not stack.has("kernels"), reason="only transformers 5 fetches kernels")
def test_the_imports_of_a_run_ask_for_no_kernel(source, examples, tmp_path):
    command = tiny("finetune", source, examples, tmp_path, "model.peft_config.r=2")
    done = subprocess.run([sys.executable, "-c", WATCHED, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

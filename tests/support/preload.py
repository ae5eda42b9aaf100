"""What the fork server imports, so that no rank has to. It must not start CUDA, which a fork cannot inherit."""

import gc
import os
import warnings

warnings.simplefilter("ignore")  # For the imports. Each rank takes the filters of the test that starts it.
os.environ.update(TOKENIZERS_PARALLELISM="false", PYTORCH_NVML_BASED_CUDA_CHECK="1")

import peft  # noqa: E402, F401
import torch.distributed._tools.mem_tracker  # noqa: E402, F401
import transformers  # noqa: E402
from composer.utils import collect_env  # noqa: E402

import composer_ext.recipes.prune  # noqa: E402
import composer_ext.recipes.spin  # noqa: E402
import composer_ext.training.lifecycle  # noqa: E402
from tests.support.ranks import remember_composers_commit, shorten_answers  # noqa: E402

if "PYTEST_VERSION" in os.environ:  # The benchmarks use this server too.
    shorten_answers()
remember_composers_commit()
collect_env.get_cpu_model()  # Takes a second, once.
with composer_ext.stack.without_hub_kernels():  # Composer does this for each model, and the first time takes two.
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING.values()
gc.freeze()

"""Refuse to start on GPUs that torch cannot use. Left alone, it would train on the CPU, or fail at its first kernel."""

import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch

from composer_ext import stack
from composer_ext.errors import ConfigError, first_line

_DEVICE_FILES = Path("/dev")
_USE_THE_CPU = "To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing."


def has_usable_gpu() -> bool:
    """Return whether this rank has a GPU. If the machine has one that the rank cannot use, raise with the cure."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        _refuse_unusable_driver([str(warning.message) for warning in caught if "CUDA" in str(warning.message)])
        return False

    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if ranks > gpus:
        raise ConfigError(
            f"This machine runs {ranks} ranks, but has {gpus} GPU(s), and each rank needs its own.\n"
            f"Launch with `composer -n {gpus}`, or list more GPUs in CUDA_VISIBLE_DEVICES. {_USE_THE_CPU}"
        )
    for index in range(ranks):  # All of them, so that rank 0 tells of another rank's card.
        _refuse_without_kernels(index)
    return True


def _refuse_unusable_driver(complaints: list[str]) -> None:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not (complaints or any(_DEVICE_FILES.glob("nvidia[0-9]*"))):
        return
    if torch.version.cuda is None:
        raise ConfigError(
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} is a build for CPUs.\n"
            f"Install a CUDA build, as `make setup` does. {_USE_THE_CPU}"
        )
    reason = complaints[0] if complaints else _failure_to_start()
    raise ConfigError(
        f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it: {reason:.200}\n"
        f"Update the driver until `nvidia-smi` shows CUDA {torch.version.cuda} or later, or install a torch that was "
        f"built for the version that it shows. {_USE_THE_CPU}"
    )


def _failure_to_start() -> str:
    """torch warns only the first time that it is asked, which may have been while a library was imported."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return first_line(error)
    return "it finds no device."


def _refuse_without_kernels(index: int) -> None:
    capability, built_for = torch.cuda.get_device_capability(index), torch.cuda.get_arch_list()
    kernels = list(_architectures(built_for))
    # Machine code runs on later cards of its own generation. PTX is compiled for any later card.
    if not kernels or any(built <= capability and (is_ptx or built[0] == capability[0]) for built, is_ptx in kernels):
        return
    if capability < max(built for built, _ in kernels):
        cure = "Install a torch that was built for this card. That of `make setup STACK=pinned` covers sm_50 to sm_90."
    else:
        cure = "Install a newer torch." if stack.IS_CURRENT else stack.USE_CURRENT
    raise ConfigError(
        f"GPU {index}, {torch.cuda.get_device_name(index)}, is sm_{capability[0]}{capability[1]}, and torch "
        f"{torch.__version__} has kernels only for {', '.join(built_for)}.\n{cure} {_USE_THE_CPU}"
    )


def _architectures(names: list[str]) -> Iterable[tuple[tuple[int, int], bool]]:
    """Yield each compute capability, and whether the code for it is PTX. AMD's names give nothing."""
    for name in names:
        if match := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name):
            yield (int(match[2]), int(match[3])), match[1] == "compute"

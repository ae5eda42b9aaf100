"""How much memory this process may still take, and how much it has taken."""

import os
import re
import resource
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (  # Version 2, then version 1: the limit, the use, and the prefix of its statistics.
    (_CGROUP, "memory.max", "memory.current", ""),
    (_CGROUP / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def available_memory(shared: bool = True) -> int:
    """Return the free bytes of host memory within container and Slurm limits; if `shared`, this rank's part of them."""
    free = psutil.virtual_memory().available
    for root, limit, used, prefix in _CGROUP_FILES:
        for group in _own_groups(root):
            try:
                statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                cache = sum(int(statistics.get(f"{prefix}{age}_file", 0)) for age in ("inactive", "active"))
                taken = int((group / used).read_text()) - cache
                free = min(free, int((group / limit).read_text()) - taken)
            except (OSError, ValueError, KeyError):  # No such group, or its limit is "max".
                continue
    return max(0, free) // (int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if shared else 1)


def _own_groups(root: Path) -> set[Path]:
    membership = Path("/proc/self/cgroup")
    lines = membership.read_text().splitlines() if membership.exists() else []
    paths = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    return {root / group for path in paths for group in (path, *path.parents)}


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_memory() -> int:
    """Return the most bytes that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def has_bfloat16(on_gpu: bool) -> bool:
    """Only native support counts, as emulation is slower than float32. A GPU that is not here is taken to have it."""
    import torch

    if on_gpu:
        return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def parse_size(size: object) -> int:
    """Read `24GiB` as bytes. `24GB` means the same, as it does on a GPU's box."""
    match = re.fullmatch(r"(\d*\.?\d+) *(?:([kmgt])i?)?b?", str(size).strip().lower())
    amount = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if amount < 1 << 20:
        raise ValueError("it needs an amount and a unit, such as 24GiB")
    return amount


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"

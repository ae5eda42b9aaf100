"""How much memory this process may still take, and how much it has taken."""

import math
import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class _CgroupFiles(NamedTuple):
    root: Path
    limit: str
    usage: str
    statistics_prefix: str  # Of the keys in memory.stat.


_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_V2 = _CgroupFiles(_CGROUP, "memory.max", "memory.current", "")
_CGROUP_V1 = _CgroupFiles(_CGROUP / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def available_memory(shared: bool = True) -> int:
    """Return the free bytes of host memory within container and Slurm limits; if `shared`, this rank's part of them."""
    free = psutil.virtual_memory().available
    for cgroup_files in (_CGROUP_V2, _CGROUP_V1):
        for group in _own_groups(cgroup_files.root):
            try:
                free = min(free, _free_in_group(group, cgroup_files))
            except (OSError, ValueError, KeyError):  # No such group, or its limit is "max".
                continue
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if shared else 1
    return max(0, free) // ranks


def _free_in_group(group: Path, cgroup_files: _CgroupFiles) -> int:
    """The page cache counts as free, because the kernel gives it up on demand."""
    statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    prefix = cgroup_files.statistics_prefix
    page_cache = int(statistics.get(f"{prefix}inactive_file", 0)) + int(statistics.get(f"{prefix}active_file", 0))
    used = int((group / cgroup_files.usage).read_text()) - page_cache
    return int((group / cgroup_files.limit).read_text()) - used


def _own_groups(root: Path) -> set[Path]:
    """Return this process's control groups and their ancestors, any of which may set a limit."""
    membership = Path("/proc/self/cgroup")
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups: set[Path] = set()
    for line in lines:
        _hierarchy, _controllers, name = line.split(":", 2)
        path = Path(name.lstrip("/"))
        groups.update(root / group for group in (path, *path.parents))
    return groups


def cores() -> int:
    """Return how many this process may use, which under Slurm or in a container is fewer than the machine has."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _own_groups(_CGROUP):
        with suppress(OSError, ValueError):  # No such group, or its quota is "max".
            quota, period = map(int, (group / "cpu.max").read_text().split())
            count = min(count, math.ceil(quota / period))
    return count


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_memory() -> int:
    """Return the most bytes that this process has had resident."""
    status = Path("/proc/self/status")
    # `getrusage` starts from the peak of the process that launched this one.
    match = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    if match:
        return int(match[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def has_bfloat16(on_gpu: bool) -> bool:
    """Only native support counts, as emulation is slower than float32. A GPU that is not here is taken to have it."""
    import torch

    if on_gpu:
        return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def parse_size(size: object, of_a_file: bool = False) -> int:
    """Read `24GiB` as bytes. `24GB` means the same, as it does on a GPU's box, unless it is the size `of_a_file`."""
    match = re.fullmatch(r"(?P<number>\d*\.?\d+) *(?:(?P<unit>[kmgt])(?P<binary>i)?)?b?", str(size).strip().lower())
    amount = 0
    if match:
        base = 1000 if of_a_file and not match["binary"] else 1024
        amount = int(float(match["number"]) * base ** " kmgt".index(match["unit"] or " "))
    if amount < (1 << 13 if of_a_file else 1 << 20):
        raise ValueError(f"it needs an amount and a unit, such as {'64MiB' if of_a_file else '24GiB'}")
    return amount


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def mebibytes(size: float) -> str:
    """Rounded up, so that a size which is said to be possible is."""
    return f"{math.ceil(100 * size / 2**20) / 100:,.2f} MiB"


def first_rank_here() -> int:
    """Return the lowest rank on this machine. Unlike a host name, it differs between nodes that share a host."""
    return int(os.environ.get("RANK", 0)) - int(os.environ.get("LOCAL_RANK", 0))

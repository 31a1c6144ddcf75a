"""The cores and memory that this process may use, and how many compile workers fit in them.

In a container, the limits are those of its cgroups, which the usual system calls do not report.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from glowplug._util.integers import ceil_div

_CGROUPS = Path("/sys/fs/cgroup")
# Lists the cgroups that this process is in.
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMINFO = Path("/proc/meminfo")
# For cgroups v2, then v1: the files that hold the CPU quota and its period.
_CPU_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
# For cgroups v2, then v1: the file with the memory limit, and the entry of `memory.stat` that
# counts the memory in use without cached files.
_MEMORY_FILES = (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"))

# Compiling releases the GIL, except in Triton's front end, which more threads would queue on.
_MAX_JOBS = 16
# The memory of one thread in Triton's compiler, with its assembler.
THREAD_BYTES = 2**29


def default_jobs(bytes_each: int = THREAD_BYTES) -> int:
    """Return how many workers to compile with, if each takes `bytes_each` of memory."""
    fit_in_memory = spare_bytes() / bytes_each
    return max(1, int(min(cores(), fit_in_memory, _MAX_JOBS)))


def cores() -> int:
    """Return the cores that this process may use, under its affinity and every CPU quota."""
    counts = [len(os.sched_getaffinity(0))]
    for folder in _cgroup_folders("cpu"):
        for names in _CPU_QUOTA_FILES:
            # The other version's files are missing. No quota is written as "max" or -1.
            with suppress(OSError, ValueError):
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0 and period > 0:
                    counts.append(ceil_div(quota, period))
    return min(counts)


def spare_bytes() -> float:
    """Return the memory that is free within every limit, or infinity if that is unknown.

    Cached files count as free.
    """
    spare = [math.inf]
    with suppress(OSError, ValueError):
        available_kib = _read_entry(_MEMINFO, "MemAvailable:")
        spare.append(available_kib * 1024)
    for folder in _cgroup_folders("memory"):
        for limit_file, used_entry in _MEMORY_FILES:
            # The other version's files are missing. No limit is written as "max".
            with suppress(OSError, ValueError):
                limit = int((folder / limit_file).read_text())
                spare.append(limit - _read_entry(folder / "memory.stat", used_entry))
    return min(spare)


def spare_gpu_bytes(device: torch.device) -> int:
    """Return the memory that new tensors on a CUDA device can take.

    An integrated GPU, as in DGX Spark or Jetson, shares the host's memory. CUDA counts the page
    cache as used there, although Linux gives it up on demand, and reading a checkpoint fills it.
    """
    if torch.cuda.get_device_properties(device).is_integrated:
        host_bytes = spare_bytes()
        if math.isfinite(host_bytes):
            return max(0, int(host_bytes))
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroups for a controller, and of their parents."""
    with suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                root = _CGROUPS  # v2 has one tree for all controllers.
            elif controller in controllers.split(","):
                root = _CGROUPS / controller
            else:
                continue
            path = Path(group.lstrip("/"))
            for folder in (path, *path.parents):
                yield root / folder


def _read_entry(path: Path, key: str) -> int:
    """Return the number that follows `key` in a file. A missing key raises `ValueError`."""
    words = path.read_text().split()
    return int(words[words.index(key) + 1])

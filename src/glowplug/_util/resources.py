"""The cores and memory that this process may use, and how many compile workers fit in them."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Compiling releases the GIL, except in Triton's front end, which more threads would queue on.
_MOST_JOBS = 16
# A thread in Triton's compiler, with its assembler.
THREAD_BYTES = 2**29


def _folders(controller: str) -> Iterator[Path]:
    """Yield this process's cgroups and their parents, of either version."""
    with suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, path = _CGROUPS / (controller if controllers else ""), Path(group.lstrip("/"))
                yield from (root / part for part in (path, *path.parents))


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names for word in (folder / name).read_text().split()]


def cores() -> int:
    counts = [len(os.sched_getaffinity(0))]
    for folder in _folders("cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            # No limit is written as "max" or -1.
            with suppress(OSError, ValueError):
                quota, period = map(int, _words(folder, *names))
                counts += [math.ceil(quota / period)] if min(quota, period) > 0 else []
    return min(counts)


def spare_bytes() -> float:
    """Return the memory that is free within every limit. Cached files count as free."""
    spare = [math.inf]
    with suppress(OSError, ValueError):
        words = _words(Path("/proc"), "meminfo")
        spare.append(1024 * int(words[words.index("MemAvailable:") + 1]))
    for folder in _folders("memory"):
        for name, held in ("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"):
            with suppress(OSError, ValueError):
                limit, *words = _words(folder, name, "memory.stat")
                spare.append(int(limit) - int(words[words.index(held) + 1]))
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
    return torch.cuda.mem_get_info(device)[0]


def default_jobs(bytes_each: int = THREAD_BYTES) -> int:
    return max(1, int(min(cores(), _MOST_JOBS, spare_bytes() / bytes_each)))

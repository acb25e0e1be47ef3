"""This rank's share of the host's memory and cores."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_HEADROOM = 0.1  # of what is available, left to activations, data loaders and the system
_CGROUP = Path("/sys/fs/cgroup")
# Each cgroup version's limit, its statistics, and those of them that cannot be reclaimed.
_CGROUP_MEMORY = [
    ("memory.max", "memory.stat", ("anon", "shmem")),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),
]


def available_memory() -> int:
    """What the host can give within the container's limit, less headroom."""
    available = psutil.virtual_memory().available
    for limit, statistics, in_use in _CGROUP_MEMORY:
        with suppress(OSError, ValueError, KeyError):  # No such controller, or a limit of "max".
            counts = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            room = int((_CGROUP / limit).read_text()) - sum(int(counts[key]) for key in in_use)
            available = min(available, room)
    return int(available * (1 - _HEADROOM))


def claim_fair_share_of_cores(ranks_on_host: int) -> None:
    """Undoes torchrun's default of one thread per rank. A setting of the user's own stands."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    with suppress(psutil.Error):
        # What torchrun adds to its environment after starting does not show from outside.
        ancestors = (each.environ() for each in psutil.Process().parents())
        launcher = next((each for each in ancestors if "TORCHELASTIC_RUN_ID" not in each), os.environ)
        if "OMP_NUM_THREADS" not in launcher and torch.get_num_threads() == 1:
            torch.set_num_threads(max(1, _usable_cores() // ranks_on_host))


def _usable_cores() -> int:
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    with suppress(OSError, ValueError):  # No such controller, or a quota of "max".
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, quota // period)
    return cores


def return_freed_memory() -> None:
    """glibc keeps what a model's original weights occupied unless it is asked to give it back."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)

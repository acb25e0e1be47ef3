"""This rank's share of the host's memory and cores."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from shardoffload import launchers
from shardoffload.memory import cgroups, linux
from shardoffload.memory.linux import libc

HEADROOM = 0.1  # of what is available, left to activations, data loaders and the system
_MOST_KEPT_BYTES = 2**30


def available_memory(headroom: float = HEADROOM) -> int:
    """What the host can give within the limits of the container, the Slurm job or the systemd unit."""
    available = min([psutil.virtual_memory().available, *cgroups.memory_left()])
    return int(max(0, available) * (1 - headroom))


def claim_fair_share_of_cores(ranks_on_these_cores: int) -> None:
    """Gives each rank its share of threads. A setting of the user's own stands.

    torchrun's default is one thread per rank. srun and mpirun set nothing, so each rank would use every core.
    """
    share = max(1, _usable_cores() // ranks_on_these_cores)
    if _has_torchruns_default_threads():
        torch.set_num_threads(share)
    elif ranks_on_these_cores > 1 and launchers.started_as_task() and _has_torchs_default_threads():
        torch.set_num_threads(min(share, torch.get_num_threads()))


def _has_torchruns_default_threads() -> bool:
    if os.environ.get("OMP_NUM_THREADS") != "1" or not launchers.started_by_torchrun():
        return False
    with suppress(psutil.Error):
        # What torchrun adds to its environment after starting does not show from outside.
        ancestors = (each.environ() for each in psutil.Process().parents())
        launcher = next((each for each in ancestors if "TORCHELASTIC_RUN_ID" not in each), os.environ)
        return "OMP_NUM_THREADS" not in launcher and torch.get_num_threads() == 1
    return False


def _has_torchs_default_threads() -> bool:
    """torch starts with a thread for each core or each hardware thread, depending on its build."""
    if "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ:
        return False
    return torch.get_num_threads() in (len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False), os.cpu_count())


def _usable_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min([cores, len(os.sched_getaffinity(0)), *cgroups.core_quotas()])


def cores_near(slot: Path) -> frozenset[int]:
    """The cores on the NUMA node of the PCI device that sysfs describes in `slot`."""
    with suppress(OSError):  # Some virtual machines do not say.
        mask = int((slot / "local_cpus").read_text().replace(",", ""), 16)
        return frozenset(core for core in range(mask.bit_length()) if mask >> core & 1)
    return frozenset()


def link_bandwidth(slot: Path) -> float:
    """The bytes per second of the narrowest link on the way to a PCI device, or 0 if none is known."""
    bandwidths = []
    for hop in (slot.resolve(), *slot.resolve().parents):
        with suppress(OSError, ValueError):  # Not a link, or a speed of "Unknown". The current one drops when idle.
            gigatransfers = float((hop / "max_link_speed").read_text().split()[0])
            bandwidths.append(gigatransfers * 1e9 / 8 * int((hop / "current_link_width").read_text()))
    return min(bandwidths, default=0.0)


def stay_on(cores: frozenset[int]) -> None:
    """Keeps this thread, and those that it starts, on `cores`, if they are enough for the rank's threads."""
    if len(allowed := cores & os.sched_getaffinity(0)) >= torch.get_num_threads():
        os.sched_setaffinity(0, allowed)


@contextmanager
def staying_on(cores: frozenset[int]) -> Iterator[None]:
    """A page belongs to the node of the thread that first touches it."""
    before = os.sched_getaffinity(0)
    stay_on(cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def return_freed_memory() -> None:
    """glibc keeps what a model's original weights occupied unless it is asked to give it back."""
    with suppress(AttributeError):
        libc.malloc_trim(0)


def keep_freed_memory() -> None:
    """Otherwise glibc gives a CPU's activations back after each step, and the next one pays for fresh pages."""
    tuned_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not tuned_by_user and hasattr(libc, "mallopt"):
        libc.mallopt(linux.M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
        libc.mallopt(linux.M_MMAP_THRESHOLD, 2**25)  # where it would have risen to by itself, but for that call

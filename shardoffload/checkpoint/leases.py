"""How jobs that share a folder tell who is still at work in it, and take turns.

Note [Leases]
The kernel's file locks are not used. Some cluster file systems have none, others grant them on each host separately,
and a data loader's forked worker keeps a killed job's `flock` alive.

A job holds a *lease* instead: a file whose name says which process made it, and which a thread touches every second.
A lease has expired once that process is gone, or once it has not been touched for `EXPIRY_SECONDS`, which is how the
other hosts find out. Anyone may remove an expired lease. Its holder may only have been paused, so the holder has to
find the file still there before it does anything that would last.
"""

import os
import random
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil

from shardoffload.checkpoint.files import checksum, exists
from shardoffload.comm.network import machine_identity
from shardoffload.errors import CheckpointError

RENEWAL_SECONDS = 1.0
EXPIRY_SECONDS = 30.0
LEASE_SUFFIX = r"-(?P<machine>[0-9a-f]{16})-(?P<pid>\d{1,9})\.lease"

_LOCK = re.compile(rf"\.lock-[0-9a-f]{{16}}{LEASE_SUFFIX}")
_RETRY_SECONDS = 0.05


class Lease:
    """A new, empty file that says that this process is at work, until `release` or the process's end.

    Its name is `stem`, which must be unique, followed by `LEASE_SUFFIX`. See Note [Leases].
    """

    def __init__(self, folder: Path, stem: str) -> None:
        self._pid = os.getpid()
        self.path = folder / f"{stem}-{_this_machine()}-{self._pid}.lease"
        self.path.touch(exist_ok=False)
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="shardoffload-lease", daemon=True)
        self._renewer.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        if os.getpid() != self._pid:  # A forked child does not hold its parent's lease.
            return
        self._released.set()
        self._renewer.join()
        with suppress(OSError):  # Then it expires.
            self.path.unlink()

    def require_held(self) -> None:
        if not exists(self.path):
            raise self.lost()

    def lost(self) -> CheckpointError:
        return CheckpointError(
            f"{self.path} was removed. Another job does that once this one has stood still for "
            f"{EXPIRY_SECONDS:g} seconds. Try again, or give each job its own folder."
        )

    def revoke_if_expired(self, other: Path) -> bool:
        """Removes another lease of the same file system if it has expired. Returns whether it is gone."""
        try:
            if not (_holder_is_gone(other) or self._seconds_since_renewal(other) > EXPIRY_SECONDS):
                return False
            other.unlink()
        except OSError:
            return not exists(other)
        return True

    def _seconds_since_renewal(self, other: Path) -> float:
        # This lease is fresh, so it tells the time by the file server's clock, which may not be this host's.
        return _renewed_at(self.path) - _renewed_at(other)

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with suppress(OSError):
                os.utime(self.path)


class FolderInUseError(CheckpointError):
    """A job that is still alive holds the folder's lock."""


@contextmanager
def lock_folder(folder: Path, patience: float, progress: Callable[[], None] = lambda: None) -> Iterator[Lease]:
    """Has the folder for this process alone, among those that ask.

    Each contender first makes its lease and then looks for others, so two cannot miss each other. A dead holder is
    always waited out. One that still renews its lease after `patience` seconds raises `FolderInUseError`.
    """
    deadline = time.monotonic() + patience
    sightings: dict[Path, tuple[float, float]] = {}  # by lease: its last renewal, and when that was first seen
    while True:
        with Lease(folder, f".lock-{secrets.token_hex(8)}") as lease:
            others = [path for path in folder.iterdir() if _LOCK.fullmatch(path.name) and path != lease.path]
            rivals = [path for path in others if not lease.revoke_if_expired(path)]
            if not rivals:
                yield lease
                return
        for rival in rivals:
            with suppress(FileNotFoundError):
                if _shows_life(rival, sightings) and time.monotonic() > deadline:
                    raise FolderInUseError(f"Another job is using {folder}. Wait for it, or choose another folder.")
        progress()
        # Two that came together must not meet again. The shared generator is part of the training's state.
        time.sleep(random.SystemRandom().uniform(0, _RETRY_SECONDS))


def _shows_life(lease: Path, sightings: dict[Path, tuple[float, float]]) -> bool:
    """Whether it was renewed since the last look. One whose date lies in the future expires by this host's clock."""
    renewed = _renewed_at(lease)
    last_renewed, since = sightings.setdefault(lease, (renewed, time.monotonic()))
    if renewed != last_renewed:
        del sightings[lease]
        return True
    if time.monotonic() - since > EXPIRY_SECONDS:
        lease.unlink()
    return False


def _renewed_at(lease: Path) -> float:
    with lease.open("rb") as file:  # NFS asks the server when a file is opened, but answers `stat` from a cache.
        return os.fstat(file.fileno()).st_mtime


def _holder_is_gone(lease: Path) -> bool:
    """Only a process of this machine can be known to be gone."""
    holder = re.search(f"{LEASE_SUFFIX}$", lease.name)
    if holder is None or holder["machine"] != _this_machine():
        return False
    pid = int(holder["pid"])
    with suppress(psutil.Error):  # Other users' processes may be hidden.
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return not psutil.pid_exists(pid)


def _this_machine() -> str:
    """Equal for processes that number processes alike, which two containers on one host do not."""
    namespace = Path("/proc/self/ns/pid").readlink()
    return checksum(f"{socket.gethostname()} {machine_identity()} {namespace}".encode())

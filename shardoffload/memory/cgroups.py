"""The limits that Linux's control groups, of either version, put on this process.

A container sees its own group at the root of the mount, while Slurm and systemd nest theirs several levels down. Every
group from the process's own up to the root may have a limit, and the tightest one holds.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROCESS = Path("/proc/self")
_MISSING_OR_UNLIMITED = (OSError, ValueError, KeyError)  # No such controller, or a limit of "max".


def memory_left() -> Iterator[int]:
    """The bytes that each limit leaves. Pages that the kernel can reclaim, such as a file's, count as free."""
    for group in _groups("memory"):
        for limit in "memory.max", "memory.high":  # Version 2 kills at the first, and stalls at the second.
            with suppress(*_MISSING_OR_UNLIMITED):
                counts = _statistics(group)
                yield int((group / limit).read_text()) - counts["anon"] - counts["shmem"]
        with suppress(*_MISSING_OR_UNLIMITED):  # Version 1's figure covers ancestors that a container cannot see.
            counts = _statistics(group)
            yield counts["hierarchical_memory_limit"] - counts["total_rss"] - counts["total_shmem"]


def core_quotas() -> Iterator[int]:
    """The number of whole cores that each limit on processor time amounts to."""
    for group in _groups("cpu"):
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(*_MISSING_OR_UNLIMITED):
                quota, period = " ".join((group / name).read_text() for name in files).split()
                if int(quota) > 0:  # Version 1 writes -1 for no limit.
                    yield int(quota) // int(period)


def _statistics(group: Path) -> dict[str, int]:
    lines = (line.split() for line in (group / "memory.stat").read_text().splitlines())
    return {name: int(count) for name, count in lines}


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its visible ancestors, wherever `controller` may be."""
    for line in _lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own = Path(path)
        for root, mount_point in _mounts(controller if controllers else None):
            # A container may be told the host's path for a group that is mounted as its root.
            below = own.relative_to(root) if own.is_relative_to(root) and ".." not in own.parts else Path()
            yield from (mount_point / each for each in [below, *below.parents])


def _mounts(controller: str | None) -> Iterator[tuple[Path, Path]]:
    """Which group is mounted where, for a controller of version 1, or with `None` for version 2."""
    for line in _lines("mountinfo"):
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split()
        if (kind == "cgroup" and controller in options.split(",")) or (kind == "cgroup2" and controller is None):
            root, mount_point = mount.split()[3:5]
            yield _unescape(root), _unescape(mount_point)


def _unescape(field: str) -> Path:
    """mountinfo writes spaces and backslashes in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))


def _lines(name: str) -> list[str]:
    try:
        return (_PROCESS / name).read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []

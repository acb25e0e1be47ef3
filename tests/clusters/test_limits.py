"""Control groups as Slurm, systemd and containers arrange them, laid out in a temporary folder."""

import os
from types import SimpleNamespace

import psutil
import pytest

from shardoffload.memory import cgroups, host

GIB = 2**30
JOB = "system.slice/slurmstepd.scope/job_1"


@pytest.fixture
def arrange(tmp_path, monkeypatch):
    """A host with 64 cores and 100 GiB free, whose one mount of control groups has the given files."""
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))

    def write(membership, files, root="/", kind="cgroup2 cgroup2 rw"):
        (tmp_path / "cgroup").write_text(f"{membership}\n")
        (tmp_path / "mountinfo").write_text(
            f"20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n30 20 0:26 {root} {tmp_path}/a\\040mount rw - {kind}\n"
        )
        for name, text in files.items():
            path = tmp_path / "a mount" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    return write


def group(path, limit, used, name="memory.max"):
    return {f"{path}/{name}": limit, f"{path}/memory.stat": f"anon {used}\nfile {50 * GIB}\nshmem {used}"}


@pytest.mark.parametrize(
    ("limits", "left"),
    [
        ({}, 100),
        (group(JOB, 16 * GIB, GIB), 14),
        (group(JOB, 16 * GIB, GIB) | group("system.slice", 32 * GIB, 12 * GIB), 8),
        (group(JOB, 16 * GIB, GIB, "memory.high"), 14),
        (group(JOB, 16 * GIB, 9 * GIB), 0),
        (group(f"{JOB}0", GIB, 0), 100),
    ],
)
def test_the_tightest_limit_on_the_way_up_holds(arrange, limits, left):
    arrange(f"0::/{JOB}/step_0/user/task_0", group(f"{JOB}/step_0/user/task_0", "max", GIB) | limits)
    assert host.available_memory(headroom=0) == left * GIB


@pytest.mark.parametrize(("own", "root"), [("/", "/"), ("/docker/abc", "/docker/abc"), ("/docker/abc", "/")])
def test_a_containers_limit_is_at_the_root_of_its_mount(arrange, own, root):
    arrange(f"0::{own}", group(".", 8 * GIB, GIB), root)
    assert host.available_memory(headroom=0) == 6 * GIB


def test_version_1_memory(arrange):
    statistics = f"hierarchical_memory_limit {16 * GIB}\ntotal_rss {GIB}\ntotal_shmem {2 * GIB}"
    files = {"slurm/job_1/memory.stat": statistics}
    arrange("5:cpuset:/\n4:memory:/slurm/job_1", files, kind="cgroup cgroup rw,memory")
    assert host.available_memory(headroom=0) == 13 * GIB


def test_nested_quotas_of_cores(arrange):
    arrange(f"0::/{JOB}", {f"{JOB}/cpu.max": "max 100000", "system.slice/cpu.max": "650000 100000"})
    assert host._usable_cores() == 6


def test_version_1_quotas_of_cores(arrange):
    files = {"pod/cpu.cfs_quota_us": 400000, "pod/cpu.cfs_period_us": 100000}
    files |= {"pod/app/cpu.cfs_quota_us": -1, "pod/app/cpu.cfs_period_us": 100000}
    arrange("3:cpu,cpuacct:/pod/app", files, kind="cgroup cgroup rw,cpu,cpuacct")
    assert host._usable_cores() == 4

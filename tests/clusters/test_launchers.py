"""Every way to start a script ends in one job, in one rank, or in an error that names a variable."""

import os
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from shardoffload import launchers
from shardoffload.memory import host
from tests.clusters.jobs import by_hand, launch, mean_of_ranks, mpich, open_mpi, parse, srun, without_launcher

BATCH_SCRIPT = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0"
TORCHRUN = "TORCHELASTIC_RUN_ID=none MASTER_ADDR=head MASTER_PORT=29400"


@pytest.mark.parametrize(
    "variables",
    [
        "",
        "WORLD_SIZE=1",
        "WORLD_SIZE=1 RANK=0",
        "WORLD_SIZE= RANK= LOCAL_RANK=-1 MASTER_ADDR=head",
        "SLURM_JOB_ID=7 SLURM_NTASKS=8",
        BATCH_SCRIPT,
        f"{srun(8, 0)} SLURM_STEP_ID=4294967290 PMIX_RANK=0",  # salloc's shell
        f"{srun(1, 0)} SLURM_NTASKS=8",
        open_mpi(1, 0),
        f"{srun(8, 3)} SHARDOFFLOAD_INDEPENDENT=1",
        "RANK=3 SHARDOFFLOAD_INDEPENDENT=1",
    ],
)
def test_a_single_rank(environment, variables):
    environment.update(parse(variables))
    assert launchers.read_launch() is None


@pytest.mark.parametrize(
    ("variables", "rank", "size", "local_rank"),
    [
        (srun(8, 3), 3, 8, 3),
        (f"{srun(8, 5)} SLURM_LOCALID=1 PMI_RANK=5 PMI_SIZE=8 PMIX_RANK=5", 5, 8, 1),
        (f"{srun(8, 3)} WORLD_SIZE=8", 3, 8, 3),
        (f"{srun(2, 1)} {TORCHRUN} RANK=13 WORLD_SIZE=16 LOCAL_RANK=5", 13, 16, 5),
        (f"{srun(2, 1)} {open_mpi(8, 6)}", 6, 8, 6),
        (f"{BATCH_SCRIPT} {mpich(4, 2)}", 2, 4, 2),
        ("PMI_RANK=2 PMI_SIZE=4", 2, 4, None),
        ("FLUX_TASK_RANK=2 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=0", 2, 4, 0),
        ("RANK=1 WORLD_SIZE=2", 1, 2, None),
    ],
)
def test_the_innermost_launcher_counts(environment, variables, rank, size, local_rank):
    environment.update(parse(variables))
    found = launchers.read_launch()
    assert (found.rank, found.size, launchers.local_rank()) == (rank, size, local_rank)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("WORLD_SIZE=2", "WORLD_SIZE=2 .* RANK is not set"),
        ("RANK=0", "RANK=0 .* WORLD_SIZE is not set"),
        ("LOCAL_RANK=1", "LOCAL_RANK=1 .* RANK is not set"),
        ("RANK=0 WORLD_SIZE=two", "WORLD_SIZE='two' is not a whole number"),
        ("RANK=-1 WORLD_SIZE=2", "RANK='-1' is not a whole number"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 must be less than WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=2", "without MASTER_ADDR and MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=head", "without MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=70000", "MASTER_PORT=70000 is not a port"),
        (f"{BATCH_SCRIPT} SLURM_PROCID=3", "SLURM_PROCID=3 .* SLURM_STEP_NUM_TASKS is not set"),
        (f"{srun(8, 3)} WORLD_SIZE=1", "srun started 8 .* but WORLD_SIZE=1"),
        (f"{srun(8, 3)} WORLD_SIZE=1 RANK=0", "srun started 8 .* but WORLD_SIZE=1"),
        (f"{srun(8, 3)} RANK=0", "number 3, but RANK=0"),
        (open_mpi(8, 3, on_this_host=4), "mpirun started 8 .* without MASTER_ADDR"),
        ("PMIX_RANK=1", "PMIX_RANK=1 .* RANK is not set"),
        ("SHARDOFFLOAD_INDEPENDENT=yes", "SHARDOFFLOAD_INDEPENDENT='yes' is not understood"),
    ],
)
def test_wrapping_refuses_by_name(environment, variables, message):
    environment.update(parse(variables))
    with pytest.raises(ValueError, match=message):
        mean_of_ranks()


@pytest.mark.parametrize(("command", "size"), [(["sh", "-s"], None), (["sh", "-c", "read line"], 8)])
def test_a_shell_on_sruns_terminal_is_one_rank_but_a_program_there_is_not(environment, command, size):
    with subprocess.Popen(command, stdin=subprocess.PIPE) as task:
        environment.update(parse(f"{srun(8, 0)} SLURM_PTY_PORT=40000 SLURM_TASK_PID={task.pid}"))
        assert getattr(launchers.read_launch(), "size", None) == size


def meeting_point(environment, variables):
    environment.update(parse(variables))
    return launchers.meeting_point(launchers.read_launch())


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a,b", "a"), ("gpu[07-09,12],head", "gpu07"), ("r[1,3]n[02-04].ib", "r1n02.ib"), ("head,gpu[1-2]", "head")],
)
def test_sruns_tasks_meet_on_the_steps_first_host(environment, hosts, first):
    assert meeting_point(environment, f"{srun(8, 3)} SLURM_STEP_NODELIST={hosts}")[0] == first


def test_each_step_has_its_own_port_unless_one_is_given(environment):
    steps = [f"{srun(2, 0)} SLURM_JOB_ID={job} SLURM_STEP_ID={step}" for job in (7, 8) for step in (0, 1)]
    assert len({meeting_point(environment, step) for step in steps}) == 4
    assert meeting_point(environment, "MASTER_ADDR=head MASTER_PORT=1234") == ("head", 1234)


@pytest.mark.parametrize("launcher", [srun, open_mpi])
def test_a_launchers_tasks_train_together(launcher):
    assert launch([launcher(2, rank) for rank in range(2)], mean_of_ranks) == [0.5, 0.5]


def test_two_processes_with_one_rank_are_refused_on_all():
    for outcome in launch(by_hand([0, 1, 1]), mean_of_ranks):
        assert "none has RANK=2, and two have the same" in outcome


def test_a_task_whose_fellows_never_come_says_how_to_be_independent():
    (outcome,) = launch([srun(2, 0)], mean_of_ranks, timedelta(seconds=1))
    assert "RankError: srun started 2 processes" in outcome
    assert "SHARDOFFLOAD_INDEPENDENT=1" in outcome


@pytest.mark.parametrize(
    ("variables", "before", "after"),
    [(srun(4, 1), 16, 4), (srun(4, 1), 7, 7), (f"{srun(4, 1)} OMP_NUM_THREADS=16", 16, 16), ("", 16, 16)],
)
def test_tasks_share_their_cores_unless_the_user_chose(environment, variables, before, after):
    for name in "OMP_NUM_THREADS", "MKL_NUM_THREADS":
        environment.pop(name, None)
    environment.update(parse(variables))
    threads = [before]
    with (
        patch.object(host, "_usable_cores", return_value=16),
        patch.object(os, "sched_getaffinity", return_value=set(range(16))),
        patch.multiple(torch, get_num_threads=lambda: threads[-1], set_num_threads=threads.append),
    ):
        host.claim_fair_share_of_cores(4)
    assert threads[-1] == after


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpiexec"), reason="needs Open MPI or MPICH")
def test_a_real_mpiexec():
    script = "from tests.clusters.jobs import mean_of_ranks; print(f'<{mean_of_ranks()}>')"
    permissions = parse("OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1")
    job = subprocess.run(
        ["mpiexec", "-n", "2", "-host", "localhost:2", sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=without_launcher() | permissions,
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("<0.5>") == 2

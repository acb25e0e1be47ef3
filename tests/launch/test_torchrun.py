"""Whole jobs, started as users start them."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch

from tests.launch.running import QUICK, assert_same_bits, checkpoints, exported, run

ROOT = Path(__file__).parents[2]
TORCHRUN = "torchrun --standalone --nproc-per-node 2"


@contextmanager
def started(command, tools="", **variables):
    path = os.pathsep.join(filter(None, [str(tools), str(Path(sys.executable).parent), os.environ["PATH"]]))
    environment = os.environ | {"PATH": path, "PYTHONPATH": f"{ROOT}:{ROOT}/launch", **variables}
    process = subprocess.Popen(
        command.split(), cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    each.kill()


def finish(process):
    output, _ = process.communicate(timeout=200)
    assert process.returncode == 0, output
    return output


def wait_for_line(process, text):
    lines = []
    while text not in (line := process.stdout.readline()):
        assert line, "".join(lines)
        lines.append(line)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_a_restart_after_a_kill_in_mid_step_ends_with_the_uninterrupted_weights(tmp_path, model_with_dropout, chats):
    options = f"--model {model_with_dropout} --data {chats} --steps 8 --save-every 2 --accumulation 2"
    with started(f"{TORCHRUN} --max-restarts 1 tests/launch/faults.py {QUICK} {options} --output {tmp_path}") as job:
        output = finish(job)
    assert f"Resuming from {tmp_path}/checkpoints/step-000004" in output
    run(2, f"{options} --output {tmp_path}/whole")
    assert_same_bits(tmp_path, tmp_path / "whole")


@pytest.mark.slow
def test_plain_python_is_one_rank(tmp_path, model, chats):
    options = f"--model {model} --data {chats} --steps 2"
    with started(f"python launch/finetune.py {QUICK} {options} --output {tmp_path}") as job:
        finish(job)
    run(1, f"{options} --output {tmp_path}/grouped")
    torch.testing.assert_close(exported(tmp_path), exported(tmp_path / "grouped"))


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["", "--shard-size 2"])
def test_two_hosts_of_two_ranks_match_one_rank(tmp_path, model, chats, sharding):
    options = f"--model {model} --data {chats} --steps 4"
    command = f"launch/multinode.sh 2 127.0.0.1:{free_port()} {QUICK} {options} {sharding} --output {tmp_path}"
    with started(command, RANKS_PER_HOST="2") as first, started(command, RANKS_PER_HOST="2") as second:
        finish(first)
        finish(second)
    run(1, f"{options} --batch-size 4 --output {tmp_path}/alone")
    torch.testing.assert_close(exported(tmp_path), exported(tmp_path / "alone"), rtol=0, atol=1e-4)


@pytest.fixture
def slurm(tmp_path):
    """Starts slurm.sbatch with stand-ins for srun and scontrol, on a cluster of this one host."""
    scripts = {
        "srun": 'shift; exec "$@"',
        "scontrol": f'if [ "$1" = show ]; then echo "$3"; else echo "$@" >> {tmp_path}/requests; fi',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "127.0.0.1", "RANKS_PER_HOST": "2", "MAX_RESTARTS": "0"}
    variables["MASTER_PORT"] = str(free_port())
    return lambda options: started(f"bash launch/slurm.sbatch {QUICK} {options}", tools=tmp_path, **variables)


def test_slurms_early_signal_saves_and_then_requeues(tmp_path, slurm, model, chats):
    with slurm(f"--model {model} --data {chats} --steps 9999 --save-every 9999 --output {tmp_path}") as job:
        wait_for_line(job, "step 2: loss")
        job.send_signal(signal.SIGUSR1)
        output, _ = job.communicate(timeout=200)
    assert "Stopped by a signal" in output
    (saved,) = checkpoints(tmp_path)
    manifest, requests = tmp_path / "checkpoints" / saved / "manifest.json", tmp_path / "requests"
    assert requests.read_text() == "requeue 7\n"
    assert manifest.stat().st_mtime <= requests.stat().st_mtime


@pytest.mark.slow
def test_a_signal_to_slurms_step_saves_and_ends_the_job(tmp_path, slurm, model, chats):
    with slurm(f"--model {model} --data {chats} --steps 9999 --save-every 9999 --output {tmp_path}") as job:
        wait_for_line(job, "step 2: loss")
        (step,) = psutil.Process(job.pid).children()
        step.send_signal(signal.SIGUSR1)  # as `scancel --signal=USR1` does
        job.communicate(timeout=200)
    (saved,) = checkpoints(tmp_path)
    assert (tmp_path / "checkpoints" / saved / "manifest.json").exists()
    assert not (tmp_path / "requests").exists()


@pytest.mark.slow
def test_a_slurm_job_that_fails_is_not_requeued(tmp_path, slurm, model):
    with slurm(f"--model {model} --data absent.txt") as job:
        output, _ = job.communicate(timeout=200)
    assert job.returncode == 1
    assert all(f"rank {rank}: error: Cannot read absent.txt" in output for rank in (0, 1))
    assert not (tmp_path / "requests").exists()

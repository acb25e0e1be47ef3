"""multinode.sh on hosts that are network namespaces, and slurm.sbatch with stand-ins for Slurm's commands."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.clusters.test_network import FIRST_HOST
from tests.launch.running import QUICK
from tests.launch.test_torchrun import ROOT, finish, started, wait_for_line
from tests.launch.tiny import save_model


def host_options(host, endpoint):
    command = ["ip", "netns", "exec", host, sys.executable, ROOT / "launch/host_options.py", endpoint]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_torchrun_is_told_each_hosts_address_and_which_is_the_first(hosts):
    first, second = (host_options(host, f"{FIRST_HOST}:29400").stdout.split() for host in hosts)
    assert first == [f"--local-addr={FIRST_HOST}", "--rdzv-conf=is_host=1"]
    assert second[0] == "--local-addr=192.0.2.2"
    assert "--rdzv-conf=is_host=1" not in second
    assert "Cannot reach FIRST_HOST 198.51.100.1" in host_options(hosts[0], "198.51.100.1").stderr


@pytest.mark.slow
def test_multinode_sh_trains_across_the_hosts(hosts, tmp_path):
    save_model(tmp_path / "model")
    options = f"{QUICK} --model {tmp_path}/model --steps 2 --output {tmp_path}/output"
    first, second = (f"ip netns exec {host} launch/multinode.sh 2 {FIRST_HOST}:29400 {options}" for host in hosts)
    with started(first, RANKS_PER_HOST="1") as one, started(second, RANKS_PER_HOST="1") as other:
        assert "step 2: loss" in finish(one) + finish(other)


@pytest.mark.parametrize(("signals", "requeued"), [([signal.SIGUSR1], True), ([signal.SIGUSR1, signal.SIGTERM], False)])
def test_a_job_that_is_cancelled_while_it_saves_is_not_requeued(tmp_path, signals, requeued):
    scripts = {
        "srun": "trap 'echo saving' USR1; echo training; while sleep 0.05; do :; done",
        "scontrol": 'case "$*" in "show config") echo "KillWait   = 45 sec";; show*) echo head;; *) echo "$@";; esac',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    with started("bash launch/slurm.sbatch", tools=tmp_path, SLURM_JOB_ID="7", SLURM_JOB_NODELIST="head") as job:
        wait_for_line(job, "scancel --signal=USR1 7 (plain scancel allows only 45 sec)")
        wait_for_line(job, "training")
        (srun,) = psutil.Process(job.pid).children()
        job.send_signal(signals[0])
        wait_for_line(job, "saving")
        for number in signals[1:]:
            job.send_signal(number)
        srun.terminate()
        output, _ = job.communicate(timeout=60)
    assert ("requeue 7" in output) == requeued

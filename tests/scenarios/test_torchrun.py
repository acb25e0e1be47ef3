"""A whole job under torchrun, from its threads to its exit."""

import os
import subprocess
import sys

import pytest

from shardoffload.memory.host import _usable_cores

JOB = """
import torch
from shardoffload import AdamW, ShardedOffloadModel
from shardoffload.testing import SimulatedDevice

for device in ("cpu", SimulatedDevice(delay=0.001)):
    model = ShardedOffloadModel(torch.nn.Linear(7, 11), device=device)
    model(torch.ones(7)).sum().backward()
    AdamW(model.parameters()).step()
    pending = model(torch.ones(7))
print(f"<{torch.get_num_threads()} threads>")
"""
# Only with more cores than ranks does a fair share differ from torchrun's one thread.
ON_SIX_CORES = "import shardoffload.memory.host; shardoffload.memory.host._usable_cores = lambda: 6\n"


@pytest.mark.parametrize(("settings", "threads"), [({}, 3), ({"OMP_NUM_THREADS": "1"}, 1)])
def test_ranks_share_the_cores_and_exit_cleanly(tmp_path, settings, threads):
    (script := tmp_path / "job.py").write_text(ON_SIX_CORES + JOB)
    environment = {key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")} | settings
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = subprocess.run([*torchrun, *loopback, script], env=environment, capture_output=True, text=True, timeout=150)
    assert job.returncode == 0 and "Traceback" not in job.stderr, job.stderr
    assert job.stdout.count(f"<{threads} threads>") == 2


def test_usable_cores_are_those_the_process_is_allowed():
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(allowed)])
        assert _usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)

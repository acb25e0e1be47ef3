"""What `make test-gpu` runs. The same code runs on the simulated device, on any machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shardoffload.memory import open_device
from tests.gpu import parity
from tests.ranks import run_on_ranks


def torchrun(ranks, module, *arguments, **environment):
    """Fresh processes, since CUDA does not survive a fork and the sanitizer starts with torch."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    job = subprocess.Popen(
        [*launcher, "-m", module, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
    )
    try:
        assert job.wait(timeout=240) == 0
    finally:
        job.terminate()  # torchrun passes it on to the ranks.


@pytest.mark.parametrize("route", parity.ROUTES)
def test_each_route_on_the_simulated_device(route, tmp_path):
    run_on_ranks(2, parity.trains, route, "simulated", tmp_path)


def test_resuming_on_the_simulated_device(tmp_path):
    run_on_ranks(2, parity.resumes_bit_for_bit, "simulated", tmp_path)


@pytest.mark.slow
def test_the_whole_script_on_the_simulated_device(tmp_path):
    torchrun(2, parity.__name__, "simulated-no-link", tmp_path, "gloo")


@pytest.mark.gpu
def test_one_gpu_under_the_stream_sanitizer(tmp_path):
    torchrun(1, parity.__name__, "cuda", tmp_path, "gloo", TORCH_CUDA_SANITIZER="1")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:nccl", "nccl"])
def test_nccl_on_every_gpu(backend, tmp_path):
    torchrun(torch.cuda.device_count(), parity.__name__, "cuda", tmp_path, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "cuda-no-link"])
def test_two_gloo_ranks_on_one_gpu(device, tmp_path):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    torchrun(2, parity.__name__, device, tmp_path, "gloo", CUDA_VISIBLE_DEVICES=first)


@pytest.mark.gpu
def test_host_buffers_are_pinned():
    assert open_device("cuda").host_pool.empty(1000, torch.float32).is_pinned()


@pytest.mark.gpu
def test_a_stream_waits_for_compute_and_an_event_for_the_stream():
    device = open_device("cuda")
    stream, on_device, on_host = (
        device.new_stream(),
        device.empty(1000, torch.float32),
        device.host_pool.empty(1000, torch.float32),
    )
    torch.cuda._sleep(10**8)
    on_device.fill_(7)
    stream.wait_for_compute()
    stream.copy(on_host, on_device)
    stream.record_event().synchronize()
    assert (on_host == 7).all()

"""Several hosts, and replicas."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.placement.training import matches_the_reference, tiny_model, train, wrap
from tests.ranks import run_on_ranks


def test_two_torchrun_agents_match_the_reference_with_and_without_shard_size(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    agents = [
        subprocess.Popen(
            [sys.executable, *torchrun.split(), f"--node-rank={node}", "-m", "tests.placement.host", tmp_path],
            cwd=Path(__file__).parents[2],
        )
        for node in range(2)
    ]
    try:
        assert [agent.wait(timeout=200) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()


def replicated(device, placement, shard_size, dtype):
    matches_the_reference(device, placement, 2, dtype, shard_size=shard_size)


@pytest.mark.parametrize(
    ("device", "placement", "shard_size", "dtype"),
    [
        ("cpu", {}, 1, torch.float32),
        ("simulated", {"device_memory": "1GB"}, 2, torch.float32),
        ("simulated", {"update": "device"}, 2, torch.bfloat16),
    ],
)
def test_replicas_match_the_reference(device, placement, shard_size, dtype):
    run_on_ranks(4, replicated, device, placement, shard_size, dtype)


def crosses_hosts(device):
    model, optimizer = wrap(tiny_model(), device, {}, shard_size=2)
    crossing, all_reduce = [], dist.all_reduce

    def counted(tensor, group):
        assert dist.get_process_group_ranks(group) == [dist.get_rank() % 2, dist.get_rank() % 2 + 2]
        crossing.append(tensor.numel())
        all_reduce(tensor, group=group)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", counted)
        train(model, optimizer, [0], micro_batches=3)
    assert sum(crossing) == sum(bucket.shard_size for bucket in model.layout.buckets)


@pytest.mark.parametrize("device", ["cpu", "simulated"])
def test_only_shards_that_a_host_has_reduced_cross_to_the_other_and_only_once_a_step(device):
    run_on_ranks(4, crosses_hosts, device)

"""One rank of `test_hosts`. Each torchrun agent passes for a host of its own."""

import os
import sys

import torch
import torch.distributed as dist

from shardoffload.comm import network, tree
from tests.placement.training import matches_the_reference


def main(folder):
    tree.host_identity = lambda: os.environ["GROUP_RANK"]
    network.reachable_address = lambda _: "127.0.0.1"
    dist.init_process_group("gloo")
    for device in ("cpu", "simulated", "simulated-no-link"):
        for shard_size in (None, 2):
            model = matches_the_reference(device, {}, micro_batches=2, shard_size=shard_size)
            machine = model._sharded.plan.machine
            assert (machine.ranks_per_host, machine.shared_memory) == (2, shard_size == 2)
    matches_the_reference("cpu", {"grads": "disk", "disk_path": folder}, dtype=torch.bfloat16, shard_size=2)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])

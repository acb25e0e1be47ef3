"""Two hosts, made of network namespaces, whose names resolve to nothing that the other can reach."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist

from shardoffload import RankError
from shardoffload.comm import Sequencer, network, tree
from shardoffload.memory.linux import libc
from tests.clusters.jobs import TIMEOUT, launch, mean_of_ranks
from tests.ranks import run_on_ranks

FIRST_HOST = "192.0.2.1"


def enter_host():
    with Path("/run/netns", os.environ["HOST"]).open() as namespace:
        assert libc.setns(namespace.fileno(), 0) == 0


def trains_on_its_host():
    enter_host()
    return mean_of_ranks(), os.environ["GLOO_SOCKET_IFNAME"]


def test_the_first_host_may_call_itself_localhost(hosts):
    environments = [
        f"HOST={host} RANK={rank} WORLD_SIZE=2 MASTER_PORT=29500 MASTER_ADDR={master}"
        for rank, (host, master) in enumerate(zip(hosts, ["localhost", FIRST_HOST], strict=True))
    ]
    assert launch(environments, trains_on_its_host) == [(0.5, "cable")] * 2


def trains_in_its_own_group(rendezvous):
    enter_host()
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="cable"):
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{rendezvous}", TIMEOUT, world_size=4, rank=rank)
    return mean_of_ranks(shard_size=2)


def test_replicas_connect_with_no_master_address_at_all(hosts, tmp_path):
    environments = [f"HOST={hosts[rank // 2]} RANK={rank}" for rank in range(4)]
    assert launch(environments, trains_in_its_own_group, tmp_path / "rendezvous") == [1.5] * 4


def connects_without_a_network():
    rank = dist.get_rank()
    with (
        patch.object(tree, "host_identity", return_value=rank),
        patch.object(network, "reachable_address", return_value=None if rank else "127.0.0.1"),
        pytest.raises(RankError, match="rank 1's has no address except loopback"),
    ):
        Sequencer(dist.group.WORLD)


def test_a_host_with_only_loopback_is_named_on_all_ranks():
    run_on_ranks(2, connects_without_a_network)


@pytest.mark.parametrize(
    ("chosen", "own_name", "interface"), [("ib0", None, "ib0"), (None, "192.0.2.9", None), (None, None, "eth1")]
)
def test_gloo_is_redirected_only_from_loopback(environment, chosen, own_name, interface):
    environment.update({"GLOO_SOCKET_IFNAME": chosen} if chosen else {})
    interfaces = {"eth0": ["192.0.2.9"], "eth1": [FIRST_HOST]}
    with patch.multiple(network, _address_of_own_name=lambda: own_name, _addresses_by_interface=lambda: interfaces):
        network.point_gloo_at(FIRST_HOST)
    assert environment.get("GLOO_SOCKET_IFNAME") == interface

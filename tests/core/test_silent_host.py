"""Ranks on two hosts, made of network namespaces, when the cable between them is pulled."""

import os
import shutil
import subprocess
import sys
import time

import pytest

STOP_DEADLINE_SECONDS = 30
TRAIN_FOREVER = """
import itertools, torch, shardoffload
model = shardoffload.ShardedOffloadModel(torch.nn.Linear(4, 4), device="cpu")
for step in itertools.count():
    model(torch.ones(4)).sum().backward()
    if step == 3:
        print("training", flush=True)
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def hosts():
    names = [f"shardoffload-{os.getpid()}-{host}" for host in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip(f"netns add {names[1]}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for host, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{host + 1}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.slow
def test_both_sides_stop_when_the_other_falls_silent(hosts):
    job = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "cable"}
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, sys.executable, "-c", TRAIN_FOREVER],
            env=os.environ | job | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, host in enumerate(hosts)
    ]
    try:
        assert [rank.stdout.readline() for rank in ranks] == ["training\n"] * 2
        ip(f"-n {hosts[0]} link set cable down")
        deadline = time.monotonic() + STOP_DEADLINE_SECONDS
        for other, rank in zip((1, 0), ranks, strict=True):
            _, errors = rank.communicate(timeout=deadline - time.monotonic())
            assert rank.returncode != 0
            assert f"Rank {other} was killed, or its host fell silent" in errors
    finally:
        for rank in ranks:
            rank.kill()

"""Which GPU and backend the ranks choose. The processes and stores are real, and torch.cuda is a stand-in."""

import logging
import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardoffload import torch_private
from shardoffload.comm import backends, join_ranks
from shardoffload.memory import open_ranks_device, select
from tests.clusters.jobs import TIMEOUT, by_hand, launch, open_mpi, parse, srun
from tests.ranks import run_on_ranks


@contextmanager
def gpus(visible, current=0):
    """Lets this process see the host's GPUs with these numbers. Yields what the library logs."""
    state = SimpleNamespace(current=current)
    logged = []

    def properties(device):
        number = visible[device.index]
        return SimpleNamespace(uuid=f"uuid-{number}", pci_domain_id=0, pci_bus_id=number, pci_device_id=0)

    def open_device(device, pin_memory):
        return SimpleNamespace(torch_device=torch.device("cuda", device))

    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: len(visible),
        "current_device": lambda: state.current,
        "set_device": lambda device: setattr(state, "current", device.index),
        "get_device_properties": properties,
    }
    backends._warn_once.cache_clear()
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        stack.enter_context(patch.multiple(select, open_device=open_device, _gpu_we_set=None))
        stack.enter_context(patch.object(dist, "is_nccl_available", return_value=True))
        stack.enter_context(patch.object(logging.getLogger("shardoffload"), "handle", logged.append))
        yield logged


@pytest.mark.parametrize(
    ("variables", "count", "current", "device", "chosen"),
    [
        ("", 4, 0, None, 0),
        ("LOCAL_RANK=3", 4, 0, None, 3),
        ("LOCAL_RANK=3", 1, 0, "cuda", 0),
        ("LOCAL_RANK=0", 4, 2, "cuda", 2),
        ("LOCAL_RANK=1", 4, 3, None, 3),
        ("LOCAL_RANK=1", 4, 3, 0, 0),
        (srun(4, 2), 4, 0, None, 2),
        (f"{srun(4, 2)} SHARDOFFLOAD_INDEPENDENT=1", 4, 0, None, 2),
        (f"{srun(2, 0)} LOCAL_RANK=3", 4, 0, None, 3),
        (open_mpi(4, 1), 4, 0, None, 1),
    ],
)
def test_the_choice_of_gpu(environment, variables, count, current, device, chosen):
    environment.update(parse(variables))
    with gpus(range(count), current):
        assert open_ranks_device(device, pin_memory=True).torch_device.index == chosen
        assert torch.cuda.current_device() == chosen
        assert open_ranks_device(None, pin_memory=True).torch_device.index == chosen


def test_a_groups_bound_device_is_used(environment):
    environment["LOCAL_RANK"] = "1"
    group = SimpleNamespace(WORLD=SimpleNamespace(bound_device_id=torch.device("cuda", 0)))
    with gpus(range(4)), patch.object(dist, "group", group):
        assert open_ranks_device(None, pin_memory=True).torch_device.index == 0


def chosen_gpu(set_by_script):
    rank = dist.get_rank()
    with gpus(range(4), set_by_script[rank]):
        device, _ = join_ranks(None, dist.new_group(), TIMEOUT)
    return device.torch_device.index


@pytest.mark.parametrize(("set_by_script", "chosen"), [([2, 0], [2, 0]), ([2, 3], [2, 3]), ([0, 0], [0, 1])])
def test_gpu_0_is_kept_if_the_script_has_set_the_other_ranks(set_by_script, chosen):
    assert run_on_ranks(2, chosen_gpu, set_by_script) == chosen


def default_backend(visible):
    asked = []
    init = dist.init_process_group

    def on_gloo(backend, **keywords):
        asked.append(backend)
        init("gloo", **keywords)

    with gpus(visible[int(os.environ["RANK"])]) as logged, patch.object(dist, "init_process_group", on_gloo):
        for _ in range(2):
            _, ranks = join_ranks(None, None, TIMEOUT)
            if asked == ["gloo"]:
                ranks.split_into_replicas(2)
    return asked, [record.getMessage() for record in logged]


def test_ranks_that_each_see_only_their_own_gpu_use_nccl():
    environments = [f"{each} LOCAL_WORLD_SIZE=2" for each in by_hand([0, 1])]
    assert launch(environments, default_backend, [[4], [5]]) == [(["cpu:gloo,cuda:nccl"], [])] * 2


def test_ranks_that_share_a_gpu_use_gloo_and_say_so_once():
    first, second = launch(by_hand([0, 1]), default_backend, [[4, 5], [5, 4]])
    assert second == (["gloo"], [])
    assert first[0] == ["gloo"]
    (message,) = first[1]
    assert "Ranks 0 and 1 share a GPU (GPU-uuid-4)" in message


def offer(uuid, slot, has_nccl=True, forced=""):
    return {"gpu": [uuid, slot], "has_nccl": has_nccl, "forced": forced}


@pytest.mark.parametrize(
    ("second", "message"),
    [(offer("b", "slot 1"), "share a GPU (slot 1)"), (offer("b", "slot 2", has_nccl=False), "built without NCCL")],
)
def test_other_obstacles_to_nccl_are_named(second, message):
    with gpus([]) as logged:
        assert backends.choose_backend([offer("a", "slot 1"), second], rank=0) == "gloo"
    assert message in logged[0].getMessage()


def test_an_unknown_backend_is_refused_on_every_rank():
    with pytest.raises(ValueError, match="SHARDOFFLOAD_BACKEND='mpi' is not understood"):
        backends.choose_backend([offer("a", "slot 1"), offer("b", "slot 2", forced="mpi")], rank=0)


def groups_made_beside_gloo(visible, variables):
    asked = []
    new_group = torch_private.new_group_of_members

    def on_gloo(name, members, backend, *others):
        asked.append((members, backend))
        return new_group(name, members, "gloo", *others)

    group = dist.new_group(backend="gloo")
    with (
        gpus(visible) as logged,
        patch.dict(os.environ, variables),
        patch.object(torch_private, "new_group_of_members", on_gloo),
    ):
        for _ in range(2):
            _, ranks = join_ranks(None, group, TIMEOUT)
            ranks.split_into_replicas(2)
    assert (ranks.shard_group is group) == (not asked)
    return asked, len(logged)


@pytest.mark.parametrize(
    ("visible", "variables", "made", "messages"),
    [
        ([0, 1], {}, [([0, 1], "cpu:gloo,cuda:nccl")], 1),
        ([0], {}, [], 1),
        ([0, 1], {"SHARDOFFLOAD_BACKEND": "gloo"}, [], 0),
    ],
)
def test_a_scripts_gloo_group_gets_a_nccl_group_beside_it(visible, variables, made, messages):
    assert run_on_ranks(2, groups_made_beside_gloo, visible, variables) == [(made, messages), (made, 0)]

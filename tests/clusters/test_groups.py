"""`shard_size` beside a script's own groups, and the first use of each communicator."""

import os
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardoffload import MemoryBudgetError, ShardedOffloadModel, torch_private
from shardoffload.comm import backends, join_ranks
from shardoffload.testing import SimulatedDevice
from tests.clusters.jobs import TIMEOUT, by_hand, launch, mean_of_ranks
from tests.ranks import run_on_ranks


def after_a_group_of_some_ranks():
    parent = dist.new_group()
    dist.new_group([0, 1])
    mean = mean_of_ranks(process_group=parent, shard_size=2)
    dist.barrier(dist.new_group())  # The ranks still agree on the name of the script's next group.
    return mean


def test_shard_size_after_the_script_made_a_group_of_some_ranks():
    assert run_on_ranks(4, after_a_group_of_some_ranks) == [1.5] * 4


def with_a_bound_device():
    parent = dist.new_group()
    world = dist.group.WORLD
    world.bound_device_id = torch.device("cuda", 0)
    split = AssertionError("splitting a communicator needs all the ranks of the default group")
    try:
        with patch.object(dist.distributed_c10d, "_get_split_source", side_effect=split):
            with pytest.raises(AssertionError, match="splitting"):
                dist.new_group([dist.get_rank()], use_local_synchronization=True)
            mean = mean_of_ranks(process_group=parent, shard_size=2)
        assert world.bound_device_id == torch.device("cuda", 0)
    finally:
        world.bound_device_id = None
    return mean


def test_shard_size_does_not_split_a_default_group_that_is_bound_to_a_device():
    assert run_on_ranks(4, with_a_bound_device) == [1.5] * 4


def within_part_of_the_world():
    dist.init_process_group("gloo", timeout=TIMEOUT)
    dist.new_group([0, 1, 2])
    group = dist.new_group([1, 2, 3, 4])
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="not a group that this rank belongs to"):
            mean_of_ranks(process_group=group)
        return None
    return mean_of_ranks(process_group=group, shard_size=2)


def test_shard_size_within_a_group_that_other_ranks_are_not_in():
    assert launch(by_hand(range(5)), within_part_of_the_world) == [None, 1.5, 1.5, 1.5, 1.5]


@contextmanager
def recording_collectives():
    """Yields a set that fills with each collective's name and group."""
    calls = set()

    def record(name, collective, *arguments, group, **keywords):
        calls.add((name, tuple(dist.get_process_group_ranks(group))))
        return collective(*arguments, group=group, **keywords)

    owners = {dist: ["broadcast", "all_reduce", "all_to_all_single"], torch_private: ["all_gather", "reduce_scatter"]}
    with ExitStack() as stack:
        for owner, names in owners.items():
            for name in names:
                stack.enter_context(patch.object(owner, name, partial(record, name, getattr(owner, name))))
        yield calls


def passing_for_nccl():
    return patch.object(backends, "backend_for", return_value="nccl")


def collectives_of_wrapping_and_of_training():
    keywords = {"process_group": dist.new_group(), "shard_size": 2, "shared_memory": False}
    with passing_for_nccl(), recording_collectives() as wrapping:
        model = ShardedOffloadModel(torch.nn.Linear(8, 8, bias=False), device=SimulatedDevice(), **keywords)
    with recording_collectives() as training:
        model(torch.ones(8)).sum().backward()
        model.clip_grad_norm_(1.0)
        torch.optim.Muon(model.parameters()).step()
        model.full_state_dict()
    return wrapping, training


def test_training_uses_no_collective_that_wrapping_has_not():
    for wrapping, training in run_on_ranks(4, collectives_of_wrapping_and_of_training):
        assert {"all_gather", "reduce_scatter", "all_reduce", "all_to_all_single"} <= {name for name, _ in training}
        assert training <= wrapping


def wraps_on_a_full_gpu():
    group = dist.new_group()
    full = patch.object(backends, "allocate_first_messages", side_effect=torch.OutOfMemoryError)
    with passing_for_nccl():
        with full if dist.get_rank() else ExitStack(), pytest.raises(MemoryBudgetError, match="Rank 1's GPU is full"):
            mean_of_ranks(process_group=group)
        return mean_of_ranks(process_group=group)


def test_a_full_gpu_is_named_on_all_ranks_and_they_can_try_again():
    assert run_on_ranks(2, wraps_on_a_full_gpu) == [0.5, 0.5]


def ranks_sharing_cores():
    _, ranks = join_ranks("cpu", None, TIMEOUT)
    with patch.object(os, "sched_getaffinity", return_value=[{0, 1}, {0, 1}, {1, 2}, {70}][ranks.rank]):
        return ranks.count_sharing_cores()


def test_ranks_that_a_launcher_has_bound_apart_do_not_count_as_sharing_cores():
    assert run_on_ranks(4, ranks_sharing_cores) == [3, 3, 3, 1]

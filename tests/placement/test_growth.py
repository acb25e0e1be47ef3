"""Planning and bookkeeping take as many Python calls for each bucket, however many buckets there are."""

import cProfile
import pstats

import pytest
import torch
from torch import nn

from shardoffload import Placement
from shardoffload.memory.disk import Scratch
from shardoffload.memory.slabs import ALL, DiskStorage
from shardoffload.plan import Machine, automatic_groups, find_units, lay_out, plan_memory
from shardoffload.testing import SimulatedDevice


def planning(count, folder):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(count)))
    state = 16 * 2**20 * count

    def plan():
        automatic_groups(model, None)
        layout = lay_out(model, [[unit] for unit in find_units(model, None, whole_up_to=0)], torch.bfloat16)
        placement = Placement(device_memory=state // 4, disk_path=folder)
        tiers = plan_memory(layout, placement, Machine(accelerator=True, host_memory=state // 4)).tiers
        assert {"device", "disk"} <= {each.optimizer for each in tiers}

    return plan


def reading_from_disk(count, folder):
    scratch = Scratch(folder, count * 4096, window=count * 8192)
    slabs = [DiskStorage(scratch, 4096, torch.uint8) for _ in range(count)]

    def read():
        for slab in 2 * slabs:
            slab.discard()
            slab.view(ALL, read_ahead=True)

    return read


def holding_buffers(count, folder):
    device = SimulatedDevice()
    return lambda: [device.empty(1, torch.uint8) for _ in range(count)]


def calls_in(work):
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("prepare", [planning, reading_from_disk, holding_buffers])
def test_four_times_the_buckets_take_four_times_the_work(prepare, tmp_path):
    few, many = (calls_in(prepare(count, tmp_path)) for count in (100, 400))
    assert many < 4.5 * few

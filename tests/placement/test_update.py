"""The update gives torch's results in the background and through the device, and the same bits wherever it runs."""

import os
import threading
from unittest.mock import patch

import pytest
import torch

import shardoffload
from shardoffload import ShardedOffloadModel
from shardoffload.kernels import adamw, host
from shardoffload.memory.cores import Cores
from shardoffload.memory.host import cores_near, link_bandwidth
from shardoffload.testing import SimulatedDevice
from tests.placement.training import matches_the_reference, tiny_model, train, wrap
from tests.ranks import run_on_ranks
from tests.reference import call_model


def with_large_shards():
    matches_the_reference("simulated", {}, dtype=torch.bfloat16, module=tiny_model(width=400, blocks=1))
    assert host._adamw.signatures


def test_training_with_the_compiled_loop_matches():
    run_on_ranks(2, with_large_shards)


def through_the_device(device, placement, dtype):
    assert matches_the_reference(device, placement | {"update": "device"}, 2, dtype)._sharded.plan.streams


@pytest.mark.parametrize(
    ("device", "tiers", "dtype"),
    [
        ("simulated", {}, torch.float32),
        ("simulated", {"optimizer": "disk"}, torch.bfloat16),
        ("simulated", {"params": "device"}, torch.bfloat16),
        ("simulated-no-link", {}, torch.bfloat16),
    ],
)
def test_training_with_updates_through_the_device_matches(device, tiers, dtype, tmp_path):
    run_on_ranks(2, through_the_device, device, tiers | {"disk_path": tmp_path}, dtype)


def overlaps_the_next_forward():
    """The last bucket's update is held back until the next forward has run the block before it."""
    module, began = tiny_model(blocks=4, tied=False), threading.Event()
    model, optimizer = wrap(module, "simulated", {})
    expected = train(*wrap(tiny_model(blocks=4, tied=False), "simulated", {"optimizer": "device"}), steps=range(2))
    last = model._sharded.shards[-1].weights.master.read().data_ptr()
    step = adamw.AdamWRule.__call__

    def held_back(rule, gradient, master, *others):
        assert master.data_ptr() != last or began.wait(20)
        step(rule, gradient, master, *others)

    with patch.object(adamw.AdamWRule, "__call__", held_back):
        train(model, optimizer, [0])
        module.blocks[-1].register_forward_hook(lambda *_: began.set())
        assert call_model(model, 1, 0) == expected[2]


def test_neither_the_update_nor_a_prefetch_stops_the_next_forward():
    run_on_ranks(1, overlaps_the_next_forward)


def test_the_host_update_stays_on_the_devices_numa_node():
    everywhere = os.sched_getaffinity(0)
    device = SimulatedDevice()
    device.cores = Cores(frozenset([max(everywhere)]))
    used = []
    device.cores.moved = lambda _: used.append(os.sched_getaffinity(0))
    model = ShardedOffloadModel(tiny_model(), device=device)
    call_model(model, 0, 0).backward()
    shardoffload.AdamW(model.parameters()).step()
    call_model(model, 1, 0)
    assert used and all(each == device.cores.near for each in used)
    assert os.sched_getaffinity(0) == everywhere


def test_a_gpus_node_and_link_are_read_from_sysfs(tmp_path):
    bridge, gpu = tmp_path / "bridge", tmp_path / "bridge" / "gpu"
    for folder, speed, width in ((bridge, "8.0 GT/s PCIe", "16"), (gpu, "32.0 GT/s PCIe", "16")):
        folder.mkdir()
        (folder / "max_link_speed").write_text(speed + "\n")
        (folder / "current_link_width").write_text(width + "\n")
    (gpu / "local_cpus").write_text("00000001,0000000c\n")
    assert (cores_near(gpu), link_bandwidth(gpu)) == ({2, 3, 32}, 16e9)
    assert (cores_near(tmp_path), link_bandwidth(tmp_path)) == (set(), 0)

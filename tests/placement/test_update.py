"""The update gives torch's results in the compiled loop, in the background, and through the device."""

import os
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import shardoffload
from shardoffload import Placement, ShardedOffloadModel
from shardoffload.memory import Relay
from shardoffload.memory.host import cores_near, link_bandwidth
from shardoffload.optim import adamw, compiled, kernel
from shardoffload.testing import SimulatedDevice
from tests.placement.training import matches_the_reference, tiny_model, train, wrap
from tests.ranks import run_on_ranks
from tests.reference import call_model

LARGE = kernel._WORTH_COMPILING + 37
settings = st.builds(
    kernel.Hyperparameters,
    lr=st.floats(0, 0.1),
    beta1=st.floats(0, 0.99),
    beta2=st.floats(0.5, 0.9999),
    weight_decay=st.floats(0, 1),
    eps=st.floats(1e-8, 1e-3),
    amsgrad=st.booleans(),
    maximize=st.booleans(),
)


def agrees_with_torch(numel, hyperparameters, scale, dtype, relay=None):
    generator = torch.Generator().manual_seed(0)
    master, recast = torch.randn(numel, generator=generator), torch.empty(numel, dtype=torch.bfloat16)
    moments = [torch.zeros(numel) for _ in range(2 + hyperparameters.amsgrad)]
    options = dict(vars(hyperparameters))
    betas = options.pop("beta1"), options.pop("beta2")
    optimizer = torch.optim.AdamW([expected := master.clone()], betas=betas, **options)
    for step in (1, 2):
        gradient = torch.randn(numel, generator=generator).to(dtype)
        expected.grad = gradient.float() * scale
        optimizer.step()
        kernel.adamw_update(master, gradient, moments, recast, scale, step, hyperparameters, relay)
    torch.testing.assert_close([master, *moments], [expected, *list(optimizer.state[expected].values())[1:]])
    assert torch.equal(recast, master.bfloat16())


@given(settings, st.floats(1e-3, 1), st.sampled_from([torch.bfloat16, torch.float32]))
def test_the_compiled_loop_is_torchs_adamw(hyperparameters, scale, dtype):
    agrees_with_torch(LARGE, hyperparameters, scale, dtype)
    assert hyperparameters.amsgrad or compiled._loop.signatures


@given(settings, st.integers(1, 300), st.sampled_from([torch.bfloat16, torch.float32]))
def test_an_update_through_the_device_is_torchs_adamw(hyperparameters, numel, dtype):
    agrees_with_torch(numel, hyperparameters, 0.5, dtype, Relay(SimulatedDevice(delay=1e-5), tile_bytes=256))


def compiled_update(master, gradient, lr):
    recast, moments = torch.empty_like(gradient), [torch.zeros_like(master) for _ in range(2)]
    hyperparameters = kernel.Hyperparameters(lr, 0.9, 0.999, 0, 1e-8, amsgrad=False, maximize=False)
    kernel.adamw_update(master, gradient, moments, recast, 1.0, 1, hyperparameters)
    return recast


def test_the_compiled_loop_rounds_as_torch_does():
    """Every bfloat16, among them NaN, infinities and subnormals, with each kind of remainder."""
    remainders = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    master = (torch.arange(2**16)[:, None] << 16 | remainders).flatten().to(torch.uint32).view(torch.float32)
    expected = master.bfloat16()
    recast = compiled_update(master, torch.zeros_like(expected), lr=0)
    torch.testing.assert_close(recast, expected, rtol=0, atol=0, equal_nan=True)


def test_a_gradient_that_is_not_finite_spoils_only_its_own_weight():
    gradient = torch.ones(LARGE, dtype=torch.bfloat16)
    gradient[[5, -1]] = torch.tensor([torch.nan, torch.inf], dtype=torch.bfloat16)
    assert torch.equal(compiled_update(torch.ones(LARGE), gradient, lr=0.1).isnan(), ~gradient.isfinite())


def test_the_compiled_loop_gives_the_same_bits_on_any_number_of_threads(monkeypatch):
    start, gradient, results = torch.randn(LARGE), torch.randn(LARGE).bfloat16(), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        compiled_update(master := start.clone(), gradient, lr=0.1)
        results.append(master)
    assert torch.equal(*results)


@pytest.mark.slow
def test_importing_the_library_does_not_import_numba():
    subprocess.run([sys.executable, "-c", "import sys, shardoffload; assert 'numba' not in sys.modules"], check=True)


def with_large_shards():
    matches_the_reference("simulated", {}, dtype=torch.bfloat16, module=tiny_model(width=400, blocks=1))
    assert compiled._loop.signatures


def test_training_with_the_compiled_loop_matches():
    run_on_ranks(2, with_large_shards)


def through_the_device(device, placement, dtype):
    assert matches_the_reference(device, placement | {"update": "device"}, 2, dtype)._sharded.tiers.relay


@pytest.mark.parametrize(
    ("device", "tiers", "dtype"),
    [
        ("simulated", {}, torch.float32),
        ("simulated", {"optimizer": "disk"}, torch.bfloat16),
        ("simulated", {"device_memory": 50_000}, torch.bfloat16),
        ("simulated-no-link", {}, torch.bfloat16),
    ],
)
def test_training_with_updates_through_the_device_matches(device, tiers, dtype, tmp_path):
    run_on_ranks(2, through_the_device, device, tiers | {"disk_path": tmp_path}, dtype)


def streams(bandwidths, **placement):
    device = SimulatedDevice(bandwidth=bandwidths[dist.get_rank()])
    return bool(ShardedOffloadModel(tiny_model(), device=device, placement=Placement(**placement))._sharded.tiers.relay)


@pytest.mark.parametrize(
    ("bandwidths", "placement", "expected"),
    [
        ((64e9, 64e9), {}, True),
        ((64e9, 8e9), {}, False),
        ((64e9, None), {}, False),
        ((64e9, 64e9), {"update": "cpu"}, False),
    ],
)
def test_all_ranks_stream_only_if_every_link_outruns_the_cores(bandwidths, placement, expected):
    assert run_on_ranks(2, streams, bandwidths, **placement) == [expected] * 2


def overlaps_the_next_forward():
    """The last bucket's update is held back until the next forward has run its first block."""
    module, began = tiny_model(blocks=4, tied=False), threading.Event()
    model, optimizer = wrap(module, "simulated", {})
    expected = train(*wrap(tiny_model(blocks=4, tied=False), "simulated", {"optimizer": "device"}), steps=range(2))
    calls = iter(reversed(model.layout.buckets))

    def held_back(*arguments):
        assert next(calls).index > 0 or began.wait(20)
        kernel.adamw_update(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adamw, "adamw_update", held_back)
        train(model, optimizer, [0])
        module.blocks[0].register_forward_hook(lambda *_: began.set())
        assert call_model(model, 1, 0) == expected[2]


def test_the_update_overlaps_the_next_forward():
    run_on_ranks(1, overlaps_the_next_forward)


def test_the_host_update_stays_on_the_devices_numa_node():
    everywhere = os.sched_getaffinity(0)
    device = SimulatedDevice()
    device.near_cores = frozenset([max(everywhere)])
    model = ShardedOffloadModel(tiny_model(), device=device)
    call_model(model, 0, 0).backward()
    shardoffload.AdamW(model.parameters()).step()
    assert model._sharded.shards[0].backlog.submit(lambda: os.sched_getaffinity(0)).result() == device.near_cores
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

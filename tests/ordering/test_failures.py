"""A failure leaves no copy running on memory that has been let go."""

import gc
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardoffload import RankError
from shardoffload.memory import Relay
from shardoffload.offload.downloads import Downloads
from shardoffload.optim import adamw
from shardoffload.testing import SimulatedDevice
from tests.ordering.faults import Failure, fail, fail_in, refusing_allocation
from tests.ordering.support import on_strict_ranks
from tests.ordering.threads import starting_when_joined
from tests.ordering.training import PlainRun, ShardedRun, assert_close, layers


def assert_trains_as_new(ours, build=layers):
    plain = PlainRun(build())
    for run in (ours, plain):
        run.optimizer.zero_grad()
        run.halve_weights()
        run.train(steps=1)
    assert_close(ours.outcome(), plain.outcome())


def fail_on_the_last_rank(run, phase):
    handle = fail_in(phase, run.layers[1])
    failing = dist.get_rank() == dist.get_world_size() - 1
    if not failing:
        handle.remove()
    with handle, pytest.raises(Failure if failing else RankError, match=None if failing else "Rank 1 raised"):
        run.backward(0)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("placement", [{}, {"grads": "device"}, {"activations": "cpu"}], ids=str)
@on_strict_ranks(1)
def test_training_goes_on_after_an_exception(placement, phase):
    run = ShardedRun(layers(), placement=placement)
    fail_on_the_last_rank(run, phase)
    assert_trains_as_new(run)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@on_strict_ranks(2)
def test_training_goes_on_after_another_ranks_exception(phase):
    run = ShardedRun(layers())
    fail_on_the_last_rank(run, phase)
    assert_trains_as_new(run)


@on_strict_ranks(2)
def test_an_exception_is_reported_before_the_ranks_next_vote():
    run = ShardedRun(layers())
    with starting_when_joined("shardoffload-abort"):
        fail_on_the_last_rank(run, "forward")
    assert_trains_as_new(run)


@on_strict_ranks(1)
def test_a_streamed_update_that_fails_leaves_no_copy_running():
    device = SimulatedDevice(strict=True)
    state = device.host_pool.empty(8, torch.float32)
    with pytest.raises(Failure):
        Relay(device, tile_bytes=32).run(fail, read=[], changed=[state], written=[])
    gc.collect()
    torch.sim.synchronize()  # It raises if anything was freed too early.


@on_strict_ranks(1)
def test_a_download_that_fails_holds_the_sources_that_it_has_started_on():
    device = SimulatedDevice(strict=True)
    downloads = Downloads(device, depth=1)
    destinations = device.host_pool.empty(8, torch.float32).view(2, 2, 2).unbind()
    # The transposed source needs a temporary on the device.
    sources = [torch.ones(2, 2, device="sim"), torch.ones(2, 2, device="sim").t()]
    with refusing_allocation(device, 0), pytest.raises(torch.OutOfMemoryError):
        downloads.start(destinations, sources)
    del sources
    gc.collect()
    downloads.let_go()
    torch.sim.synchronize()  # It raises if anything was freed too early.


@on_strict_ranks(1)
def test_a_failed_update_raises_at_each_later_use():
    run = ShardedRun(layers(1))
    run.backward(0)
    with patch.object(adamw, "adamw_update", fail):
        run.optimizer.step()
        with pytest.raises(Failure):
            run.optimizer.step()
    for use in (run.evaluate, run.optimizer.step, run.halve_weights):
        with pytest.raises(Failure):
            use()

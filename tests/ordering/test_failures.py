"""A failure leaves no copy running on memory that has been let go."""

import gc
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardoffload import RankError
from shardoffload.kernels.adamw import AdamWRule
from shardoffload.memory import Transfers
from shardoffload.sharding import landing
from shardoffload.testing import SimulatedDevice
from tests.ordering.cores import EarlyCores, LateCores
from tests.ordering.faults import Failure, fail, fail_in, refusing_allocation
from tests.ordering.support import on_strict_ranks
from tests.ordering.threads import starting_when_joined
from tests.ordering.training import PlainRun, ShardedRun, assert_close, compare, deferring_commits, layers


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
def test_a_download_that_fails_holds_the_sources_that_it_has_started_on():
    device = SimulatedDevice(strict=True)
    downloads = Transfers(device)
    destinations = device.host_pool.empty(8, torch.float32).view(2, 2, 2).unbind()
    # The transposed source needs a temporary on the device.
    sources = [torch.ones(2, 2, device="sim"), torch.ones(2, 2, device="sim").t()]
    with refusing_allocation(device, 0), pytest.raises(torch.OutOfMemoryError):
        downloads.download(destinations, sources, keep=1)
    del sources
    gc.collect()
    downloads.let_go()
    torch.sim.synchronize()  # It raises if anything was freed too early.


@pytest.mark.parametrize("cores", [EarlyCores, LateCores])
@pytest.mark.parametrize("update", ["cpu", "device", "auto"])
@on_strict_ranks(1)
def test_a_failed_update_raises_at_each_later_use(update, cores):
    run = ShardedRun(layers(2), cores=cores(threads=2), large=True, placement={"update": update})
    run.backward(0)
    with patch.object(AdamWRule, "__call__", fail):
        run.optimizer.step()
        run.optimizer.step()  # Its jobs follow those that fail.
        with pytest.raises(Failure):
            run.evaluate()
    for use in (run.evaluate, run.halve_weights, run.optimizer.state[run.parameters[0]]["exp_avg"].clone):
        with pytest.raises(Failure):
            use()


@on_strict_ranks(1)
def test_a_failed_commit_raises_when_its_state_is_used():
    update = AdamWRule.__call__

    def fail_to_commit(rule, gradient, master, moments, recast, commit):
        (fail if commit else update)(rule, gradient, master, moments, recast, commit)

    run = ShardedRun(layers(2), mixed=True, large=True, placement={"update": "cpu"})
    with deferring_commits():
        run.train(steps=2)
    with patch.object(AdamWRule, "__call__", fail_to_commit):
        run.evaluate()
        for use in (lambda: run.backward(0), run.halve_weights):
            with pytest.raises(Failure):
                use()


@on_strict_ranks(1)
def test_a_failed_addition_raises_when_the_gradient_is_used():
    run = ShardedRun(layers(1))
    run.backward(0)
    with patch.object(landing, "land", lambda *_, accumulate: fail()):
        run.backward(1)
    for use in (run.optimizer.step, run.parameters[0].grad.clone):
        with pytest.raises(Failure):
            use()


@on_strict_ranks(1)
def test_a_landing_that_runs_out_of_memory_does_not_forget_the_commit_before_it():
    def out_of_memory(_):
        raise torch.OutOfMemoryError

    def fail_and_go_on(run):
        run.train(steps=2)
        if isinstance(run, ShardedRun):
            with patch.object(landing, "sum_of_squares", out_of_memory), pytest.raises(torch.OutOfMemoryError):
                run.backward(2)
        run.optimizer.zero_grad()
        run.backward(3)
        run.step()

    with deferring_commits():
        compare(fail_and_go_on, partial(layers, 1), mixed=True, large=True, placement={"update": "cpu"})


@on_strict_ranks(1)
def test_an_update_whose_thread_cannot_start_raises_at_each_later_use():
    run = ShardedRun(layers(2))
    run.backward(0)
    with patch.object(run.device.cores, "start_thread", fail), pytest.raises(Failure):
        run.optimizer.step()
    for use in (run.evaluate, run.halve_weights):
        with pytest.raises(Failure):
            use()

"""One rank runs out of device memory at each allocation of a step in turn. The collectives must stay paired."""

import copy
from contextlib import contextmanager
from itertools import count
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardoffload import AdamW, MemoryBudgetError, Placement, RankError, ShardedOffloadModel, torch_private
from shardoffload.comm import watchdog
from shardoffload.memory import Allocator
from shardoffload.testing import SimulatedDevice
from tests.ranks import Ranks, run_on_ranks, run_on_strict_ranks
from tests.reference import TinyModel, assert_same_weights, call_model, train_both, wrap_with_reference
from tests.scenarios.models import features_for

FAILING_RANK = 1
ADAM = {"lr": 0.01, "eps": 1e-3}


class Layers(nn.ModuleList):
    """Their sizes differ, so that a collective that meets the wrong one cannot pass."""

    def __init__(self):
        super().__init__([nn.Linear(7, 7), nn.Sequential(nn.Linear(7, 20, False), nn.Linear(20, 7, False))])

    def forward(self, rows, route):
        for index in route:
            rows = checkpoint(self[index], rows, use_reentrant=False) if index else self[index](rows)
        return rows.square().mean()


def take_a_step(model, optimizer, routes, ranks, clip):
    model.zero_grad()
    for micro_batch in range(2):
        for rank in ranks:
            (model(features_for(micro_batch, rank), routes[rank]) / len(ranks)).backward()
    clip(0.1)
    optimizer.step()


@contextmanager
def failing_once(device, number):
    """The device's allocation with this number fails on one rank. Yields a list that says whether it did."""
    calls, failures, reserve = count(), [], device.reserve

    def reserve_or_fail(*arguments):
        if next(calls) == number and dist.get_rank() == FAILING_RANK:
            failures.append(number)
            raise torch.OutOfMemoryError("no room")
        return reserve(*arguments)

    with mock.patch.object(device, "reserve", reserve_or_fail):
        yield failures


@contextmanager
def logging_collectives():
    log = []

    def logged(name):
        collective = getattr(torch_private, name)
        return lambda out, given, group: (log.append([name, out.numel()]), collective(out, given, group=group))

    with mock.patch.multiple(torch_private, all_gather=logged("all_gather"), reduce_scatter=logged("reduce_scatter")):
        yield log


def fails_at_each_allocation(routes, placement):
    """Returns how many allocations were retried, and the error of the one that ended the job, if any did."""
    start = Layers()
    reference = copy.deepcopy(start)
    clip = lambda limit: nn.utils.clip_grad_norm_(reference.parameters(), limit)  # noqa: E731
    take_a_step(reference, torch.optim.AdamW(reference.parameters(), **ADAM), routes, [0, 1], clip)

    for number in range(1000):
        device = SimulatedDevice(strict=True)
        model = ShardedOffloadModel(
            copy.deepcopy(start), device=device, placement=Placement(**placement), no_split_module_classes=[nn.Linear]
        )
        optimizer, errors = AdamW(model.parameters(), **ADAM), []
        with failing_once(device, number) as failures, logging_collectives() as log:
            for _ in range(3):  # Outside the model's passes, the others hear of a failure only at its retry.
                try:
                    take_a_step(model, optimizer, routes, [dist.get_rank()], model.clip_grad_norm_)
                    model.ranks.meet("finish the step")
                    break
                except (torch.OutOfMemoryError, RankError) as error:
                    errors.append(str(error))
            else:
                return number, errors[-1]
        failed = any(model.ranks.gather("say who failed", failures))
        assert errors if failures else failed or not errors
        first, second = model.ranks.gather("compare collectives", log)
        assert first == second
        assert_same_weights(model, reference)
        if not failed:
            return number, None
    raise AssertionError("The step never ran out of allocations to fail.")


@pytest.mark.parametrize("routes", [([0, 1], [0, 1]), ([0, 1], [0])], ids=["same-path", "serving"])
def test_any_allocation_of_an_offloaded_step_can_be_retried(routes):
    for retried, fatal_error in run_on_strict_ranks(2, fails_at_each_allocation, routes, {}):
        assert retried > 30 and fatal_error is None


@pytest.fixture
def two_ranks_to_lose():
    ranks = Ranks(2, strict=True)
    yield ranks
    ranks.close()


def test_with_state_on_the_device_only_a_half_done_update_ends_the_job(two_ranks_to_lose):
    on_device = {"params": "device", "grads": "device", "optimizer": "device"}
    two_ranks_to_lose.start(fails_at_each_allocation, ([0, 1], [0, 1]), on_device)
    for retried, fatal_error in two_ranks_to_lose.results():
        assert retried > 30
        assert "Rank 1 raised OutOfMemoryError('no room') after all ranks had agreed to step" in fatal_error


def fails_inside_a_collective():
    model, _ = wrap_with_reference(TinyModel(), "simulated")
    broken = mock.patch.object(torch_private, "reduce_scatter", side_effect=RuntimeError("the link is down"))
    with mock.patch.object(watchdog, "GRACE_SECONDS", 60):
        with broken, pytest.raises(RuntimeError, match="the link is down"):
            call_model(model, 0, 0).backward()
        model.zero_grad()
        with pytest.raises(RankError, match=r"link is down.*after all ranks had agreed to reduce gradients"):
            call_model(model, 0, 0)


def test_a_collective_that_fails_cannot_be_retried(two_ranks_to_lose):
    two_ranks_to_lose.start(fails_inside_a_collective)
    two_ranks_to_lose.results()


def has_no_room_for_a_gradient(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    allocate, calls = Allocator.allocate, count()

    def fail_the_second(*arguments, **keywords):
        if next(calls) == 1 and dist.get_rank() == FAILING_RANK:
            raise MemoryBudgetError("no room")
        return allocate(*arguments, **keywords)

    with (
        mock.patch.object(Allocator, "allocate", fail_the_second),
        pytest.raises((MemoryError, RankError), match="no room"),
    ):
        call_model(model, 0, dist.get_rank()).backward()
    model.zero_grad()
    train_both(model, reference)


@pytest.mark.parametrize("setup", ["shared-memory", "process-group", "simulated", "simulated-no-link"])
def test_running_out_of_host_memory_in_backward_can_be_retried(setup):
    run_on_ranks(2, has_no_room_for_a_gradient, setup)

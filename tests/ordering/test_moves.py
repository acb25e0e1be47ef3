"""State changes tiers only between the copies and jobs that use it."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from shardoffload import Placement
from shardoffload.memory import Access, Sweep
from shardoffload.memory.executors import Executors
from tests.ordering.support import on_strict_ranks
from tests.ordering.training import ShardedRun, compare, deferring_commits, layers
from tests.reference import sgd

ON_DEVICE = {"params": "device", "grads": "device", "optimizer": "device"}
MOVES = [
    ({}, ON_DEVICE),
    (ON_DEVICE, {}),
    ({"params": "device"}, {"grads": "device"}),
    ({"update": "device"}, {"params": "device", "update": "device"}),
    ({}, {"grads": "disk", "optimizer": "disk"}),
]


def move(run, placement):
    if isinstance(run, ShardedRun):
        placer = run.model._sharded.placer
        plan = replace(placer.claim, placement=Placement(**placement)).plan({})
        placer.mover.shrink(plan)
        placer.mover.grow(plan)
        assert run.parameters[0].shard.weights.resting.tier == placement.get("params", "cpu")


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(("here", "there"), MOVES, ids=str)
@on_strict_ranks(1)
def test_a_move_at_each_point_of_a_step(here, there, mixed, tmp_path):
    here = {**here, "disk_path": tmp_path}
    there = {**there, "disk_path": tmp_path}

    def move_back_and_forth(run):
        run.train(steps=1)
        move(run, there)  # The update is queued.
        run.evaluate()
        move(run, here)  # Weights are being copied.
        run.backward(0)
        run.backward(1)
        move(run, there)  # Gradients are being added up.
        run.step()
        move(run, here)
        run.backward(2)

    compare(move_back_and_forth, partial(layers, 2), mixed=mixed, placement=here)


@on_strict_ranks(2)
def test_a_stock_optimizers_state_moves_although_a_rank_holds_none_of_a_bias():
    def move_between_steps(run):
        for placement in ({}, ON_DEVICE):
            run.train(steps=1)
            move(run, placement)
        run.train(steps=1)

    compare(move_between_steps, optimizer=sgd, placement=ON_DEVICE)


@on_strict_ranks(1)
def test_a_move_follows_deferred_commits():
    def move_after_a_forward(run):
        run.train(steps=2)
        run.evaluate()
        move(run, ON_DEVICE)
        run.train(steps=1)

    with deferring_commits():
        compare(move_after_a_forward, partial(layers, 2), mixed=True, large=True, placement={"update": "cpu"})


@on_strict_ranks(1)
def test_no_update_is_left_to_allocate_streaming_buffers_after_a_move():
    run = ShardedRun(layers(), placement={"update": "device"})
    run.train(steps=1)
    move(run, {"update": "device"})
    run.evaluate()
    assert run.model._sharded.placer.mover.lasting_bytes == 0


@on_strict_ranks(1)
def test_a_slab_leaves_the_device_only_after_its_readers():
    run = ShardedRun(layers(1))
    allocator = run.model._sharded.allocator
    slab = allocator.allocate("device", "params", 8, torch.float32)
    destination = run.device.host_pool.empty(8, torch.float32)
    stream = run.device.new_stream()
    stream.wait_for_compute()
    stream.copy(destination, slab.read())
    slab.read_until(stream.record_event(), reader=stream)
    allocator.move(slab, "cpu")
    torch.sim.synchronize()  # It raises if anything was freed too early.


@on_strict_ranks(1)
def test_streaming_buffers_are_dropped_only_after_their_tiles():
    run = ShardedRun(layers(1), placement={"update": "device"})
    allocator = run.model._sharded.allocator
    executors = Executors(run.device, allocator)
    slab = allocator.allocate("cpu", "optimizer", 8, torch.float32)
    sweep = Sweep([(slab, Access.UPDATE)], [(range(8), torch.Tensor.neg_)])
    executors.streamer().issue(sweep, next(sweep.tiles(8)))
    executors.drop_streamer()
    torch.sim.synchronize()  # It raises if anything was freed too early.

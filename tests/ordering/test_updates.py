"""An update's tiles follow what they need, and are followed by what needs them, whichever processor takes them."""

from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardoffload import load_checkpoint, save_checkpoint
from shardoffload.kernels.adamw import AdamWRule
from shardoffload.memory import Access, Device, Executors, Sweep
from shardoffload.memory.slabs import ALL, DiskStorage
from shardoffload.sharding.exchange import Exchange
from shardoffload.sharding.transports import DeviceTransport
from tests.ordering.cores import EarlyCores, LateCores, finish_background_work
from tests.ordering.support import on_strict_ranks
from tests.ordering.training import (
    PlainRun,
    Run,
    ShardedRun,
    accumulate_and_train,
    assert_close,
    compare,
    deferring_commits,
    layers,
)

compare_large = partial(compare, build=partial(layers, 2), mixed=True, large=True)


@pytest.mark.parametrize("cores", [EarlyCores, LateCores])
@pytest.mark.parametrize(("params", "grads"), [("device", "cpu"), ("cpu", "device"), ("device", "device")])
@on_strict_ranks(1)
def test_the_cores_update_with_operands_on_the_device(params, grads, cores):
    """Weights on the device are computed on where they rest, while a background job writes them."""

    def evaluate_before_each_step(run):
        for number in range(2):
            run.backward(number)
            run.evaluate()
            run.step()
        run.evaluate()

    placement = {"params": params, "grads": grads, "update": "cpu"}
    compare_large(evaluate_before_each_step, cores=cores(threads=2), placement=placement)


@pytest.mark.parametrize("params", ["cpu", "device"])
@on_strict_ranks(1)
def test_the_cores_and_the_device_share_one_queue(params):
    update = AdamWRule.__call__
    tiles = Counter()

    def count_and_update(rule, gradient, *others):
        tiles[gradient.device.type] += 1
        update(rule, gradient, *others)

    with patch.object(AdamWRule, "__call__", count_and_update):
        compare_large(Run.train, cores=LateCores(threads=3), placement={"params": params})
    assert tiles.keys() == {"cpu", "sim"}


@pytest.mark.parametrize("update", ["cpu", "device", "auto"])
@on_strict_ranks(1)
def test_a_step_follows_the_last_with_no_pass_in_between(update):
    """A thread takes a tile of the second job while its last tile of the first is still being copied."""

    def step_twice(run):
        run.backward(0)
        run.optimizer.step()
        run.optimizer.step()

    placement = {"params": "device", "update": update}
    compare_large(step_twice, build=partial(layers, 1), cores=LateCores(threads=2), placement=placement)


@on_strict_ranks(1)
def test_a_sweep_on_the_device_follows_a_job_on_the_same_slab():
    """Two optimizers may update one bucket, although the device had room for the state of only one."""
    run = ShardedRun(layers(1))
    allocator = run.model._sharded.allocator
    executors = Executors(run.device, allocator)
    weights = allocator.allocate("device", "masters", 8, torch.float32)
    state = allocator.allocate("cpu", "optimizer", 8, torch.float32)
    state.write().fill_(1)
    executors.start([Sweep([(weights, Access.UPDATE), (state, Access.READ)], [(range(8), torch.Tensor.add_)])])
    executors.run(Sweep([(weights, Access.UPDATE)], [(range(8), torch.Tensor.neg_)]))
    assert weights.read().tolist() == [-1] * 8


# Deferred commits


@pytest.mark.parametrize("cores", [EarlyCores, LateCores])
@pytest.mark.parametrize("update", ["cpu", "auto"])
@on_strict_ranks(1)
def test_a_gradient_lands_only_after_the_commit_that_reads_the_last(update, cores):
    with deferring_commits():
        compare_large(partial(Run.train, steps=3), cores=cores(threads=2), placement={"update": update})


@pytest.mark.parametrize("update", ["cpu", "auto"])
@on_strict_ranks(1)
def test_a_widened_gradient_lands_only_after_that_commit(update):
    """The job that widens it goes first in the queue, where the only thread must not wait for one behind it."""
    with deferring_commits():
        compare_large(accumulate_and_train, placement={"update": update})


@on_strict_ranks(1)
def test_a_gradient_on_disk_is_discarded_only_after_that_commit(tmp_path):
    def discard_at_once(storage):
        storage.view(ALL, read_ahead=False).zero_()

    placement = {"grads": "disk", "disk_path": tmp_path, "update": "cpu"}
    with deferring_commits(), patch.object(DiskStorage, "discard", discard_at_once):
        compare_large(partial(Run.train, steps=3), placement=placement)


@on_strict_ranks(1)
def test_a_forward_does_not_wait_for_commits_but_reading_state_does():
    def evaluate_and_read_state(run):
        run.train(steps=2)
        run.evaluate()
        if isinstance(run, ShardedRun):
            assert all(each.shard.weights.master.would_stop_a_reader for each in run.parameters)
        run.results += [run.optimizer.state[each]["exp_avg"].clone() for each in run.parameters]

    with deferring_commits():
        compare_large(evaluate_and_read_state, placement={"update": "cpu"})


@on_strict_ranks(1)
def test_a_save_follows_the_commits(tmp_path):
    def train_and_roll_back(run):
        run.train(steps=2)
        if isinstance(run, ShardedRun):
            save_checkpoint(tmp_path, run.model, run.optimizer)
            run.train(steps=1)
            load_checkpoint(tmp_path, run.model, run.optimizer)
        run.train(steps=1)

    with deferring_commits():
        compare_large(train_and_roll_back, placement={"update": "cpu"})


# Passes that meet an update


def assert_no_prefetch_waits_for_an_update():
    def train_and_check_each_layer(run):
        def require_the_next_update_unfinished(layer, _inputs, _output):
            assert shards[layer].weights.resting.would_stop_a_reader

        run.train(steps=1)
        if isinstance(run, ShardedRun):
            shards = {
                layer: following.weight.shard for layer, following in zip(run.layers, run.layers[1:], strict=False)
            }
            for layer in shards:
                layer.register_forward_hook(require_the_next_update_unfinished)
        run.evaluate()

    compare(train_and_check_each_layer, mixed=True)


@on_strict_ranks(1)
def test_a_prefetch_is_postponed_until_its_update_is_needed():
    assert_no_prefetch_waits_for_an_update()


@on_strict_ranks(2)
def test_two_ranks_postpone_a_prefetch():
    assert_no_prefetch_waits_for_an_update()


@on_strict_ranks(2)
def test_ranks_gather_in_step_although_only_one_has_finished_its_update():
    cores = EarlyCores() if dist.get_rank() else LateCores()
    compare(Run.train, mixed=True, cores=cores)


@on_strict_ranks(1)
def test_a_postponed_prefetch_that_is_never_needed_copies_nothing():
    class Stopping(torch.nn.Sequential):
        depth = None

        def forward(self, hidden):
            for layer in list(self)[: self.depth]:
                hidden = layer(hidden)
            return hidden

    run = ShardedRun(Stopping(*layers()), mixed=True)
    run.train(steps=1)
    run.layers.depth = 1
    with patch.object(DeviceTransport, "gather", autospec=True, side_effect=DeviceTransport.gather) as gather:
        run.evaluate()
    assert gather.call_count == 1


# Ranks that compute on the CPU


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("evaluating", [(0, 1), (0,)])
@on_strict_ranks(2)
def test_cpu_ranks_read_weights_after_every_ranks_update_on_disk(evaluating, shared_memory, mixed, tmp_path):
    """Where they share the weights, a rank that does not evaluate still has to say that its update has ended."""
    placement = {"optimizer": "disk", "disk_path": tmp_path}
    ours = ShardedRun(layers(), mixed, device=Device(), placement=placement, shared_memory=shared_memory)
    plain = PlainRun(layers())
    with patch.object(Exchange, "_request", autospec=True, side_effect=Exchange._request) as request:
        ours.train()
    assert any(call.args[1] == "await" for call in request.call_args_list) == shared_memory
    assert not ours.device.cores.is_idle
    plain.train()
    with ours.model.join():
        if dist.get_rank() in evaluating:
            ours.evaluate()
            plain.evaluate()
    finish_background_work()
    assert_close(ours.outcome(), plain.outcome())

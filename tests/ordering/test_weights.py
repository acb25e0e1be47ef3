"""The host reads and writes weights only between the copies and updates that use them."""

import gc
from unittest.mock import patch

import pytest
import torch

from shardoffload import load_checkpoint, save_checkpoint
from shardoffload.kernels.adamw import AdamWRule
from shardoffload.testing import SimulatedDevice
from tests.ordering.cores import finish_background_work
from tests.ordering.support import on_strict_ranks
from tests.ordering.training import Layer, Run, ShardedRun, assert_close, compare, layers


def frozen_layers():
    return layers(6).requires_grad_(False)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("tier", ["device", "cpu"])
@on_strict_ranks(1)
def test_a_write_follows_the_uploads_of_a_forward(tier, mixed):
    def write_between_forwards(run):
        run.evaluate()
        run.halve_weights()
        run.evaluate()

    compare(write_between_forwards, mixed=mixed, placement={"params": tier})


@pytest.mark.parametrize("mixed", [False, True])
@on_strict_ranks(1)
def test_a_write_follows_the_update(mixed):
    def write_after_the_step(run):
        run.train(steps=1)
        run.halve_weights()
        run.evaluate()

    compare(write_after_the_step, mixed=mixed)


@on_strict_ranks(1)
def test_a_write_inside_a_forward_is_stored_after_a_prefetch_of_the_old_values():
    class Halving(Layer):
        def forward(self, hidden):
            self.weight.mul_(0.5)
            return super().forward(hidden)

    class Routed(torch.nn.ModuleList):
        def forward(self, hidden):
            for position in self.route:
                hidden = self[position](hidden)
            return hidden

    def stop_short_of_the_last_route(run):
        """The second forward prefetches the layer that it has written, and never uses it."""
        for route in ([2, 0, 1, 2], [2, 0, 1]):
            run.layers.route = route
            run.evaluate()

    compare(stop_short_of_the_last_route, lambda: Routed([*layers(2), Halving()]))


@on_strict_ranks(1)
def test_a_write_is_not_recast_while_an_update_is_recasting():
    """Both would write the weights that get gathered, and the older values could come last."""
    run = ShardedRun(layers(1), mixed=True)
    run.backward(0)
    run.halve_weights()
    resting = run.parameters[0].shard.weights.resting.read()
    before = resting.clone()
    update = AdamWRule.__call__

    def update_untouched_weights(*arguments):
        assert torch.equal(resting, before)
        update(*arguments)

    with patch.object(AdamWRule, "__call__", update_untouched_weights):
        run.step()
        run.evaluate()
    assert not torch.equal(resting, before)


@on_strict_ranks(1)
def test_frozen_weights_are_cast_on_their_way_in():
    def mostly_frozen():
        module = frozen_layers()
        module[0].requires_grad_(True)
        return module

    compare(Run.train, mostly_frozen, mixed=True)


@on_strict_ranks(1)
def test_a_forward_casts_frozen_weights_through_two_pinned_buffers():
    run = compare(Run.evaluate, frozen_layers, mixed=True)
    assert run.device.host_pool.nbytes <= 2 * max(4 * bucket.size for bucket in run.model.layout.buckets)


@on_strict_ranks(1)
def test_the_next_model_may_reuse_the_pinned_buffers_of_a_deleted_one(tmp_path):
    device = SimulatedDevice(strict=True)
    placement = {"params": "disk", "disk_path": tmp_path}  # Pinned weights would synchronize as they are deleted.
    runs = [ShardedRun(frozen_layers(), device=device, placement=placement) for _ in range(2)]
    outputs = []
    while runs:
        outputs.append(runs.pop().forward())
        gc.collect()
    assert_close(outputs[:1], outputs[1:])


@pytest.mark.parametrize("update", ["cpu", "device"])
@on_strict_ranks(1)
def test_a_model_may_be_deleted_at_any_point_of_a_step(update):
    for last_call in (Run.evaluate, lambda run: run.backward(0), Run.train):
        last_call(ShardedRun(layers(), mixed=True, placement={"update": update}))
        gc.collect()
        finish_background_work()
        gc.collect()
        torch.sim.synchronize()  # It raises if anything was freed too early.


@on_strict_ranks(1)
def test_an_update_outlives_its_optimizer():
    def drop_the_optimizer(run):
        run.train(steps=1)
        del run.optimizer
        gc.collect()
        run.evaluate()

    compare(drop_the_optimizer)


@on_strict_ranks(1)
def test_a_view_that_was_kept_from_a_forward_is_refreshed():
    class Caching(Layer):
        transposed = None

        def forward(self, hidden):
            if self.transposed is None:
                self.transposed = self.weight.t()
            return hidden @ self.transposed

    def write_between_forwards(run):
        run.evaluate()
        run.halve_weights()
        run.evaluate()

    compare(write_between_forwards, lambda: layers(2).append(Caching()))


@pytest.mark.parametrize("update", ["cpu", "device"])
@on_strict_ranks(1)
def test_a_save_follows_the_update(update, tmp_path):
    def train_and_roll_back(run):
        run.train(steps=1)
        if isinstance(run, ShardedRun):
            save_checkpoint(tmp_path, run.model, run.optimizer)
            run.train(steps=1)
            load_checkpoint(tmp_path, run.model, run.optimizer)
        run.train(steps=1)

    compare(train_and_roll_back, mixed=True, placement={"update": update})

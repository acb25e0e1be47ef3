"""Training is ordered on every tier, however early or late the background threads do their jobs."""

from functools import partial
from itertools import product

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.ordering.cores import EarlyCores, LateCores
from tests.ordering.support import on_strict_ranks
from tests.ordering.training import Layer, Run, ShardedRun, accumulate_and_train, assert_within_plan, compare, layers
from tests.reference import sgd

TIERS = ("device", "cpu", "disk")


@pytest.mark.parametrize(("params", "grads", "state"), list(product(TIERS, repeat=3)))
@on_strict_ranks(1)
def test_every_placement(params, grads, state, tmp_path):
    placement = {"params": params, "grads": grads, "optimizer": state, "disk_path": tmp_path}
    compare(accumulate_and_train, mixed=True, placement=placement)


@pytest.mark.parametrize("tier", TIERS)
@on_strict_ranks(2)
def test_two_ranks(tier, tmp_path):
    compare(accumulate_and_train, placement={"params": tier, "grads": tier, "optimizer": tier, "disk_path": tmp_path})


@pytest.mark.parametrize("cores", [EarlyCores, LateCores])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("update", ["cpu", "device"])
@on_strict_ranks(1)
def test_updates_in_the_background(update, mixed, cores):
    compare(accumulate_and_train, mixed=mixed, cores=cores(), placement={"update": update})


@pytest.mark.parametrize("tier", ["device", "cpu"])
@on_strict_ranks(1)
def test_a_stock_optimizer_with_clipping(tier):
    def clip_and_step(run):
        for number in range(2):
            run.backward(number)
            run.results.append(torch.nn.utils.clip_grad_norm_(run.parameters, 0.1))
            run.step()

    compare(clip_and_step, optimizer=sgd, mixed=True, placement={"params": tier, "grads": tier, "optimizer": tier})


@on_strict_ranks(1)
def test_an_update_does_not_overtake_the_uploads_of_an_evaluation():
    def evaluate_before_the_step(run):
        run.backward(0)
        run.evaluate()
        run.step()

    compare(evaluate_before_the_step, cores=EarlyCores())


@on_strict_ranks(1)
def test_a_discarded_gradient_is_not_added_to_the_next():
    def discard(run):
        run.backward(0)
        run.backward(1)
        run.optimizer.zero_grad()
        run.backward(2)
        torch.sim.synchronize()  # The new gradient has landed, and a job that is still adding would spoil it.

    compare(discard)


@pytest.mark.parametrize("tier", ["device", "cpu"])
@on_strict_ranks(1)
def test_one_backward_reduces_a_bucket_twice_in_a_row(tier):
    compare(lambda run: run.backward(0, 1), partial(layers, 1), mixed=True, placement={"grads": tier})


@on_strict_ranks(1)
def test_hooks_see_finished_gradients():
    def with_hooks(run):
        for parameter in run.parameters:
            parameter.register_hook(lambda gradient: gradient * 2)
        accumulate_and_train(run)

    compare(with_hooks)


@on_strict_ranks(1)
def test_the_optimizers_state_is_read_after_its_update():
    def read_state(run):
        run.train(steps=1)
        run.results += [run.optimizer.state[each]["exp_avg"].clone() for each in run.parameters]

    compare(read_state)


@on_strict_ranks(1)
def test_gradients_that_wait_for_the_cores_keep_to_the_plan(tmp_path):
    run = compare(Run.train, partial(layers, 12), placement={"grads": "disk", "disk_path": tmp_path})
    assert run.device.host_pool.nbytes <= 3 * max(4 * bucket.size for bucket in run.model.layout.buckets)


@pytest.mark.parametrize("tier", ["device", "cpu"])
@on_strict_ranks(2)
def test_the_devices_buffers_keep_to_the_plan(tier):
    run = compare(Run.train, partial(layers, 5), placement={"params": tier})
    assert_within_plan(run.model, "device")


@on_strict_ranks(1)
def test_gradients_have_left_the_device_when_backward_returns():
    run = ShardedRun(layers())
    before = run.device.allocated
    run.backward(0)
    assert run.device.allocated == before


@on_strict_ranks(1)
def test_a_reentrant_checkpoint_copies_its_gradients_only_once_the_last_have_left():
    class Recomputing(Layer):
        def forward(self, hidden):
            return checkpoint(super().forward, hidden, use_reentrant=True)

    width = 512  # Smaller gradients are concatenated on their way out, which takes a temporary.
    run = ShardedRun(torch.nn.Sequential(*(Recomputing(width) for _ in range(5))))
    inputs = torch.ones(1, width, device="sim", requires_grad=True)  # One row's activations are next to nothing.
    before = run.device.allocated
    run.model(inputs).sum().backward()
    half_a_layer = run.layers[0].weight.nbytes // 2
    assert run.device.peak - before < run.model.memory_report().planned["device", "buffers"] + half_a_layer


@on_strict_ranks(1)
def test_activations_on_the_host():
    compare(Run.train, partial(layers, 12), placement={"activations": "cpu"})


@on_strict_ranks(1)
def test_a_kept_view_of_weights_in_place_follows_their_update():
    def use_the_last_layers_weight_first(run):
        kept = []
        run.layers[-1].register_forward_pre_hook(lambda layer, _: kept.append(layer.weight.detach().t()))
        run.train(steps=1)
        run.layers[0].register_forward_pre_hook(lambda _, inputs: inputs[0] @ kept[0])
        run.evaluate()

    compare(use_the_last_layers_weight_first, placement={"params": "device"})


@on_strict_ranks(1)
def test_weights_in_place_that_nobody_kept_hold_up_no_forward():
    run = ShardedRun(layers(), placement={"params": "device"})
    run.train(steps=2)
    is_updating = []
    last = run.parameters[-1].shard.weights.resting
    run.layers[0].register_forward_hook(lambda *_: is_updating.append(last.would_stop_a_reader))
    run.evaluate()
    assert is_updating == [True]

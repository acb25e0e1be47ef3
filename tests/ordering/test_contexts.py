"""The standalone contexts, on a plain model."""

import gc

import pytest
import torch

from shardoffload import (
    ForwardBackwardOffloadHookContext,
    GradientOffloadHookContext,
    ModelOffloadHookContext,
    SavedTensorOffloadContext,
)
from shardoffload.testing import SimulatedDevice
from tests.ordering.faults import Failure, fail_in, refusing_allocation
from tests.ordering.support import on_strict_ranks
from tests.ordering.training import (
    ROWS,
    WIDTH,
    PlainRun,
    ShardedRun,
    assert_close,
    batch,
    layers,
    loss_of,
)

DEPTH = 12  # More than any context keeps in flight.


def gradients_of(module):
    return [each.grad for each in module.parameters()]


def plain_gradients(module):
    loss_of(module(batch(0))).backward()
    return gradients_of(module)


@pytest.mark.parametrize("context", [ForwardBackwardOffloadHookContext, ModelOffloadHookContext])
@pytest.mark.parametrize("strategy", ["module", "block"])
@on_strict_ranks(1)
def test_offloaded_weights_train(context, strategy):
    ours = PlainRun(layers(4), device="sim")
    plain = PlainRun(layers(4))
    with context(ours.model, device=SimulatedDevice(strict=True), strategy=strategy):
        for run in (ours, plain):
            run.train(steps=2, micro_batches=2)
            run.evaluate()
            run.halve_weights()
            run.backward(0)
    assert_close(ours.outcome(), plain.outcome())


@on_strict_ranks(1)
def test_offloaded_weights_leave_nothing_on_the_device():
    device = SimulatedDevice(strict=True)
    run = PlainRun(layers(), device="sim")
    before = device.allocated
    with ForwardBackwardOffloadHookContext(run.model, device=device, strategy="module"):
        run.backward(0)
        assert device.allocated == before


@on_strict_ranks(1)
def test_the_pinned_buffers_of_a_failed_backward_may_be_reused():
    device = SimulatedDevice(strict=True)
    other = ShardedRun(layers().requires_grad_(False), mixed=True, device=device)
    run = PlainRun(layers(), device="sim")
    context = ForwardBackwardOffloadHookContext(run.model, device=device, strategy="module")
    with context, fail_in("backward", run.layers[1]), pytest.raises(Failure):
        run.backward(0)
    torch.ones((), requires_grad=True).exp().backward()  # Autograd holds a failed backward's gradients until the next.
    assert_close([other.forward()], [layers()(batch(0))])


@on_strict_ranks(1)
def test_offloaded_gradients_add_up():
    module = layers(DEPTH).to("sim")
    inputs = batch(0).to("sim")
    record = {}
    with GradientOffloadHookContext(module, record, device=SimulatedDevice(strict=True)):
        for _ in range(2):
            loss_of(module(inputs)).backward()
    expected = [2 * each for each in plain_gradients(layers(DEPTH))]
    assert_close([record[name] for name, _ in module.named_parameters()], expected)


@on_strict_ranks(1)
def test_offloaded_gradients_have_left_the_device_when_backward_returns():
    device = SimulatedDevice(strict=True)
    module = layers().to("sim")
    inputs = batch(0).to("sim")
    before = device.allocated
    with GradientOffloadHookContext(module, {}, device=device):
        loss_of(module(inputs)).backward()
        assert device.allocated == before


@on_strict_ranks(1)
def test_saved_tensors_leave_the_device_and_come_back():
    device = SimulatedDevice(strict=True)
    module = layers(DEPTH).to("sim")
    inputs = batch(0).to("sim")
    activation_bytes = inputs.nbytes
    before = device.allocated
    with SavedTensorOffloadContext(device=device):
        loss = loss_of(module(inputs))
        assert device.allocated - before < 4 * activation_bytes
    assert device.allocated - before < activation_bytes
    loss.backward()
    assert_close(gradients_of(module), plain_gradients(layers(DEPTH)))


@on_strict_ranks(1)
def test_a_backward_inside_the_context_leaves_no_saved_tensor_on_the_device():
    device = SimulatedDevice(strict=True)
    inputs = torch.ones(ROWS, WIDTH, device="sim", requires_grad=True)
    with SavedTensorOffloadContext(device=device):
        inputs.exp().exp().sum().backward()
        assert device.allocated == inputs.nbytes + inputs.grad.nbytes


def exponentials(device):
    """Two saved tensors, of which the last is the result."""
    with SavedTensorOffloadContext(device=device):
        return torch.zeros(ROWS, WIDTH, device="sim", requires_grad=True).exp().exp()


@on_strict_ranks(1)
def test_a_saved_tensor_that_was_prefetched_in_vain_is_dropped_after_its_copy():
    result = exponentials(SimulatedDevice(strict=True))
    assert_close([result.grad_fn._saved_result], [result])


@on_strict_ranks(1)
def test_a_prefetch_that_runs_out_of_memory_leaves_nothing_on_the_device():
    device = SimulatedDevice(strict=True)
    result = exponentials(device)
    before = device.allocated
    with refusing_allocation(device, 1), pytest.raises(torch.OutOfMemoryError):
        _ = result.grad_fn._saved_result
    gc.collect()
    assert device.allocated == before

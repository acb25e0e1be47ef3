"""Saved tensors leave the device, and come back the same."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardoffload import Placement, SavedTensorOffloadContext
from shardoffload.testing import SimulatedDevice
from tests.ranks import run_on_ranks
from tests.reference import VOCABULARY, TinyModel, train_both, wrap_with_reference
from tests.toolkit.plain import ComputedBytes, late_device


class CountingDevice(SimulatedDevice):
    """Notes the bytes of every copy."""

    def __init__(self):
        super().__init__(delay=0.0005)
        self.copied = []

    def new_stream(self):
        stream = super().new_stream()
        copy = stream.copy
        stream.copy = lambda destination, source: (self.copied.append(source.nbytes), copy(destination, source))
        return stream


def long_batch(step=0, rank=0):
    return torch.randint(VOCABULARY, (4, 64), generator=torch.Generator().manual_seed(1000 * step + rank))


def test_most_of_a_12_block_models_saved_bytes_leave():
    model, device = TinyModel(width=16, blocks=12), SimulatedDevice()

    def peak(context):
        with ComputedBytes(device) as computed:
            with context:
                loss = model(long_batch())
            saved = computed.alive
            loss.backward()
        return saved, computed.peak

    (saved, plain_peak), (left, offloaded_peak) = peak(nullcontext()), peak(SavedTensorOffloadContext(device=device))
    assert left < 0.1 * saved and left + device.peak < 0.2 * saved and offloaded_peak < plain_peak / 2
    assert device.allocated == 0


def test_weights_and_tiny_tensors_stay_and_the_rest_is_copied_once():
    layer, device = nn.Linear(64, 64), CountingDevice()
    large, tiny = torch.randn(32, 64, requires_grad=True), torch.randn(8, requires_grad=True)
    with SavedTensorOffloadContext(device=device):
        left, right = large.chunk(2, dim=1)
        loss = layer(large).sum() + (large * large).sum() + (left * right).sum() + (tiny * tiny).sum()
        loss = loss + (layer.weight * layer.weight).sum()
    assert device.copied == [large.nbytes]
    loss.backward()
    assert device.copied == [large.nbytes] * 2


def test_a_small_part_of_a_large_tensor_is_copied_alone():
    data, device = torch.randn(100, 1024), CountingDevice()
    with SavedTensorOffloadContext(device=device):
        (data[7] * torch.ones(1024, requires_grad=True)).sum()
    assert device.copied == [data[7].nbytes]


def test_tensors_come_back_ahead_of_their_use():
    device, hidden = CountingDevice(), torch.randn(2048, requires_grad=True)
    with SavedTensorOffloadContext(device=device):
        for _ in range(6):
            hidden = hidden.tanh()
    copies_by_first_use = []
    hidden.grad_fn.register_hook(lambda *_: copies_by_first_use.append(len(device.copied) - 6))
    hidden.sum().backward()
    assert copies_by_first_use[0] > 1 and len(device.copied) == 12


@pytest.mark.parametrize("device", [None, late_device()])
def test_an_inplace_change_is_detected_and_a_later_save_sees_it(device):
    weight, data = torch.ones(2048, requires_grad=True), torch.ones(2048)
    with SavedTensorOffloadContext(device=device):
        stale = (weight * data).sum()
        fresh = (weight * data.add_(1)).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    fresh.backward()
    assert weight.grad.eq(2).all()


VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[len(x) // 2 :],
    lambda x: x[..., ::2],
    lambda x: x[-1:].expand(40, *x.shape[1:]),
    lambda x: x.conj(),
]


@given(st.lists(st.sampled_from(VIEWS), max_size=4), st.sampled_from([torch.bfloat16, torch.float64, torch.complex64]))
def test_any_view_comes_back_the_same_each_time(views, dtype):
    saved = torch.randn(40, 16, 24, dtype=dtype)
    for view in views:
        saved = view(saved)
    weight = torch.ones(saved.shape, dtype=dtype, requires_grad=True)
    with SavedTensorOffloadContext(device=late_device()):
        product = weight * saved
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(product, weight, torch.ones_like(product), True)[0], saved.conj())


def train_sharded(reentrant, params):
    device, placement = CountingDevice(), Placement(params=params, activations="cpu")
    module = TinyModel(width=16)
    model, reference = wrap_with_reference(module, device=device, placement=placement)
    if reentrant is not None:
        for block in module.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=reentrant)
    train_both(model, reference, lambda model, step, rank: model(long_batch(step, rank)), steps=2)
    device.copied.clear()
    model(long_batch())
    hidden_states = device.copied.count(4 * 64 * 16 * 4)
    assert hidden_states == (4 if reentrant is not None else 10)  # Each block's input, or all three of its own.


@pytest.mark.parametrize(("reentrant", "params"), [(None, "cpu"), (None, "device"), (False, "cpu"), (True, "cpu")])
def test_placement_offloads_a_sharded_models_activations(reentrant, params):
    run_on_ranks(2, train_sharded, reentrant, params)

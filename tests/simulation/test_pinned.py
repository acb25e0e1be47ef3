"""Copies to and from pinned memory stay in flight until the host synchronizes on them."""

import pytest
import torch

from shardoffload.memory.pages import anonymous_pages
from shardoffload.testing import SimulatedDevice, StreamOrderError
from shardoffload.testing.sim import pinned
from tests.simulation.support import assert_same_bits, on_strict_ranks


def counting(numel=4):
    return torch.arange(float(numel), device="sim")


@on_strict_ranks(1)
def test_a_download_lands_when_the_host_synchronizes_on_it():
    values = counting()
    before = torch.sim.current_stream().record_event()
    on_host = values.to("cpu", non_blocking=True)
    after = torch.sim.current_stream().record_event()
    values.zero_()
    before.synchronize()
    torch.sim.Stream().wait_event(after)
    assert on_host.is_pinned() and on_host.isnan().all()
    after.synchronize()
    assert on_host.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("direction", ["upload", "download"])
@pytest.mark.parametrize("repeats", [0, 1])
@on_strict_ranks(1)
def test_the_host_must_not_write_during_a_copy(direction, repeats):
    on_host = torch.ones(8).pin_memory()
    values = counting()
    destination, source = (values, on_host[:4]) if direction == "upload" else (on_host[:4], values)
    destination.copy_(source, non_blocking=True)
    on_host[4:] = 2
    torch.sim.synchronize()
    on_host[3] = 2
    destination.copy_(source, non_blocking=True)
    on_host[3] = 5
    with pytest.raises(StreamOrderError, match=f"the host wrote to bytes 0:16 while .* {direction} on the default"):
        for _ in range(repeats):
            destination.copy_(source, non_blocking=True)
        torch.sim.synchronize()


@pytest.mark.parametrize("non_blocking", [False, True])
@on_strict_ranks(1)
def test_an_upload_gets_the_values_of_a_download_that_it_follows(non_blocking):
    on_host = torch.full((6,), 9.0).pin_memory()
    with torch.sim.Stream() as side:
        on_host[:4].copy_(counting(), non_blocking=True)
    with pytest.raises(StreamOrderError, match="pinned memory, the read of bytes 8:24"):
        on_host[2:].to("sim", non_blocking=non_blocking)
    torch.sim.current_stream().wait_stream(side)
    uploaded = on_host[2:].to("sim", non_blocking=non_blocking)
    assert on_host[0].isnan() == non_blocking
    assert uploaded.tolist() == [2, 3, 9, 9]


@on_strict_ranks(1)
def test_overlapping_downloads_land_in_order():
    on_host = torch.zeros(6).pin_memory()
    uploaded = on_host.to("sim", non_blocking=True)
    on_host[:4].copy_(counting(), non_blocking=True)
    first = torch.sim.current_stream().record_event()
    on_host[2:].copy_(counting() + 10, non_blocking=True)
    first.synchronize()
    assert on_host[:2].tolist() == [0, 1] and on_host[2:].isnan().all()
    assert uploaded.tolist() == [0] * 6
    assert on_host.tolist() == [0, 1, 10, 11, 12, 13]


@on_strict_ranks(1)
def test_pageable_memory_is_free_when_the_copy_returns():
    on_host = torch.ones(4)
    values = on_host.to("sim", non_blocking=True)
    on_host.zero_()
    assert not on_host.is_pinned()
    assert on_host.copy_(values, non_blocking=True).tolist() == [1] * 4


@on_strict_ranks(1)
def test_copies_that_convert_or_stride_use_temporaries():
    device = SimulatedDevice(strict=True)
    values = counting(6).view(2, 3)
    expected = torch.arange(6.0).view(2, 3)
    wider = torch.zeros(2, 3, dtype=torch.float64).pin_memory().copy_(values, non_blocking=True)
    assert wider.isnan().all() and device.peak == values.nbytes + wider.nbytes
    strided = torch.zeros(2, 6).pin_memory()[:, ::2].copy_(values, non_blocking=True)
    assert torch.equal(strided, expected) and torch.equal(wider, expected.double())
    assert_same_bits(torch.empty(3, 2, device="sim").t().copy_(wider[1], non_blocking=True), expected[[1, 1]])
    transposed = values.t().to("cpu", non_blocking=True)
    assert transposed.isnan().all()
    torch.sim.current_stream().synchronize()
    assert torch.equal(transposed, expected.t()) and transposed.stride() == (1, 3)


@on_strict_ranks(1)
def test_unpinning_synchronizes():
    device = SimulatedDevice(strict=True)
    pages = torch.frombuffer(anonymous_pages(32), dtype=torch.uint8)
    unpin = device.pin(pages[:16])
    on_host = pages.view(torch.float32)
    with pytest.raises(RuntimeError, match="already pinned"):
        device.pin(pages)
    with pytest.raises(RuntimeError, match="as one range"):
        on_host.copy_(counting(8))
    with torch.sim.Stream():
        on_host[:4].copy_(counting(), non_blocking=True)
    assert on_host[3:].is_pinned() and on_host[:4].isnan().all()
    unpin()
    assert not on_host.is_pinned() and on_host[:4].tolist() == [0, 1, 2, 3]


@on_strict_ranks(1)
def test_a_host_that_never_synchronizes_piles_nothing_up():
    on_host = torch.ones(4).pin_memory()
    values = counting()
    ranges = len(pinned._ranges)
    for _ in range(50):
        values.copy_(on_host, non_blocking=True)
        on_host.copy_(values + 1, non_blocking=True)
        values.to("cpu", non_blocking=True)
    assert len(pinned.find(on_host).in_flight) == 2 and len(pinned._ranges) <= ranges
    torch.sim.synchronize()
    assert on_host.tolist() == [51] * 4

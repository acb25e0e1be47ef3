"""torch.distributed on sim tensors, over gloo."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardoffload.testing import SimulatedDevice, StreamOrderError
from shardoffload.torch_private import all_gather, reduce_scatter
from tests.simulation.support import assert_same_bits, on_strict_ranks


def send_and_receive(whole, part):
    other = 1 - dist.get_rank()
    for work in [dist.isend(whole[:2], other), dist.irecv(part, other)]:
        work.wait()


def own_half(whole):
    return whole.chunk(2)[dist.get_rank()]


COLLECTIVES = {
    "all_gather": lambda whole, part: all_gather(whole, part),
    "all_gather in place": lambda whole, part: all_gather(whole, own_half(whole)),
    "all_gather to a list": lambda whole, part: dist.all_gather(list(whole.chunk(2)), part),
    "reduce_scatter": lambda whole, part: reduce_scatter(part, whole),
    "reduce_scatter in place": lambda whole, part: reduce_scatter(own_half(whole), whole),
    "all_reduce": lambda whole, part: dist.all_reduce(whole),
    "all_reduce, asynchronous": lambda whole, part: dist.all_reduce(whole, dist.ReduceOp.MAX, async_op=True).wait(),
    "broadcast": lambda whole, part: dist.broadcast(whole, 1),
    "all_to_all": lambda whole, part: dist.all_to_all_single(part, whole[:2]),
    "send and receive": send_and_receive,
}


def operands(device):
    return torch.arange(4.0, device=device) + 10 * dist.get_rank(), torch.arange(2.0, device=device) - dist.get_rank()


@pytest.mark.parametrize("name", COLLECTIVES)
@on_strict_ranks(2)
def test_a_collective_gives_the_cpus_result_and_keeps_no_memory(name):
    device = SimulatedDevice(strict=True)
    expected = operands("cpu")
    COLLECTIVES[name](*expected)
    whole, part = operands("sim")
    COLLECTIVES[name](whole, part)
    assert_same_bits(whole, expected[0])
    assert_same_bits(part, expected[1])
    del whole, part
    assert device.allocated == 0


@pytest.mark.parametrize("name", COLLECTIVES)
@on_strict_ranks(2)
def test_a_collective_is_an_access_on_the_current_stream(name):
    whole, part = operands("sim")
    side = torch.sim.Stream()
    with side, pytest.raises(StreamOrderError, match="c10d::"):
        COLLECTIVES[name](whole, part)
    side.wait_stream(torch.sim.current_stream())
    with side:
        COLLECTIVES[name](whole, part)
    with pytest.raises(StreamOrderError, match="c10d::"):  # The host has not synchronized.
        whole.zero_()
    torch.sim.current_stream().wait_stream(side)
    whole.zero_()


@on_strict_ranks(2)
def test_a_broadcast_only_reads_on_its_root():
    values = torch.ones(2, device="sim")
    side = torch.sim.Stream()
    side.wait_stream(torch.sim.current_stream())
    with side:
        dist.broadcast(values, 0)
    if dist.get_rank() == 0:
        values.sum()
    else:
        with pytest.raises(StreamOrderError):
            values.sum()
    side.synchronize()


@on_strict_ranks(2)
def test_a_collective_refuses_mixed_devices():
    with pytest.raises(RuntimeError, match="same device"):
        all_gather(torch.zeros(4, device="sim"), torch.zeros(2))


@on_strict_ranks(2)
def test_barriers_and_objects_need_no_device_memory():
    SimulatedDevice(capacity=0, strict=True)
    dist.barrier()
    gathered = [None, None]
    dist.all_gather_object(gathered, {"rank": dist.get_rank()})
    assert gathered == [{"rank": 0}, {"rank": 1}]
    sent = [dist.get_rank()]
    dist.broadcast_object_list(sent, 1)
    assert sent == [1]


@pytest.mark.parametrize(
    "options",
    [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}, {"static_graph": True}],
    ids=str,
)
@on_strict_ranks(2)
def test_ddp_equals_the_cpus(options):
    plain = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    if "find_unused_parameters" in options:
        plain.unused = nn.Parameter(torch.ones(3))
    simulated = copy.deepcopy(plain).to("sim")
    batches = torch.randn(2, 3, 5, 4)[dist.get_rank()]
    for model, device in (plain, "cpu"), (simulated, "sim"):
        wrapped = DistributedDataParallel(model, device_ids=[0] if device == "sim" else None, **options)
        optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
        for batch in batches:
            wrapped(batch.to(device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    for name, expected in plain.state_dict().items():
        assert_same_bits(simulated.state_dict()[name], expected)

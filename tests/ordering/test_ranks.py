"""Ranks that serve each other's requests, read each other's weights, or exchange through gloo."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardoffload.comm import backends
from shardoffload.sharding.transports import DeviceTransport
from shardoffload.testing import SimulatedDevice
from tests.ordering.support import on_strict_ranks
from tests.ordering.training import (
    PlainRun,
    Run,
    ShardedRun,
    assert_close,
    assert_within_plan,
    batch,
    compare,
    layers,
    loss_of,
    one_rank_at_a_time,
)
from tests.reference import TinyModel, train_both, wrap_with_reference


@on_strict_ranks(2)
def test_gpus_with_no_link_read_weights_after_every_ranks_update():
    compare(Run.train, mixed=True, device=SimulatedDevice(strict=True, peer_access=False))


@pytest.mark.parametrize("evaluating", [(0, 1), (0,), (1,)])
@pytest.mark.parametrize("peer_access", [True, False])
@on_strict_ranks(2)
def test_a_write_follows_every_ranks_uploads(peer_access, evaluating):
    """A rank that does not evaluate serves the gathers of the one that does."""
    ours = ShardedRun(layers(), device=SimulatedDevice(strict=True, peer_access=peer_access))
    plain = PlainRun(layers())
    with ours.model.join():
        if dist.get_rank() in evaluating:
            ours.evaluate()
            plain.evaluate()
    for _ in one_rank_at_a_time():
        for parameter in ours.parameters:  # Other writes make the ranks meet first.
            parameter.write_local(parameter.local() * 0.5)
    plain.halve_weights()
    assert_close(ours.outcome(), plain.outcome())


@pytest.mark.parametrize("tier", ["device", "cpu"])
@on_strict_ranks(2)
def test_a_rank_serves_the_layers_that_it_skips(tier):
    class Skipping(torch.nn.ModuleList):
        def forward(self, hidden, rank):
            for layer in self[rank :: rank + 1]:
                hidden = layer(hidden)
            return hidden

    reduce = DeviceTransport.reduce

    def reduce_and_hold_one_whole_gradient(transport, *arguments):
        reduce(transport, *arguments)
        assert len(transport._reductions._held) == 1

    ours = ShardedRun(Skipping(layers(5)), mixed=True, placement={"grads": tier})
    plain = PlainRun(Skipping(layers(5)))
    inputs = batch(0).to("sim")
    for _ in range(2):
        with patch.object(DeviceTransport, "reduce", reduce_and_hold_one_whole_gradient):
            loss_of(ours.model(inputs, dist.get_rank())).backward()
        (sum(loss_of(plain.model(batch(0), rank)) for rank in range(2)) / 2).backward()
    assert_close(ours.outcome(), plain.outcome())
    assert_within_plan(ours.model, "device")


@on_strict_ranks(2)
def test_cpu_ranks_read_a_message_only_after_waiting_for_it():
    receive = dist.irecv

    def receive_when_waited_for(tensor, **keywords):
        arrived = torch.empty_like(tensor)
        work = receive(arrived, **keywords)
        tensor.fill_(torch.nan)
        return SimpleNamespace(wait=lambda: work.wait() and tensor.data.copy_(arrived))

    with patch.object(dist, "irecv", receive_when_waited_for):
        train_both(*wrap_with_reference(TinyModel(), "process-group"), steps=1)


@on_strict_ranks(2)
def test_one_communicator_is_idle_before_the_next_is_used():
    buffer = torch.zeros(2, 8, device="sim")
    backends.use_collectives(dist.group.WORLD, ["all_reduce"], buffer)
    with torch.sim.stream(torch.sim.Stream()):  # NCCL gives each communicator a stream of its own.
        dist.all_reduce(buffer)
    torch.sim.synchronize()

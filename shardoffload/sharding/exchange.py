"""The engine's source of weights and sink of gradients, when both are sharded over ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardoffload.buckets import GradBucket, ParamBucket
from shardoffload.comm import Ranks
from shardoffload.memory import Device, Event
from shardoffload.meter import Meter
from shardoffload.offload import Arrival
from shardoffload.plan import Machine
from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.transports import Transport


class Exchange:
    """Gets the ranks to agree on each gather and reduction, which the transport then carries out."""

    def __init__(
        self, shards: list[Shard], machine: Machine, ranks: Ranks, device: Device, transport: Transport, meter: Meter
    ) -> None:
        self._shards, self._ranks, self._device = shards, ranks, device
        self._transport, self._meter = transport, meter
        self._in_place = {
            each.layout.index: _where_they_rest(each) for each in shards if each.placed.in_place(each.layout, machine)
        }
        self._received_gradients = False
        self._number = ranks.sequencer.register(self)

    # The source of weights

    def in_place(self, bucket: int) -> bool:
        return bucket in self._in_place

    def edition(self, bucket: int) -> object:
        return self._shards[bucket].weights.known_writes

    def stamps(self, bucket: int) -> Sequence[Tensor]:
        return self._shards[bucket].weights.stamps

    def fetch(self, bucket: int) -> Arrival:
        if bucket in self._in_place:
            return self._in_place[bucket]
        shard = self._shards[bucket]
        # A CPU can read shared weights alone, since nothing updates them in the background.
        if self._ranks.shard_size > 1 and (self._device.accelerator or shard.weights.shared is None):
            self._request("gather", bucket)
        return self._gather(shard)

    def _gather(self, shard: Shard) -> Arrival:
        layout = shard.layout
        with torch.inference_mode(False), torch.no_grad():
            flat = self._device.empty(layout.size, layout.compute_dtype)
            arrived = self._transport.gather(shard, flat)
        if shard.weights.shared is None:
            self._count_sent(shard)
        return _arrival(shard, flat, arrived)

    # The sink of gradients

    def anchors(self, bucket: int) -> Sequence[Tensor]:
        return self._shards[bucket].parameters

    def receive(self, bucket: int, gradients: GradBucket) -> dict[int, Tensor]:
        if "join()" in self._ranks.sequencer.phases:
            raise RuntimeError("join() is for uneven evaluation. Run backward outside it, equally often on all ranks.")
        mask = self._request("reduce", bucket, sum(1 << position for position in gradients.positions))
        self._reduce(self._shards[bucket], gradients, mask)
        return {}

    def _reduce(self, shard: Shard, gradients: GradBucket, mask: int) -> None:
        """A member gets a gradient if any rank used it. The others add zeros."""
        used = {position for position in range(len(shard.splits)) if mask >> position & 1}
        self._count_sent(shard)
        self._received_gradients = True
        with torch.inference_mode(False), torch.no_grad(), self._meter.waiting("reduce"):
            self._transport.reduce(shard, gradients, used)

    def _request(self, action: str, bucket: int, mask: int = 0) -> int:
        with self._meter.waiting("agree"):
            return self._ranks.sequencer.request(self._number, action, bucket, mask)

    def _count_sent(self, shard: Shard) -> None:
        layout = shard.layout
        self._meter.traffic["sent"] += (layout.size - layout.shard_size) * layout.compute_dtype.itemsize

    # The sequencer's participant

    def before_region(self) -> None:
        for shard in self._shards:
            shard.weights.publish()

    def serve(self, action: str, bucket: int, mask: int) -> None:
        shard = self._shards[bucket]
        if action == "gather":
            self._gather(shard).wait()
            self._transport.finish_gathers()
        else:
            self._reduce(shard, GradBucket.from_layout(shard.layout, torch.empty(0), destination=bucket), mask)

    def before_leaving(self) -> None:
        self._transport.finish_gathers()

    def after_region(self, failed: bool) -> None:
        self._transport.finish_reductions()
        for shard in self._shards if failed else ():
            shard.weights.count_stray_writes()  # The failure has reported them.
        if self._received_gradients:
            self._received_gradients = False
            for shard in reversed(self._shards):
                shard.finish_backward(failed)


def _where_they_rest(shard: Shard) -> Arrival:
    whole = shard.weights.resting.open() if shard.weights.shared is None else shard.weights.shared
    return _arrival(shard, whole, Event())


def _arrival(shard: Shard, flat: Tensor, arrived: Event) -> Arrival:
    return Arrival(flat, arrived, lambda: ParamBucket.from_layout(shard.layout, flat).views())

"""The engine's source of weights and sink of gradients, when both are sharded over ranks."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from shardoffload.buckets import GradBucket
from shardoffload.comm import Ranks
from shardoffload.comm.sequencer import Vote
from shardoffload.memory import Device, Event
from shardoffload.meter import Meter
from shardoffload.offload import Arrival
from shardoffload.plan import BucketLayout, Machine
from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.transports import Transport


class Exchange:
    """Gets the ranks to agree on each gather and reduction, which the transport then carries out."""

    can_wait = True

    def __init__(
        self, shards: list[Shard], machine: Machine, ranks: Ranks, device: Device, transport: Transport, meter: Meter
    ) -> None:
        self._shards = shards
        self._ranks = ranks
        self._device = device
        self._transport = transport
        self._meter = meter
        self._in_place = {
            each.layout.index: _where_they_rest(each) for each in shards if each.placed.in_place(each.layout, machine)
        }
        # A CPU stops computing to wait for the slowest rank, so small gradients, such as adapters', go in batches.
        largest = max(shard.layout.size for shard in shards)
        self.worth_sending = 0 if device.accelerator else min(2**21, largest // 2)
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
        alone = self._ranks.shard_size == 1 or (not self._device.accelerator and shard.weights.shared is not None)
        return self._gather(shard, (lambda: 0) if alone else partial(self._request, "gather", bucket))

    def _gather(self, shard: Shard, vote: Vote) -> Arrival:
        layout = shard.layout
        with torch.inference_mode(False), torch.no_grad():
            flat = self._device.empty(layout.size, layout.compute_dtype)
            arrived = self._transport.gather(shard, flat, vote)
        if shard.weights.shared is None:
            self._count_sent(shard)
        return _arrival(layout, flat, arrived)

    # The sink of gradients

    def anchors(self, bucket: int) -> Sequence[Tensor]:
        return self._shards[bucket].parameters

    def receive(self, bucket: int, gradients: GradBucket) -> dict[int, Tensor]:
        if "join()" in self._ranks.sequencer.phases:
            raise RuntimeError("join() is for uneven evaluation. Run backward outside it, equally often on all ranks.")
        mask = sum(1 << position for position in gradients.positions)
        self._reduce(self._shards[bucket], gradients, partial(self._request, "reduce", bucket, mask))
        return {}

    def make_room(self) -> None:
        self._transport.finish_reductions()

    def _reduce(self, shard: Shard, gradients: GradBucket, vote: Vote) -> None:
        def used_by_any_rank() -> set[int]:
            """These members get a gradient. A rank that did not use one adds zeros."""
            mask = vote()
            return {position for position in range(len(shard.splits)) if mask >> position & 1}

        self._received_gradients = True
        with torch.inference_mode(False), torch.no_grad(), self._meter.waiting("reduce"):
            self._transport.reduce(shard, gradients, used_by_any_rank)
        self._count_sent(shard)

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

    def serve(self, action: str, bucket: int, vote: Vote) -> None:
        shard = self._shards[bucket]
        if action == "gather":
            arrival = self._gather(shard, vote)
            arrival.event.wait()
            self._transport.finish_gathers()
        else:
            self._reduce(shard, GradBucket.from_layout(shard.layout, torch.empty(0), destination=bucket), vote)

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
    return _arrival(shard.layout, whole, Event())


def _arrival(layout: BucketLayout, flat: Tensor, arrived: Event) -> Arrival:
    arrange = partial(_restore_memory_formats, layout, flat) if layout.has_other_memory_formats else None
    return Arrival(flat, arrived, partial(_views, layout, flat), arrange)


def _views(layout: BucketLayout, flat: Tensor) -> list[Tensor]:
    start = flat.storage_offset()
    return [flat.as_strided(member.shape, member.strides, start + member.offset) for member in layout.members]


@torch.inference_mode(False)
def _restore_memory_formats(layout: BucketLayout, flat: Tensor) -> None:
    """Shards hold every weight in contiguous order, so one in `channels_last` is rearranged where it has arrived."""
    for member, view in zip(layout.members, _views(layout, flat), strict=True):
        if not view.is_contiguous():
            view.copy_(flat[member.span.start : member.span.stop].view(member.shape).clone())

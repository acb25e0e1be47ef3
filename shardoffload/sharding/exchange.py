"""The engine's source of weights and sink of gradients, when both are sharded over ranks."""

from collections import deque
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from shardoffload.buckets import GradBucket, ParamBucket
from shardoffload.comm import Mailboxes, Ranks
from shardoffload.memory import Device, Event
from shardoffload.meter import Meter
from shardoffload.offload import Arrival
from shardoffload.plan import MemoryPlan
from shardoffload.sharding.shard import Shard


class Exchange:
    """CPU ranks exchange through `mailboxes`, accelerators through the process group's collectives."""

    def __init__(
        self,
        shards: list[Shard],
        shared: dict[int, Tensor],
        plan: MemoryPlan,
        ranks: Ranks,
        device: Device,
        mailboxes: Mailboxes | None,
        meter: Meter,
    ) -> None:
        self._shards, self._ranks, self._device = shards, ranks, device
        self._mailboxes, self._meter = mailboxes, meter
        self._shared = shared  # by bucket, the whole weights that all ranks map
        self._in_place = {
            index: Arrival(
                ParamBucket.from_layout(each.layout, shared.get(index, each.weights.resting.open())), Event()
            )
            for index, each in enumerate(shards)
            if each.placed.in_place(each.layout, plan.machine)
        }
        self._gather_lane, self._reduce_lane = device.lane(), device.lane()
        # Buffers that a lane may still be using. See Note [Lanes and events].
        self._staged: deque[tuple[Tensor, Event]] = deque()
        self._leaving: tuple[Tensor, Event] | None = None
        self._received_gradients = False
        self._number = ranks.sequencer.register(self)

    # The source of weights

    def in_place(self, bucket: int) -> bool:
        return bucket in self._in_place

    def stamps(self, bucket: int) -> Sequence[Tensor]:
        return self._shards[bucket].weights.stamps

    def fetch(self, bucket: int) -> Arrival:
        if bucket in self._in_place:
            return self._in_place[bucket]
        if self._ranks.shard_size > 1 and (self._device.accelerator or bucket not in self._shared):
            with self._meter.waiting("agree"):
                self._ranks.sequencer.request(self._number, "gather", bucket)
        with torch.inference_mode(False), torch.no_grad():
            return self._gather(self._shards[bucket])

    def _gather(self, shard: Shard) -> Arrival:
        layout, lane, shared = shard.layout, self._gather_lane, self._shared.get(shard.layout.index)
        shard.weights.wait()
        if shared is not None and self._device.accelerator:
            self._ranks.meet("finish updating a bucket")  # The other ranks' ranges are read too.
        flat = self._device.empty(layout.size, layout.compute_dtype)
        source = shard.weights.resting.read() if shared is None else shared
        target = self._ranks.own_shard(flat) if shared is None else flat
        lane.follow()
        if self._device.accelerator and shard.placed.params != "device":
            self._upload(target, source, pinned=shard.placed.params == "cpu")
            shard.weights.last_read = lane.mark()
        else:
            lane.copy(target, source)
        posted = None
        if shared is None and self._ranks.shard_size > 1:
            self._meter.traffic["sent"] += flat.nbytes - target.nbytes
            if self._mailboxes:
                posted = self._mailboxes.all_gather(flat)
            else:
                lane.run(partial(self._ranks.all_gather, flat))
        return Arrival(ParamBucket.from_layout(layout, flat), posted or lane.mark())

    def _upload(self, target: Tensor, source: Tensor, pinned: bool) -> None:
        """Only pinned memory in the compute dtype can be copied without stopping the host."""
        self._meter.traffic["to_device"] += target.nbytes
        if pinned and source.dtype == target.dtype:
            self._gather_lane.copy(target, source)
            return
        if len(self._staged) > 1:
            self._staged.popleft()[1].synchronize()
        staged = self._device.host_pool.empty(len(target), target.dtype).copy_(source)
        self._gather_lane.copy(target, staged)
        self._staged.append((staged, self._gather_lane.mark()))

    # The sink of gradients

    def anchors(self, bucket: int) -> Sequence[Tensor]:
        return self._shards[bucket].parameters

    def receive(self, bucket: int, gradients: GradBucket) -> dict[int, Tensor]:
        if "join()" in self._ranks.sequencer.phases:
            raise RuntimeError("join() is for uneven evaluation. Run backward outside it, equally often on all ranks.")
        mask = sum(1 << position for position in gradients.positions)
        with self._meter.waiting("agree"):
            mask = self._ranks.sequencer.request(self._number, "reduce", bucket, mask)
        self._reduce(self._shards[bucket], gradients, mask)
        return {}

    @torch.no_grad()
    def _reduce(self, shard: Shard, gradients: GradBucket, mask: int) -> None:
        """A member gets a gradient if any rank used it. The others add zeros."""
        layout, place = shard.layout, shard.landing_place()
        used = {position for position in range(len(layout.members)) if mask >> position & 1}
        shard_bytes = layout.shard_size * layout.compute_dtype.itemsize
        self._meter.traffic["sent"] += shard_bytes * (layout.shards - 1)
        self._received_gradients = True
        with self._meter.waiting("reduce"):
            if self._mailboxes:
                place.add_on_host(used, partial(self._mailboxes.reduce, gradients, layout.compute_dtype))
                return
            flat = self._device.empty(layout.size, layout.compute_dtype)
            gradients.pack(range(layout.size), flat, 1 / layout.shards)  # Dividing first keeps fp16 in range.
            self._reduce_lane.follow()
            self._reduce_lane.run(partial(self._ranks.reduce_scatter, flat))
            landed = place.add_from_device(used, self._ranks.own_shard(flat), self._reduce_lane, self._device)
            self._meter.traffic["to_host"] += shard_bytes * (place.tier != "device")
            self._let_go(next_leaving=(flat, landed))

    def _let_go(self, next_leaving: tuple[Tensor, Event] | None = None) -> None:
        if self._leaving:
            with self._meter.waiting("copy"):
                self._leaving[1].wait()
        self._leaving = next_leaving

    # The sequencer's participant

    def before_region(self) -> None:
        for shard in self._shards:
            shard.weights.publish()

    def serve(self, action: str, bucket: int, mask: int) -> None:
        shard = self._shards[bucket]
        with torch.inference_mode(False), torch.no_grad():
            if action == "gather":
                self._gather(shard).wait()
                self.before_leaving()
            else:
                self._reduce(shard, GradBucket.from_layout(shard.layout, torch.empty(0), destination=bucket), mask)

    def before_leaving(self) -> None:
        if self._shared:
            self._gather_lane.mark().synchronize()

    def after_region(self, failed: bool) -> None:
        self._let_go()
        if self._received_gradients:
            self._received_gradients = False
            for shard in reversed(self._shards):
                shard.finish_backward(failed)

"""How a bucket's shards become whole weights on the compute device, and its gradients become shards.

Every rank of a replica makes the same calls in the same order. `Exchange` sees to that.
"""

from abc import ABC, abstractmethod
from collections import deque
from functools import partial

from torch import Tensor

from shardoffload.buckets import GradBucket
from shardoffload.comm import Mailboxes, Ranks
from shardoffload.memory import Device, Event
from shardoffload.meter import Meter
from shardoffload.sharding.shards.shard import Shard


class Transport(ABC):
    @abstractmethod
    def gather(self, shard: Shard, flat: Tensor) -> Event:
        """Starts filling `flat` with the bucket's whole weights."""

    @abstractmethod
    def reduce(self, shard: Shard, gradients: GradBucket, used: set[int]) -> None:
        """Starts adding this rank's part of the mean to its gradient. `used` are the positions that any rank has."""

    def finish_gathers(self) -> None:  # noqa: B027 (a transport that leaves nothing running needs neither)
        """Returns once no other rank's shard is being read."""

    def finish_reductions(self) -> None:  # noqa: B027
        """Lets go of the buffers that gradients left from."""


class HostTransport(Transport):
    """For ranks that compute on the CPU."""

    def __init__(self, ranks: Ranks, mailboxes: Mailboxes) -> None:
        self._ranks, self._mailboxes = ranks, mailboxes

    def gather(self, shard: Shard, flat: Tensor) -> Event:
        if shard.weights.shared is not None:
            flat.copy_(shard.weights.shared)
            return Event()
        self._ranks.own_shard(flat).copy_(shard.weights.resting.read())
        return self._mailboxes.all_gather(flat)

    def reduce(self, shard: Shard, gradients: GradBucket, used: set[int]) -> None:
        shard.landing_place().add_on_host(used, partial(self._mailboxes.reduce, gradients, shard.layout.compute_dtype))


class DeviceTransport(Transport):
    """For accelerators: copies and the process group's collectives, beside compute. See Note [Streams and events]."""

    def __init__(self, ranks: Ranks, device: Device, meter: Meter) -> None:
        self._ranks, self._device, self._meter = ranks, device, meter
        self._gather_stream, self._reduce_stream = device.new_stream(), device.new_stream()
        self._reading_others = False
        # Buffers that a stream may still be using.
        self._staged: deque[tuple[Tensor, Event]] = deque()
        self._leaving: tuple[Tensor, Event] | None = None

    def gather(self, shard: Shard, flat: Tensor) -> Event:
        weights, stream = shard.weights, self._gather_stream
        weights.wait()
        if weights.shared is not None:
            self._ranks.meet("finish updating a bucket")  # The other ranks' ranges are read too.
            self._reading_others = True
            self._bring(shard, weights.shared, flat)
        else:
            self._bring(shard, weights.resting.read(), self._ranks.own_shard(flat))
            stream.run(partial(self._ranks.all_gather, flat))
        return stream.record_event()

    def _bring(self, shard: Shard, source: Tensor, target: Tensor) -> None:
        stream = self._gather_stream
        stream.wait_for_compute()
        if shard.placed.params == "device":
            stream.copy(target, source)
            return
        self._meter.traffic["to_device"] += target.nbytes
        # Only pinned memory in the compute dtype can be copied without stopping the host.
        if shard.placed.params == "cpu" and source.dtype == target.dtype:
            stream.copy(target, source)
        else:
            if len(self._staged) > 1:
                self._staged.popleft()[1].synchronize()
            staged = self._device.host_pool.empty(len(target), target.dtype).copy_(source)
            stream.copy(target, staged)
            self._staged.append((staged, stream.record_event()))
        shard.weights.last_read = stream.record_event()

    def reduce(self, shard: Shard, gradients: GradBucket, used: set[int]) -> None:
        layout, place, stream = shard.layout, shard.landing_place(), self._reduce_stream
        flat = self._device.empty(layout.size, layout.compute_dtype)
        gradients.pack(range(layout.size), flat, 1 / layout.shards)  # Dividing first keeps fp16 in range.
        stream.wait_for_compute()
        stream.run(partial(self._ranks.reduce_scatter, flat))
        landed = place.add_from_device(used, mean := self._ranks.own_shard(flat), stream, self._device)
        self._meter.traffic["to_host"] += mean.nbytes * (place.tier != "device")
        self.finish_reductions()  # the one before this
        self._leaving = flat, landed

    def finish_gathers(self) -> None:
        if self._reading_others:
            self._gather_stream.record_event().synchronize()
            self._reading_others = False

    def finish_reductions(self) -> None:
        if self._leaving:
            with self._meter.waiting("copy"):
                self._leaving[1].wait()
            self._leaving = None

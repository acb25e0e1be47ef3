"""How a bucket's shards become whole weights on the compute device, and its gradients become shards.

Each method prepares, votes, and only then communicates. See Note [Voting is a promise].
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from torch import Tensor

from shardoffload.buckets import GradBucket
from shardoffload.comm import Mailboxes, Ranks
from shardoffload.comm.sequencer import Vote
from shardoffload.memory import Device, Event, Transfers
from shardoffload.meter import Meter
from shardoffload.plan import master_dtype
from shardoffload.sharding.landing import Landing
from shardoffload.sharding.shards.shard import Shard

VoteOnGradients = Callable[[], set[int]]  # Returns the positions of the members that any rank has a gradient for.


class Transport(ABC):
    @abstractmethod
    def gather(self, shard: Shard, flat: Tensor, allocated: Event, vote: Vote) -> Event:
        """Starts filling `flat` with the bucket's whole weights. Compute may use its memory until `allocated`."""

    @abstractmethod
    def reduce(self, shard: Shard, gradients: GradBucket, vote: VoteOnGradients) -> None:
        """Starts adding this rank's part of the ranks' mean to its gradient."""

    def finish_gathers(self) -> None:  # noqa: B027 (a transport that leaves nothing running needs neither)
        """Returns once no other rank's shard, and no buffer of the host's pool, is being read."""

    def finish_reductions(self) -> None:  # noqa: B027
        """Lets go of the buffers that gradients left from."""


class HostTransport(Transport):
    """For ranks that compute on the CPU."""

    def __init__(self, ranks: Ranks, mailboxes: Mailboxes) -> None:
        self._ranks = ranks
        self._mailboxes = mailboxes

    def gather(self, shard: Shard, flat: Tensor, allocated: Event, vote: Vote) -> Event:
        if shard.weights.shared is not None:
            flat.copy_(shard.weights.shared.values)
            return Event()
        self._ranks.own_shard(flat).copy_(shard.weights.resting.read(read_ahead=True))
        vote()
        with self._ranks.sequencer.past_the_vote("gather weights"):
            return self._mailboxes.all_gather(flat)

    def reduce(self, shard: Shard, gradients: GradBucket, vote: VoteOnGradients) -> None:
        place = shard.landing_place()
        place.reserve(master_dtype(shard.layout.dtype))
        used = vote()
        with self._mailboxes.reducing():
            place.add_on_host(used, partial(self._mailboxes.reduce, gradients, shard.layout.compute_dtype))


class DeviceTransport(Transport):
    """For accelerators: copies and the process group's collectives, on one side stream for each direction."""

    def __init__(self, ranks: Ranks, device: Device, landing: Landing, meter: Meter) -> None:
        self._ranks = ranks
        self._device = device
        self._landing = landing
        self._meter = meter
        self._gathers = Transfers(device)  # It holds the host buffers that weights are being copied from.
        self._reductions = Transfers(device)  # It holds the last whole gradients.
        self._reading_others = False

    def gather(self, shard: Shard, flat: Tensor, allocated: Event, vote: Vote) -> Event:
        weights = shard.weights
        stream = self._gathers.stream
        resting = weights.resting.read(read_ahead=True)
        stream.run(allocated.wait)
        try:
            if weights.shared is not None:
                vote()  # The other ranks' ranges are read too, and each rank votes only after its update.
                self._reading_others = True
                self._upload(shard, weights.shared.values, flat)
            else:
                self._upload(shard, resting, self._ranks.own_shard(flat))
                if self._ranks.shard_size > 1:
                    vote()
                    with self._ranks.sequencer.past_the_vote("gather weights"):
                        stream.run(partial(self._ranks.all_gather, flat))
        except BaseException:
            stream.record_event().wait()  # `flat` is about to be dropped.
            raise
        return stream.record_event()

    def _upload(self, shard: Shard, source: Tensor, target: Tensor) -> None:
        stream = self._gathers.stream
        resting = shard.weights.resting
        self._meter.traffic["to_device"] += target.nbytes * (resting.tier != "device")
        # Only pinned memory in the compute dtype can be copied without stopping the host.
        if resting.tier == "device" or (resting.tier == "cpu" and source.dtype == target.dtype):
            stream.copy(target, source)
            resting.read_until(stream.record_event(), reader=stream)
        else:
            self._gathers.let_go(keep=1)
            staged = self._device.host_pool.empty(len(target), target.dtype).copy_(source)
            stream.copy(target, staged)
            self._gathers.hold([staged], on_host=True)

    def reduce(self, shard: Shard, gradients: GradBucket, vote: VoteOnGradients) -> None:
        layout = shard.layout
        place = shard.landing_place()
        self._landing.prepare(shard, place)
        with self._device.counting(gradients.nbytes_checked_in):
            self.finish_reductions()  # The last one has had a unit's backward to finish, and this one needs its room.
            flat = self._device.empty(layout.size, layout.compute_dtype)
            gradients.pack(range(layout.size), flat, 1 / layout.shards)  # Dividing first keeps fp16 in range.
        used = vote()
        stream = self._reductions.stream
        self.finish_reductions()  # Waiting for its turn, this rank may have served another.
        stream.wait_for_compute()
        try:
            with self._ranks.sequencer.past_the_vote("reduce gradients"):
                stream.run(partial(self._ranks.reduce_scatter, flat))
            self._landing.land(shard, place, used, self._ranks.own_shard(flat), stream)
        finally:
            self._reductions.hold([flat])

    def finish_gathers(self) -> None:
        # Staged buffers go back to the pool with this object, and the pool may outlive it. So none is kept.
        if self._reading_others:
            self._gathers.stream.record_event().synchronize()
            self._reading_others = False
        self._gathers.let_go()

    def finish_reductions(self) -> None:
        if self._reductions:
            with self._meter.waiting("copy"):
                self._reductions.let_go()

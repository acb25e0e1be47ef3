"""What one rank holds, kept up to date as buckets change tiers, so that trying a move needs no recount."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from shardoffload.plan import costs
from shardoffload.plan.costs import BucketTiers, Bytes, Machine
from shardoffload.plan.layout import BucketLayout, Layout
from shardoffload.plan.placement import Tier


class Ledger:
    """The tiers of all buckets, and the bytes that they add up to: state, and the peak of the passing buffers."""

    def __init__(self, layout: Layout, tiers: Sequence[BucketTiers], machine: Machine) -> None:
        self.layout, self.tiers, self.machine = layout, list(tiers), machine
        self.buffers = (_AcceleratorBuffers if machine.accelerator else _CpuBuffers)(layout, machine)
        self._state: Bytes = Counter()
        for bucket in layout.buckets:
            self._count(bucket, +1)

    def move(self, bucket: BucketLayout, placed: BucketTiers) -> None:
        self._count(bucket, -1)
        self.tiers[bucket.index] = placed
        self._count(bucket, +1)

    def held(self) -> Bytes:
        """Everything but the disk's window."""
        return self._state + self.buffers.held()

    def total(self, tier: Tier) -> int:
        return costs.total(self.held(), tier)

    def _count(self, bucket: BucketLayout, sign: int) -> None:
        placed = self.tiers[bucket.index]
        for key, nbytes in costs.state_bytes(bucket, placed, self.machine).items():
            self._state[key] += sign * nbytes
        self.buffers.count(bucket, placed, sign)


class _CpuBuffers:
    """A CPU gathers two units at a time into its pool, beside the weights that stay."""

    streaming_buffer = 0
    passing = 0

    def __init__(self, layout: Layout, machine: Machine) -> None:
        self._machine, self._mailboxes = machine, costs.all_mailbox_bytes(layout)
        self._staying, self._by_units = 0, _Sizes()

    def count(self, bucket: BucketLayout, placed: BucketTiers, sign: int) -> None:
        gathered = sign * costs.gathered_bytes(bucket, placed, self._machine)
        if bucket.tied or placed.keep_gathered:
            self._staying += gathered
        else:
            self._by_units[bucket.units] += gathered

    @property
    def pool(self) -> int:
        return self._staying + self._by_units.largest(2)

    def held(self) -> Bytes:
        return Counter({("cpu", "buffers"): self.pool + self._mailboxes})


class _AcceleratorBuffers:
    """Those on the device, and the host's pool, which stages two copies each way and the cores' tiles."""

    def __init__(self, layout: Layout, machine: Machine) -> None:
        self._machine = machine
        self._passes = _Passes(layout, machine)
        self._core_tile = costs.core_tile(layout, machine)
        self._coming = _Sizes()
        self._going = _Sizes()
        self._streamed = _Sizes()
        self._staged_tiles = _Sizes()
        self._tiles_to_stage = 0
        self._widened: dict[Tier, _Sizes] = defaultdict(_Sizes)  # A gradient is held twice while it is widened.

    def count(self, bucket: BucketLayout, placed: BucketTiers, sign: int) -> None:
        machine = self._machine
        shard = sign * costs.shard_bytes(bucket)
        self._passes.count(bucket, placed, sign)
        if placed.params == "disk" or (placed.params == "cpu" and costs.resting_dtype(bucket) != bucket.compute_dtype):
            self._coming[bucket.index] += shard * bucket.shards if placed.shared(bucket, machine) else shard
        if not bucket.trainable:
            return
        if placed.grads == "disk" or (placed.grads == "cpu" and machine.accumulates):
            self._going[bucket.index] += shard
        if not placed.on_device and (machine.streams_updates or placed.optimizer == "device"):
            self._streamed[bucket.index] += sign * costs.streaming_buffer(bucket, machine)
        if placed.optimizer != "device" and machine.cores_update and "device" in (placed.params, placed.grads):
            self._count_staged_tiles(bucket, placed, sign)
        if costs.gradient_dtype(bucket, machine) != bucket.compute_dtype:
            self._widened[placed.grads][bucket.index] += shard

    def _count_staged_tiles(self, bucket: BucketLayout, placed: BucketTiers, sign: int) -> None:
        """A thread brings a tile of the gradient down, and fills one tile of weights while another goes up."""
        gradient = costs.gradient_dtype(bucket, self._machine).itemsize * (placed.grads == "device")
        weights = 2 * bucket.compute_dtype.itemsize * (placed.params == "device")
        tile = min(self._core_tile, bucket.shard_size) if placed.optimizer == "cpu" else costs.DISK_STRETCH
        self._staged_tiles[bucket.index] += sign * min(tile, bucket.shard_size) * (gradient + weights)
        self._tiles_to_stage += sign * -(-bucket.shard_size // tile)

    @property
    def pool(self) -> int:
        threads = min(self._machine.rates.threads, self._tiles_to_stage)
        return self._coming.largest(2) + self._going.largest(2) + threads * self._staged_tiles.largest()

    @property
    def streaming_buffer(self) -> int:
        return self._streamed.largest()

    def held(self) -> Bytes:
        held: Bytes = Counter({(tier, "buffers"): sizes.largest() for tier, sizes in self._widened.items()})
        held["cpu", "buffers"] += self.pool
        held["device", "buffers"] += self._passes.peak() + costs.STREAMING_STREAMS * self.streaming_buffer
        return held

    @property
    def passing(self) -> int:
        """The bytes on the device that come and go with each unit, as activations do."""
        return self._passes.peak() - self._passes.kept


class _Passes:
    """Whole weights and gradients on the device, over a forward and a backward that stop at each unit in order."""

    def __init__(self, layout: Layout, machine: Machine) -> None:
        self._machine = machine
        self._stops = {units: at for at, units in enumerate(dict.fromkeys(each.units for each in layout.buckets))}
        self.kept = 0
        self._tied = 0
        # Autograd holds a tied weight's gradient from its last use to its first.
        self._tied_gradients = sum(costs.whole_bytes(each) for each in layout.buckets if each.tied and each.trainable)
        self._tied_stops = {self._stops[each.units] for each in layout.buckets if each.tied}
        # By stop: its own bytes.
        self._weights = Counter[int]()
        self._weights_again = Counter[int]()
        self._gradients = Counter[int]()
        # By stop: all that are there while it computes.
        self._in_forward = _Sizes()
        self._in_backward = _Sizes()

    def count(self, bucket: BucketLayout, placed: BucketTiers, sign: int) -> None:
        stop = self._stops[bucket.units]
        gathered = sign * costs.gathered_bytes(bucket, placed, self._machine)
        if bucket.trainable:
            self._gradients[stop] += sign * costs.whole_bytes(bucket)
        if placed.keep_gathered:
            self.kept += gathered
        elif bucket.tied:
            self._tied += gathered
        else:
            self._weights[stop] += gathered
            self._weights_again[stop] += gathered * bucket.read_in_backward
        for near in (stop - 1, stop, stop + 1):
            self._add_up(near)

    def peak(self) -> int:
        in_forward = self._tied + self._in_forward.largest()
        in_backward = self._tied_gradients + self._in_backward.largest()
        return self.kept + max(in_forward, in_backward)

    def _add_up(self, stop: int) -> None:
        """A unit computes beside the prefetched weights of its neighbour."""
        self._in_forward[stop] = self._weights[stop] + self._weights[stop + 1]
        again = self._weights_again
        # A unit that reads no weights in backward leaves the last one's where they are.
        neighbour = stop - 1 if again[stop] else stop + 1
        self._in_backward[stop] = again[stop] + again[neighbour] + self._gradients_at(stop)

    def _gradients_at(self, stop: int) -> int:
        """Autograd makes the unit's gradients while the last unit's leave. Then they are packed into one buffer."""
        own = self._gradients[stop]
        leaving = self._gradients[stop + 1]
        if stop in self._tied_stops:  # Adding this use's gradient to the one that was held makes a third.
            return 2 * own + leaving
        return own + max(own, leaving)


class _Sizes:
    """Sizes by key, zero at first, and also kept in order."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, int] = {}
        self._ascending: list[int] = []

    def __getitem__(self, key: Hashable) -> int:
        return self._by_key.get(key, 0)

    def __setitem__(self, key: Hashable, size: int) -> None:
        if key in self._by_key:
            del self._ascending[bisect_left(self._ascending, self._by_key[key])]
        self._by_key[key] = size
        insort(self._ascending, size)

    def largest(self, count: int = 1) -> int:
        """Their sum, if several."""
        return sum(self._ascending[-count:])

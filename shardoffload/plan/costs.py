"""What a bucket costs on given tiers, in bytes held and bytes moved."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_high

import torch

from shardoffload.plan.layout import ALIGNMENT, BucketLayout, Layout, master_dtype
from shardoffload.plan.placement import Kind, Tier
from shardoffload.plan.rates import Rates

MAILBOX_BYTES = 2**22  # what CPU ranks exchange at a time: small enough to stay in cache
DISK_STRETCH = 2**21  # elements of a shard on disk that are updated at a time
TILE_ELEMENTS = 2**22  # of each tensor, that an update sends through the device at a time
STREAMING_STREAMS = 3  # one tile goes up, one is computed, and one comes down
_STREAMED_BYTES_PER_ELEMENT = 16  # a gradient and weights in 16 bits, and a master and two moments in 32

Bytes = Counter[tuple[Tier, Kind]]


@dataclass(frozen=True)
class Machine:
    """What the planner needs to know about one rank."""

    accelerator: bool
    host_memory: int  # this rank's share
    device_capacity: int | None = None
    shared_memory: bool = False  # whether the ranks of a shard group can map each other's memory
    replicated: bool = False  # whether there are several shard groups
    peer_access: bool = True  # whether their GPUs have a direct link
    ranks_per_host: int = 1
    rates: Rates = Rates()  # noqa: RUF009 (it is frozen)
    tile_elements: int = TILE_ELEMENTS
    can_stream: bool = True  # whether copies run beside the host, as they do from pinned memory
    accumulates: bool = False  # whether a step has several micro-batches
    # Which processors do the arithmetic on state that rests on the host. The planner sets them.
    streams_updates: bool = False
    cores_update: bool = True
    # Shared memory is mapped once, at wrapping. From then on, these are the buckets whose weights are in it.
    shared_buckets: frozenset[int] | None = None


@dataclass(frozen=True)
class BucketTiers:
    """Where each kind of one bucket's state rests."""

    params: Tier
    grads: Tier
    optimizer: Tier  # and the masters
    keep_gathered: bool = False  # between forward and backward

    @property
    def on_device(self) -> bool:
        return self.params == self.grads == self.optimizer == "device"

    def needs_master(self, bucket: BucketLayout) -> bool:
        """Whether training needs a copy of the weights besides the one that is gathered."""
        apart = (self.params == "device") != (self.optimizer == "device")
        return apart or bucket.compute_dtype != master_dtype(bucket.dtype)

    def shared(self, bucket: BucketLayout, machine: Machine) -> bool:
        """Whether the ranks map one whole copy of the weights, and so gather nothing."""
        if machine.shared_buckets is not None:
            return bucket.index in machine.shared_buckets
        return machine.shared_memory and self.params == "cpu" and not (machine.accelerator and machine.peer_access)

    def in_place(self, bucket: BucketLayout, machine: Machine) -> bool:
        """Whether compute reads the weights where they rest."""
        # A forward may write its weights. Replicas that wrote their only copies differently could not undo it.
        whole = (bucket.shards == 1 and not machine.replicated) or self.shared(bucket, machine)
        at_hand = self.params == ("device" if machine.accelerator else "cpu")
        as_computed = resting_dtype(bucket) == bucket.compute_dtype and not bucket.has_other_memory_formats
        return whole and at_hand and as_computed


def total(nbytes: Bytes, tier: Tier) -> int:
    return sum(count for (where, _), count in nbytes.items() if where == tier)


def resting_dtype(bucket: BucketLayout) -> torch.dtype:
    """Frozen weights have no master, so they rest as they came and are cast on their way in."""
    return bucket.compute_dtype if bucket.trainable else bucket.dtype


def gradient_dtype(bucket: BucketLayout, machine: Machine) -> torch.dtype:
    """Gradients leave an accelerator in the compute dtype, and are widened only to add up micro-batches."""
    return bucket.compute_dtype if machine.accelerator and not machine.accumulates else master_dtype(bucket.dtype)


# Memory


def state_bytes(bucket: BucketLayout, placed: BucketTiers, machine: Machine) -> Bytes:
    held: Bytes = Counter({(placed.params, "params"): bucket.shard_size * resting_dtype(bucket).itemsize})
    if bucket.trainable:
        wide = bucket.shard_size * master_dtype(bucket.dtype).itemsize
        held[placed.optimizer, "masters"] = wide if placed.needs_master(bucket) else 0
        held[placed.grads, "grads"] = bucket.shard_size * gradient_dtype(bucket, machine).itemsize
        held[placed.optimizer, "optimizer"] = 2 * wide
    return held


def shard_bytes(bucket: BucketLayout) -> int:
    return bucket.shard_size * bucket.compute_dtype.itemsize


def whole_bytes(bucket: BucketLayout) -> int:
    return bucket.size * bucket.compute_dtype.itemsize


def gathered_bytes(bucket: BucketLayout, placed: BucketTiers, machine: Machine) -> int:
    return 0 if placed.in_place(bucket, machine) else whole_bytes(bucket)


def core_tile(layout: Layout, machine: Machine) -> int:
    """The elements that one of the host's threads updates at a time."""
    return max(min(machine.tile_elements // 2, max(bucket.shard_size for bucket in layout.buckets)), 1)


def streaming_buffer(bucket: BucketLayout, machine: Machine) -> int:
    """The bytes that each of the streams needs for this bucket's tiles."""
    return _STREAMED_BYTES_PER_ELEMENT * max(min(machine.tile_elements, bucket.shard_size), 2 * ALIGNMENT)


def disk_window(layout: Layout, machine: Machine) -> int:
    """Room for a usual slab or a stretch of an update to be used, another read ahead, and another written behind."""
    on_disk, machine = BucketTiers("disk", "disk", "disk"), replace(machine, accumulates=True)
    slabs, stretches = [], []
    for bucket in layout.buckets:
        state = state_bytes(bucket, on_disk, machine)
        slabs.append(max(state["disk", "params"], state["disk", "grads"]))
        stretches.append(state.total() * min(DISK_STRETCH, bucket.shard_size) // bucket.shard_size)
    return max(3 * max(slabs) // 2, 3 * median_high(slabs), 3 * median_high(stretches), max(stretches))


def mailbox_bytes(layout: Layout) -> int:
    return min(MAILBOX_BYTES, max(map(shard_bytes, layout.buckets)))


def all_mailbox_bytes(layout: Layout) -> int:
    """A rank has two boxes for each of its peers."""
    return 2 * (layout.buckets[0].shards - 1) * mailbox_bytes(layout)


# Traffic


def gathers(layout: Layout, bucket: BucketLayout, placed: BucketTiers, machine: Machine) -> int:
    """How often one forward and backward bring the bucket's weights."""
    stays = placed.keep_gathered or bucket.tied or layout.last_unit in bucket.units
    return 0 if placed.in_place(bucket, machine) else 1 + (bucket.read_in_backward and not stays)


def pass_traffic(layout: Layout, bucket: BucketLayout, placed: BucketTiers, machine: Machine) -> Counter[str]:
    """The bytes that one forward and backward move for the bucket, if its gradient needs no widening."""
    times = gathers(layout, bucket, placed, machine)
    moved = Counter({route: times * nbytes for route, nbytes in gather_traffic(bucket, placed, machine).items()})
    if bucket.trainable:
        moved["sent"] += shard_bytes(bucket) * (bucket.shards - 1)
        moved["to_host"] += shard_bytes(bucket) * (machine.accelerator and placed.grads != "device")
    return moved


def gather_traffic(bucket: BucketLayout, placed: BucketTiers, machine: Machine) -> dict[str, int]:
    shard = shard_bytes(bucket)
    uploads = machine.accelerator and placed.params != "device"
    if placed.shared(bucket, machine):
        return {"to_device": uploads * shard * bucket.shards}
    return {"to_device": uploads * shard, "sent": shard * (bucket.shards - 1)}


def traffic(layout: Layout, tiers: Sequence[BucketTiers], machine: Machine) -> dict[str, int]:
    """The bytes of one forward and backward."""
    moved: Counter[str] = Counter()
    for bucket, placed in zip(layout.buckets, tiers, strict=True):
        moved.update(pass_traffic(layout, bucket, placed, machine))
    return {route: moved[route] for route in ("sent", "to_device", "to_host")}

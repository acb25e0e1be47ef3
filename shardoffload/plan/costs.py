"""What a bucket costs on given tiers, in bytes held and bytes moved."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_high

import torch

from shardoffload.plan.layout import BucketLayout, Layout, master_dtype
from shardoffload.plan.placement import Kind, Tier

MAILBOX_BYTES = 2**22  # what CPU ranks exchange at a time: small enough to stay in cache
DISK_STRETCH = 2**21  # elements of a shard on disk that are updated at a time
RELAY_TILE_BYTES = 2**23  # of each tensor in an update that passes through the device
RELAY_STREAMS, RELAY_TENSORS = 2, 6  # a gradient, a master, up to three moments, and the recast weights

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
    threads: int = 1
    link_bandwidth: float = 0  # bytes per second between host and device, if known
    accumulates: bool = False  # whether a step has several micro-batches
    streams_updates: bool = False  # whether the device does the arithmetic on state that rests on the host


@dataclass(frozen=True)
class BucketTiers:
    params: Tier
    grads: Tier
    optimizer: Tier  # and the masters
    keep_gathered: bool = False  # between forward and backward

    @property
    def off_device(self) -> bool:
        return "device" not in (self.params, self.grads, self.optimizer)

    def needs_master(self, bucket: BucketLayout) -> bool:
        """Whether training needs a copy of the weights besides the one that is gathered."""
        apart = (self.params == "device") != (self.optimizer == "device")
        return apart or bucket.compute_dtype != master_dtype(bucket.dtype)

    def shared(self, machine: Machine) -> bool:
        """Whether the ranks map one whole copy of the weights, and so gather nothing."""
        return machine.shared_memory and self.params == "cpu" and not (machine.accelerator and machine.peer_access)

    def in_place(self, bucket: BucketLayout, machine: Machine) -> bool:
        """Whether compute reads the weights where they rest."""
        # A forward may write its weights. Replicas that wrote their only copies differently could not undo it.
        whole = (bucket.shards == 1 and not machine.replicated) or self.shared(machine)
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


def traffic(layout: Layout, tiers: Sequence[BucketTiers], machine: Machine) -> dict[str, int]:
    """The bytes of one forward and backward."""
    moved = dict.fromkeys(("sent", "to_device", "to_host"), 0)
    for bucket, placed in zip(layout.buckets, tiers, strict=True):
        shard, times = shard_bytes(bucket), gathers(layout, bucket, placed, machine)
        moved["sent"] += (times * (not placed.shared(machine)) + bucket.trainable) * shard * (bucket.shards - 1)
        if machine.accelerator and placed.params != "device":
            moved["to_device"] += times * shard * (bucket.shards if placed.shared(machine) else 1)
        if machine.accelerator and placed.grads != "device":
            moved["to_host"] += bucket.trainable * shard
    return moved

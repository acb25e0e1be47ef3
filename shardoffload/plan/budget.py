"""Decides the tier of every shard, and says what that costs in memory and traffic."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import cast

import torch
from humanfriendly import format_size

from shardoffload.errors import MemoryBudgetError
from shardoffload.plan.layout import BucketLayout, Layout, master_dtype
from shardoffload.plan.placement import Kind, Placement, Tier

ACTIVATION_SHARE = 0.3  # of `device_memory`, when the activations' size is unknown
DISK_WINDOW_SHARE = 0.25  # of a rank's host memory, through which its disk shards stream
MAILBOX_BYTES = 2**22  # what CPU ranks exchange at a time: small enough to stay in cache

Bytes = Counter[tuple[Tier, Kind]]


@dataclass(frozen=True)
class Machine:
    """What the planner needs to know about one rank."""

    accelerator: bool
    host_memory: int  # this rank's share
    device_capacity: int | None = None
    shared_memory: bool = False  # whether the ranks of a shard group can map each other's memory
    peer_access: bool = True  # whether their GPUs have a direct link
    activations: int | None = None


@dataclass(frozen=True)
class BucketTiers:
    params: Tier
    grads: Tier
    optimizer: Tier  # and the masters
    keep_gathered: bool = False  # between forward and backward

    def needs_master(self, bucket: BucketLayout) -> bool:
        """Whether training needs a copy of the weights besides the one that is gathered."""
        apart = (self.params == "device") != (self.optimizer == "device")
        return apart or bucket.compute_dtype != master_dtype(bucket.dtype)

    def shared(self, machine: Machine) -> bool:
        """Whether the ranks map one whole copy of the weights, and so gather nothing."""
        return machine.shared_memory and self.params == "cpu" and not (machine.accelerator and machine.peer_access)

    def in_place(self, bucket: BucketLayout, machine: Machine) -> bool:
        """Whether compute reads the weights where they rest."""
        whole = bucket.shards == 1 or self.shared(machine)
        at_hand = self.params == ("device" if machine.accelerator else "cpu")
        return whole and at_hand and resting_dtype(bucket) == bucket.compute_dtype


@dataclass(frozen=True)
class MemoryPlan:
    machine: Machine
    tiers: tuple[BucketTiers, ...]
    planned: Bytes
    limits: dict[Tier, int]
    disk_window: int
    traffic: dict[str, int]  # per rank, for one forward and backward


def resting_dtype(bucket: BucketLayout) -> torch.dtype:
    """Frozen weights have no master, so they rest as they came and are cast on their way in."""
    return bucket.compute_dtype if bucket.trainable else bucket.dtype


def landing_dtype(bucket: BucketLayout, machine: Machine) -> torch.dtype:
    """Gradients leave an accelerator in the compute dtype, and are widened only to add up micro-batches."""
    return bucket.compute_dtype if machine.accelerator else master_dtype(bucket.dtype)


def plan_memory(layout: Layout, placement: Placement, machine: Machine) -> MemoryPlan:
    """Places every bucket, or raises `MemoryBudgetError` with what would fit."""
    asked = [placement.params, placement.grads, placement.optimizer]
    if not machine.accelerator:
        asked = ["cpu" if tier == "device" else tier for tier in asked]
    tiers = [BucketTiers(*asked)] * len(layout.buckets)  # type: ignore[arg-type]

    limits: dict[Tier, int] = {"cpu": machine.host_memory}
    if machine.accelerator and placement.device_memory:
        budget = cast(int, placement.device_memory)
        limits["device"] = budget - (machine.activations or int(budget * ACTIVATION_SHARE))
        _promote(layout, tiers, machine, limits["device"])
    elif machine.device_capacity:
        limits["device"] = machine.device_capacity - (machine.activations or 0)

    window = int(machine.host_memory * DISK_WINDOW_SHARE)
    if placement.disk_path is not None:
        _spill(layout, tiers, machine, window)
    planned = _all_bytes(layout, tiers, machine)
    window = min(window, _total(planned, "disk"))
    planned["cpu", "buffers"] += window
    for tier, limit in limits.items():
        if _total(planned, tier) > limit:
            raise MemoryBudgetError(_does_not_fit(tier, _total(planned, tier), limit))
    return MemoryPlan(machine, tuple(tiers), +planned, limits, window, _traffic(layout, tiers, machine))


def _promote(layout: Layout, tiers: list[BucketTiers], machine: Machine, limit: int) -> None:
    """Fills the device, first with whole buckets' state, then with weights kept for backward."""
    on_device = BucketTiers("device", "device", "device")
    room = limit - _total(_all_bytes(layout, tiers, machine), "device")
    # The first buckets' updates have the least time to hide in, so they move first.
    for bucket in layout.buckets:
        before, after = (_state_bytes(bucket, each, machine) for each in (tiers[bucket.index], on_device))
        cost = _total(after, "device") - _total(before, "device")
        if cost <= room:
            tiers[bucket.index] = on_device
            room -= cost
    for bucket in reversed(layout.buckets):
        if not tiers[bucket.index].in_place(bucket, machine) and _whole_bytes(bucket) <= room:
            tiers[bucket.index] = replace(tiers[bucket.index], keep_gathered=True)
            room -= _whole_bytes(bucket)


def _spill(layout: Layout, tiers: list[BucketTiers], machine: Machine, window: int) -> None:
    """Moves state to disk until the rest fits, starting with what is touched least often."""
    for field in ("optimizer", "grads", "params"):
        planned = _all_bytes(layout, tiers, machine)
        if _total(planned, "cpu") + min(window, _total(planned, "disk")) <= machine.host_memory:
            return
        excess = _total(planned, "cpu") + window - machine.host_memory
        if field == "params":  # Weights from disk need buffers to be gathered in.
            excess += _gather_bytes(layout, list(layout.buckets))
        for bucket in reversed(layout.buckets):
            before = tiers[bucket.index]
            if excess > 0 and getattr(before, field) == "cpu":
                tiers[bucket.index] = after = replace(before, **{field: "disk"})  # type: ignore[arg-type]
                excess -= _total(_state_bytes(bucket, before, machine) - _state_bytes(bucket, after, machine), "cpu")


def _state_bytes(bucket: BucketLayout, tiers: BucketTiers, machine: Machine) -> Bytes:
    held: Bytes = Counter({(tiers.params, "params"): bucket.shard_size * resting_dtype(bucket).itemsize})
    if bucket.trainable:
        wide = bucket.shard_size * master_dtype(bucket.dtype).itemsize
        held[tiers.optimizer, "masters"] = wide if tiers.needs_master(bucket) else 0
        held[tiers.grads, "grads"] = bucket.shard_size * landing_dtype(bucket, machine).itemsize
        held[tiers.optimizer, "optimizer"] = 2 * wide
    return held


def _all_bytes(layout: Layout, tiers: list[BucketTiers], machine: Machine) -> Bytes:
    planned: Bytes = Counter()
    for bucket in layout.buckets:
        planned.update(_state_bytes(bucket, tiers[bucket.index], machine))
    gathered = [bucket for bucket in layout.buckets if not tiers[bucket.index].in_place(bucket, machine)]
    buffers = _gather_bytes(layout, [bucket for bucket in gathered if not tiers[bucket.index].keep_gathered])
    buffers += sum(_whole_bytes(bucket) for bucket in gathered if tiers[bucket.index].keep_gathered)
    trainable = [bucket for bucket in layout.buckets if bucket.trainable]
    if machine.accelerator:  # One flat gradient is on its way out while the next is packed.
        planned["device", "buffers"] = buffers + sum(sorted(map(_whole_bytes, trainable))[-2:])
    else:
        shards = max((bucket.shards for bucket in trainable), default=1)
        planned["cpu", "buffers"] = buffers + 2 * (shards - 1) * mailbox_bytes(layout)
    return planned


def mailbox_bytes(layout: Layout) -> int:
    return min(MAILBOX_BYTES, max(bucket.shard_size * bucket.compute_dtype.itemsize for bucket in layout.buckets))


def _gather_bytes(layout: Layout, gathered: list[BucketLayout]) -> int:
    """Tied weights stay for the whole pass, beside the unit that computes and the one that is prefetched."""
    by_units: Counter[tuple[str, ...]] = Counter()
    for bucket in gathered:
        by_units[() if bucket.tied else bucket.units] += _whole_bytes(bucket)
    return by_units.pop((), 0) + sum(sorted(by_units.values())[-2:])


def _traffic(layout: Layout, tiers: list[BucketTiers], machine: Machine) -> dict[str, int]:
    traffic = dict.fromkeys(("sent", "to_device", "to_host"), 0)
    last_units = layout.buckets[-1].units  # Their weights stay from forward into backward.
    for bucket, tier in zip(layout.buckets, tiers, strict=True):
        shard = bucket.shard_size * bucket.compute_dtype.itemsize
        stays = tier.keep_gathered or bucket.tied or bucket.units == last_units
        gathers = 0 if tier.in_place(bucket, machine) else 1 + (bucket.read_in_backward and not stays)
        traffic["sent"] += (gathers * (not tier.shared(machine)) + bucket.trainable) * shard * (bucket.shards - 1)
        if machine.accelerator and tier.params != "device":
            traffic["to_device"] += gathers * shard * (bucket.shards if tier.shared(machine) else 1)
        if machine.accelerator and tier.grads != "device":
            traffic["to_host"] += bucket.trainable * shard
    return traffic


def _whole_bytes(bucket: BucketLayout) -> int:
    return bucket.size * bucket.compute_dtype.itemsize


def _total(planned: Bytes, tier: Tier) -> int:
    return sum(count for (where, _), count in planned.items() if where == tier)


def _does_not_fit(tier: Tier, needed: int, limit: int) -> str:
    remedies = {
        "cpu": "Give Placement a disk_path to spill to or a larger host_memory, use more hosts, or train adapters.",
        "device": "Keep params, grads and optimizer on 'cpu', raise device_memory, or choose smaller "
        "no_split_module_classes.",
    }
    return (
        f"Each rank needs {format_size(needed, binary=True)} of {tier} memory besides activations, "
        f"and has {format_size(max(limit, 0), binary=True)}. {remedies[tier]}"
    )

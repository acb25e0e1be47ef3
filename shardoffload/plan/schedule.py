"""The order of a step's work beside an accelerator, as pure functions. The engine follows it and the planner prices it.

    compute   │ forward ▸▸▸▸▸▸▸▸▸▸▸▸▸▸▸▸▸▸▸ │ backward ◂◂◂◂◂◂◂◂◂◂◂◂◂◂◂◂◂◂◂◂◂◂◂◂◂◂ │ norm
    link      │ weights up, streamed tiles  │ weights up, gradients down          │
    cores     │ update, in forward order ▸▸ │ deferred commits, backward order ◂◂ │
              ▲ step()

Note [Deferred commits]
Forward waits only for the new 16-bit weights. So an update can be split: an urgent pass computes them and stores
nothing else, and a commit computes the same values again to store the master and the moments. That is half as much work
again, but the commit runs while the cores would be idle. It must end before backward overwrites the bucket's gradient.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from shardoffload.plan import loads
from shardoffload.plan.costs import BucketTiers, Machine
from shardoffload.plan.layout import BucketLayout, Layout
from shardoffload.plan.loads import Load, UpdatePart

_FILLED_SHARE = 0.9  # of a backward, so that a commit that is a little late stops nothing
_TILES_WORTH_SCHEDULING = 32  # With fewer, starting threads and streams costs what it would save.
_STREAMED_SHARES = (0, 0.25, 0.5, 0.75, 1)


class Update(NamedTuple):
    bucket: int
    part: UpdatePart


def is_large(layout: Layout, machine: Machine) -> bool:
    """Whether the update is long enough to be worth streaming or deferring."""
    trainable = sum(bucket.shard_size for bucket in layout.buckets if bucket.trainable)
    return machine.accelerator and trainable >= _TILES_WORTH_SCHEDULING * machine.tile_elements


def order_of_updates(buckets: Sequence[int], deferred: frozenset[int]) -> list[Update]:
    """Each is due when the next pass comes to its bucket."""
    ascending = sorted(buckets)
    urgent = [Update(each, UpdatePart.URGENT if each in deferred else UpdatePart.WHOLE) for each in ascending]
    return urgent + [Update(each, UpdatePart.COMMIT) for each in reversed(ascending) if each in deferred]


def deferred_buckets(
    layout: Layout, tiers: Sequence[BucketTiers], machine: Machine, backward_seconds: float, core_bandwidth: float
) -> frozenset[int]:
    """Those whose commits can end before a backward of this length comes to overwrite their gradients."""
    if not (is_large(layout, machine) and machine.cores_update):
        return frozenset()
    idle_seconds = backward_seconds * _FILLED_SHARE
    if machine.accumulates:  # Widening the gradients keeps the host's memory busy for part of the time.
        own_load = backward_load(layout, tiers, machine, adding=False)
        idle_seconds -= loads.seconds_by_resource(own_load, machine.rates)["the host's cores and memory"]
    work = [bucket.size * bucket.read_in_backward for bucket in layout.buckets]
    seconds_per_element = idle_seconds / max(sum(work), 1)
    # A tied weight, such as a head's, is computed with first, although its gradient is complete last.
    elapsed = seconds_per_element * sum(work[bucket.index] for bucket in layout.buckets if bucket.tied)
    committing = 0.0
    deferred = set()
    for bucket in reversed(layout.buckets):
        elapsed += seconds_per_element * work[bucket.index] * (not bucket.tied)
        placed = tiers[bucket.index]
        if _can_defer(bucket, placed):
            commit = loads.update(bucket, placed, machine, UpdatePart.COMMIT, on_device=False)
            if committing + commit["cores"] / core_bandwidth <= elapsed:
                committing += commit["cores"] / core_bandwidth
                deferred.add(bucket.index)
    return frozenset(deferred)


def streamed_gradients(layout: Layout, tiers: Sequence[BucketTiers], machine: Machine) -> frozenset[int]:
    """The buckets whose micro-batches add up on the device. The cores add the others', so both are at work."""
    on_host = [each.index for each in layout.buckets if each.trainable and tiers[each.index].grads == "cpu"]
    if not machine.streams_updates or not machine.cores_update:
        return frozenset(on_host if machine.streams_updates else ())

    machine = replace(machine, accumulates=True)

    def evenly_spread(share: float) -> frozenset[int]:
        # The first bucket's gradient lands last, with nothing to hide behind, and the device's way is the shorter.
        return frozenset(bucket for at, bucket in enumerate(on_host) if at * share % 1 < share)

    def seconds(streamed: frozenset[int]) -> float:
        load = _backward_load(layout, tiers, machine, adding=True, streamed=streamed)
        return max(loads.seconds_by_resource(load, machine.rates).values())

    return min(map(evenly_spread, reversed(_STREAMED_SHARES)), key=seconds)


def backward_load(layout: Layout, tiers: Sequence[BucketTiers], machine: Machine, adding: bool) -> Load:
    streamed = streamed_gradients(layout, tiers, machine) if machine.accumulates else frozenset()
    return _backward_load(layout, tiers, machine, adding, streamed)


def _backward_load(
    layout: Layout, tiers: Sequence[BucketTiers], machine: Machine, adding: bool, streamed: frozenset[int]
) -> Load:
    return loads.added(
        loads.backward(layout, bucket, placed, machine, adding, bucket.index in streamed)
        for bucket, placed in zip(layout.buckets, tiers, strict=True)
    )


def _can_defer(bucket: BucketLayout, placed: BucketTiers) -> bool:
    """Reading twice pays only from the host's memory, and needs a master that is not the weights themselves."""
    on_host = placed.optimizer == placed.grads == "cpu" and placed.params != "disk"
    return bucket.trainable and on_host and placed.needs_master(bucket)

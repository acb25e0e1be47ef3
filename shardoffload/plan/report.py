"""Bytes held and moved, as users see them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

from humanfriendly import format_size
from tabulate import tabulate

from shardoffload.plan import costs
from shardoffload.plan.budget import MemoryPlan
from shardoffload.plan.costs import BucketTiers
from shardoffload.plan.layout import Layout
from shardoffload.plan.placement import Kind, Tier


@dataclass(frozen=True)
class MemoryReport:
    """One rank's bytes by `(tier, kind)`. Gradients and optimizer state are held from their first use."""

    planned: Mapping[tuple[Tier, Kind], int]
    held: Mapping[tuple[Tier, Kind], int]

    def __str__(self) -> str:
        keys = [(tier, kind) for tier in get_args(Tier) for kind in get_args(Kind)]
        rows = [(*key, self.planned.get(key, 0), self.held.get(key, 0)) for key in keys]
        rows.append(("total", "", sum(self.planned.values()), sum(self.held.values())))
        return tabulate(
            [(tier, kind, *(format_size(n, binary=True) for n in sizes)) for tier, kind, *sizes in rows if any(sizes)],
            headers=("tier", "kind", "planned", "held"),
            colalign=("left", "left", "right", "right"),
        )


def step_traffic(layout: Layout, plan: MemoryPlan, replicas: int, micro_batches: int) -> Counter[str]:
    """One rank's bytes by route for a whole step: the passes, averaging the replicas, and an AdamW update."""
    moved = Counter({route: micro_batches * nbytes for route, nbytes in plan.traffic.items()})
    for bucket, placed in zip(layout.buckets, plan.tiers, strict=True):
        held = {kind: nbytes for (_, kind), nbytes in costs.state_bytes(bucket, placed, plan.machine).items()}
        if placed.params == "disk":
            moved["disk_read"] += micro_batches * costs.gathers(layout, bucket, placed, plan.machine) * held["params"]
        if not bucket.trainable:
            continue
        moved["between_replicas"] += 2 * held["grads"] * (replicas - 1) // replicas
        if placed.grads == "disk":  # Each micro-batch after the first adds to what is there.
            moved.update(disk_read=(micro_batches - 1) * held["grads"], disk_written=micro_batches * held["grads"])
        on_device = placed.optimizer == "device" or bool(plan.relay_tile and placed.off_device)
        moved.update(_update_traffic(held, placed, on_device))
    return +moved


def _update_traffic(held: Mapping[Kind, int], placed: BucketTiers, on_device: bool) -> Counter[str]:
    params, state = held["params"], held["masters"] + held["optimizer"]
    # Weights that have a master are only recast, but the disk reads what it is about to change.
    params_read = 0 if held["masters"] and placed.params != "disk" else params
    touched = [(placed.params, params_read, params), (placed.grads, held["grads"], 0), (placed.optimizer, state, state)]
    there, back = ("to_device", "to_host") if on_device else ("to_host", "to_device")
    moved: Counter[str] = Counter()
    for tier, read, written in touched:
        if tier == "disk":
            moved.update(disk_read=read, disk_written=written)
        if (tier == "device") != on_device:
            moved.update({there: read, back: written})
    return moved

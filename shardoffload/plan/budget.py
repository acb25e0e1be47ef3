"""Decides the tier of every shard, and refuses a job that cannot fit."""

from dataclasses import dataclass, replace
from typing import cast

from humanfriendly import format_size

from shardoffload.errors import MemoryBudgetError
from shardoffload.plan import costs
from shardoffload.plan.costs import BucketTiers, Bytes, Machine, total
from shardoffload.plan.layout import BucketLayout, Layout
from shardoffload.plan.ledger import Ledger
from shardoffload.plan.placement import Placement, Tier, size_text

ACTIVATION_SHARE = 0.3  # of `device_memory`, unless `activation_memory` says otherwise
# A core updates 1.2e9 parameters a second in place. This link, by its specification, carries as many each way.
LINK_BYTES_PER_SECOND_PER_CORE = 20e9


@dataclass(frozen=True)
class MemoryPlan:
    machine: Machine
    tiers: tuple[BucketTiers, ...]
    planned: Bytes
    limits: dict[Tier, int]
    pool: int  # of the host's planned buffers, those that are lent and taken back
    disk_window: int
    disk_space: int  # to reserve at the start
    relay_tile: int  # 0 unless updates pass through the device
    traffic: dict[str, int]  # per rank, for one forward and backward


def plan_memory(layout: Layout, placement: Placement, machine: Machine) -> MemoryPlan:
    """Places every bucket, or raises `MemoryBudgetError` with what would fit."""
    asked = [placement.params, placement.grads, placement.optimizer]
    if not machine.accelerator:
        asked = ["cpu" if tier == "device" else tier for tier in asked]
    tiers = [BucketTiers(*asked)] * len(layout.buckets)  # type: ignore[arg-type]
    machine = replace(machine, streams_updates=_streams_updates(placement, machine))
    limits, reserve = _limits(placement, machine)
    window = 0 if placement.disk_path is None else costs.disk_window(layout, machine)

    # Whether micro-batches will add up is known only once they do, so a budget is filled as if they will.
    foreseen = Ledger(layout, tiers, replace(machine, accumulates=True))
    if machine.accelerator and placement.device_memory:
        _promote(foreseen, limits["device"])
        _keep_gathered(foreseen, "device", limits["device"])
    if window:
        _spill(foreseen, limits["cpu"] - window)
    if not machine.accelerator and (budget := cast(int, placement.device_memory)):  # It is part of the host's memory.
        room = min(foreseen.total("cpu") - foreseen.buffers.pool + budget, machine.host_memory - window)
        _keep_gathered(foreseen, "cpu", room - (reserve or int(budget * ACTIVATION_SHARE)))

    ledger = Ledger(layout, foreseen.tiers, machine)
    planned = ledger.held()
    planned["cpu", "buffers"] += min(window, total(planned, "disk"))
    if (on_host := total(planned, "cpu")) > limits["cpu"]:
        raise _host_is_too_small(on_host, limits["cpu"], 0 if machine.accelerator else reserve, placement, machine)
    if "device" in limits and (on_device := total(planned, "device")) > limits["device"]:
        raise _device_is_too_small(on_device, limits["device"], reserve, placement)
    return MemoryPlan(
        machine=machine,
        tiers=tuple(ledger.tiers),
        planned=+planned,
        limits=limits,
        pool=ledger.buffers.pool,
        disk_window=window,
        disk_space=foreseen.total("disk"),
        relay_tile=ledger.buffers.relay_tile,
        traffic=costs.traffic(layout, ledger.tiers, machine),
    )


def _streams_updates(placement: Placement, machine: Machine) -> bool:
    """Decided from specifications and never from a timing, because the two ways round differently."""
    if placement.update != "auto":
        return machine.accelerator and placement.update == "device"
    return placement.disk_path is None and machine.threads * LINK_BYTES_PER_SECOND_PER_CORE < machine.link_bandwidth


def _limits(placement: Placement, machine: Machine) -> tuple[dict[Tier, int], int]:
    """What the library may hold on each tier, and what it leaves for activations."""
    reserve = cast(int, placement.activation_memory or 0)
    if not machine.accelerator:
        return {"cpu": machine.host_memory - reserve}, reserve
    limits: dict[Tier, int] = {"cpu": machine.host_memory}
    if sizes := [cast(int, size) for size in (placement.device_memory, machine.device_capacity) if size]:
        reserve = reserve or (int(min(sizes) * ACTIVATION_SHARE) if placement.device_memory else 0)
        limits["device"] = min(sizes) - reserve
    return limits, reserve


def _promote(ledger: Ledger, limit: int) -> None:
    for bucket in ledger.layout.buckets:  # The first buckets' updates have the least time to hide in.
        _move_if_it_fits(ledger, bucket, BucketTiers("device", "device", "device"), "device", limit)


def _keep_gathered(ledger: Ledger, tier: Tier, limit: int) -> None:
    """Fills the tier where compute runs with weights that backward would otherwise gather again."""
    for bucket in reversed(ledger.layout.buckets):
        placed = ledger.tiers[bucket.index]
        if costs.gathers(ledger.layout, bucket, placed, ledger.machine) > 1:
            _move_if_it_fits(ledger, bucket, replace(placed, keep_gathered=True), tier, limit)


def _move_if_it_fits(ledger: Ledger, bucket: BucketLayout, placed: BucketTiers, tier: Tier, limit: int) -> None:
    before = ledger.tiers[bucket.index]
    ledger.move(bucket, placed)
    if ledger.total(tier) > limit:
        ledger.move(bucket, before)


def _spill(ledger: Ledger, limit: int) -> None:
    """Moves state to disk until the rest fits, starting with what is touched least often."""
    for field in ("optimizer", "grads", "params"):
        for bucket in reversed(ledger.layout.buckets):
            placed = ledger.tiers[bucket.index]
            if getattr(placed, field) == "cpu" and (bucket.trainable or field == "params"):
                if ledger.total("cpu") <= limit:
                    return
                ledger.move(bucket, replace(placed, **{field: "disk"}))  # type: ignore[arg-type]


def _host_is_too_small(needed: int, limit: int, reserve: int, placement: Placement, machine: Machine) -> Exception:
    ranks, others = machine.ranks_per_host, []
    if machine.accelerator and not placement.device_memory:
        others.append("a device_memory, so that the GPU takes some")
    if placement.disk_path is None:
        others.append("a disk_path to spill to")
    others += ["training adapters", "more hosts"]
    return _refusal("host", needed * ranks, limit * ranks, "host_memory", (needed + reserve) * ranks, others)


def _device_is_too_small(needed: int, limit: int, reserve: int, placement: Placement) -> Exception:
    enough = needed + reserve if placement.activation_memory else int(needed / (1 - ACTIVATION_SHARE)) + 1
    others = ["a 16-bit compute_dtype", "smaller no_split_module_classes"]
    if "device" in (placement.params, placement.grads, placement.optimizer):
        others.insert(0, "keeping state on 'cpu'")
    return _refusal("GPU", needed, limit, "device_memory", enough, others)


def _refusal(place: str, needed: int, limit: int, budget: str, enough: int, other_cures: list[str]) -> Exception:
    return MemoryBudgetError(
        f"Each {place} needs {format_size(needed, binary=True)} besides activations, and has "
        f"{format_size(max(limit, 0), binary=True)}. The job would fit with {budget}={size_text(enough)!r} "
        f"on a {place} that has it. Or try {', or '.join(other_cures)}."
    )

"""Decides the tier of every shard, for the shortest predicted step, and refuses a job that cannot fit."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

import torch
from humanfriendly import format_size

from shardoffload.errors import MemoryBudgetError
from shardoffload.plan import costs, schedule
from shardoffload.plan.costs import BucketTiers, Bytes, Machine, total
from shardoffload.plan.layout import Layout
from shardoffload.plan.ledger import Ledger
from shardoffload.plan.placement import Kind, Placement, Tier, size_text
from shardoffload.plan.promotion import can_move, keep_gathered, promotions
from shardoffload.plan.timing import Workload, predict

ACTIVATION_SHARE = 0.3  # of `device_memory`, unless `activation_memory` says otherwise
_WORTH_SPLITTING = 1.01  # Predictions that differ by less are a tie, and the simpler placement wins it.


@dataclass(frozen=True)
class MemoryPlan:
    """Where one rank's share of a model rests, and what that holds and moves."""

    machine: Machine
    tiers: tuple[BucketTiers, ...]
    planned: Bytes
    limits: dict[Tier, int]
    promoted_kinds: frozenset[Kind]  # those that are on the device only because there was room
    pool: int  # of the host's planned buffers, those that are lent and taken back
    passing: int  # of the device's planned buffers, those that come and go with each unit
    disk_window: int
    disk_space: int  # to reserve at the start
    core_tile: int  # elements
    streams: bool  # whether any update sends state through the device
    streaming_buffer: int  # bytes, for each of the streams that do so
    compute_dtypes: frozenset[torch.dtype]
    traffic: dict[str, int]  # per rank, for one forward and backward


def plan_memory(
    layout: Layout,
    placement: Placement,
    machine: Machine,
    workload: Workload = Workload(),  # noqa: B008 (it is frozen)
    taken: Mapping[Tier, int] | None = None,
    may_start_accumulating: bool = True,
) -> MemoryPlan:
    """Places every bucket, or raises `MemoryBudgetError` with what would fit.

    `taken` is what the process's other models have of the budgets. Whether micro-batches will add up is known only
    once they do, so a budget is filled as if they will, unless the caller plans again before they start to.
    """
    machine = replace(machine, cores_update=placement.update != "device" or not machine.accelerator)
    arguments = workload, taken or {}, may_start_accumulating
    if placement.update == "auto" and machine.can_stream and schedule.is_large(layout, machine):
        with suppress(MemoryBudgetError):  # The cores can do without the buffers that streaming needs.
            return _plan(layout, placement, replace(machine, streams_updates=True), *arguments)
    return _plan(layout, placement, replace(machine, streams_updates=not machine.cores_update), *arguments)


def _plan(
    layout: Layout,
    placement: Placement,
    machine: Machine,
    workload: Workload,
    taken: Mapping[Tier, int],
    may_start_accumulating: bool,
) -> MemoryPlan:
    limits, reserve = _limits(placement, machine)
    limits = {tier: limit - taken.get(tier, 0) for tier, limit in limits.items()}
    window = 0 if placement.disk_path is None else costs.disk_window(layout, machine)
    asked = [placement.params, placement.grads, placement.optimizer]
    if not machine.accelerator:
        asked = ["cpu" if tier == "device" else tier for tier in asked]
    tiers = [BucketTiers(*asked)] * len(layout.buckets)  # type: ignore[arg-type]

    candidates = [Ledger(layout, tiers, replace(machine, accumulates=machine.accumulates or may_start_accumulating))]
    if machine.accelerator and placement.device_memory:
        candidates = list(promotions(candidates[0], limits["device"]))
    for candidate in candidates if window else ():
        _spill(candidate, limits["cpu"] - window)
    foreseen = _fastest(candidates, workload, limits["cpu"] - window)
    if not machine.accelerator and (budget := cast(int, placement.device_memory)):  # It is part of the host's memory.
        host_memory = machine.host_memory - taken.get("cpu", 0)
        room = min(foreseen.total("cpu") - foreseen.buffers.pool + budget, host_memory - window)
        keep_gathered(foreseen, "cpu", room - (reserve or int(budget * ACTIVATION_SHARE)))

    ledger = Ledger(layout, foreseen.tiers, machine)
    planned = ledger.held()
    planned["cpu", "buffers"] += min(window, total(planned, "disk"))
    if total(planned, "cpu") > limits["cpu"]:
        others = taken.get("cpu", 0)
        kept_free = 0 if machine.accelerator else reserve
        raise _host_is_too_small(total(planned, "cpu") + others, limits["cpu"] + others, kept_free, placement, machine)
    if "device" in limits and total(planned, "device") > limits["device"]:
        others = taken.get("device", 0)
        raise _device_is_too_small(total(planned, "device") + others, limits["device"] + others, reserve, placement)
    asked_tiers: dict[Kind, Tier] = {"params": placement.params, "grads": placement.grads}
    asked_tiers |= {"masters": placement.optimizer, "optimizer": placement.optimizer}
    # State that the plan did not foresee may need streams too. Theirs are small, to fit beside the passing buffers.
    largest = max(layout.buckets, key=lambda each: each.shard_size)
    least_streaming_buffer = costs.streaming_buffer(replace(largest, shard_size=largest.shard_size // 16), machine)
    return MemoryPlan(
        machine=machine,
        tiers=tuple(ledger.tiers),
        planned=+planned,
        limits=limits,
        promoted_kinds=frozenset(kind for kind, tier in asked_tiers.items() if tier != "device"),
        pool=ledger.buffers.pool,
        passing=ledger.buffers.passing,
        disk_window=window,
        disk_space=foreseen.total("disk"),
        core_tile=costs.core_tile(layout, machine),
        streams=bool(ledger.buffers.streaming_buffer),
        streaming_buffer=ledger.buffers.streaming_buffer or least_streaming_buffer,
        compute_dtypes=frozenset(bucket.compute_dtype for bucket in layout.buckets),
        traffic=costs.traffic(layout, ledger.tiers, machine),
    )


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


def _fastest(candidates: list[Ledger], workload: Workload, host_limit: int) -> Ledger:
    """Among those that the host has room for. If there are none, the one that comes closest."""
    fitting = [each for each in candidates if each.total("cpu") <= host_limit]
    if len(fitting) < 2:
        return min(candidates, key=lambda each: each.total("cpu"))
    seconds = [predict(each.layout, each.tiers, each.machine, workload).seconds for each in fitting]
    return next(each for each, its in zip(fitting, seconds, strict=True) if its <= min(seconds) * _WORTH_SPLITTING)


def _spill(ledger: Ledger, limit: int) -> None:
    """Moves state to disk until the rest fits, starting with what is touched least often."""
    for kind in ("optimizer", "grads", "params"):
        for bucket in reversed(ledger.layout.buckets):
            placed = ledger.tiers[bucket.index]
            takes_room = getattr(placed, kind) == "cpu" and (bucket.trainable or kind == "params")
            if takes_room and can_move(ledger, bucket, kind):
                if ledger.total("cpu") <= limit:
                    return
                ledger.move(bucket, replace(placed, **{kind: "disk"}))  # type: ignore[arg-type]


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

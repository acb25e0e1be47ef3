"""Moves one model's shards to the tiers of a new plan."""

from collections.abc import Sequence
from typing import get_args

import torch

from shardoffload.errors import MemoryBudgetError
from shardoffload.interrupts import uninterruptible
from shardoffload.memory import Allocator, Device, Executors
from shardoffload.offload import Engine
from shardoffload.plan import BucketTiers, MemoryPlan, Tier
from shardoffload.plan.costs import gathered_bytes
from shardoffload.sharding.exchange import Exchange
from shardoffload.sharding.shards.shard import Shard

_FASTEST_FIRST = get_args(Tier)


class Mover:
    """A move changes no value, and needs no other rank. It can be made whenever no module is computing."""

    def __init__(
        self, shards: list[Shard], allocator: Allocator, executors: Executors, exchange: Exchange, engine: Engine
    ) -> None:
        self._shards = shards
        self.allocator = allocator
        self._executors = executors
        self._exchange = exchange
        self._engine = engine
        self._kept_bytes = self._count_kept_bytes()

    @property
    def lasting_bytes(self) -> int:
        """What the plan keeps on the device, as far as it has been allocated."""
        return self.allocator.charged_on("device") + self._executors.device_bytes + self._kept_bytes

    def shrink(self, plan: MemoryPlan) -> None:
        """Makes only the moves toward slower tiers. All models do so before any grows into the room."""
        self._move(plan, [_slower(shard.placed, plan.tiers[shard.layout.index]) for shard in self._shards])

    def grow(self, plan: MemoryPlan) -> None:
        self._move(plan, plan.tiers)

    @uninterruptible
    def _move(self, plan: MemoryPlan, tiers: Sequence[BucketTiers]) -> None:
        for shard in self._shards:
            shard.wait()
        self._executors.drop_streamer()
        self.allocator.follow(plan)
        moves = list(zip(self._shards, tiers, strict=True))
        weights = [shard.layout.index for shard, placed in moves if shard.weights.resting.tier != placed.params]
        kept = [shard.layout.index for shard, placed in moves if placed.keep_gathered]
        with self._engine.moving_weights(weights, kept):
            self._exchange.forget_the_shards()
            try:
                for shard, placed in moves:
                    shard.move(placed)
            finally:
                self._exchange.follow_the_shards()
                self._kept_bytes = self._count_kept_bytes()

    def _count_kept_bytes(self) -> int:
        machine = self.allocator.plan.machine
        kept = (shard for shard in self._shards if shard.placed.keep_gathered)
        return sum(gathered_bytes(shard.layout, shard.placed, machine) for shard in kept)


def move_together(movers: list[Mover], plans: list[MemoryPlan], device: Device) -> bool:
    """Says whether the plans could be followed. If a tier has less room than it seemed, the old ones stay."""
    changes = [(mover, plan) for mover, plan in zip(movers, plans, strict=True) if plan != mover.allocator.plan]
    before = [(mover, mover.allocator.plan) for mover, _ in changes]
    try:
        _shrink_and_grow([(mover, plan) for mover, plan in changes if plan.tiers != mover.allocator.plan.tiers], device)
    except (torch.OutOfMemoryError, MemoryBudgetError):
        pass  # The traceback holds tensors, so it must go before anything else is tried.
    else:
        for mover, plan in changes:
            mover.allocator.follow(plan)
        return True
    _shrink_and_grow(before, device)
    return False


def _shrink_and_grow(moves: list[tuple[Mover, MemoryPlan]], device: Device) -> None:
    for mover, plan in moves:
        mover.shrink(plan)
    if moves:
        device.empty_cache()
    for mover, plan in moves:
        mover.grow(plan)


def _slower(first: BucketTiers, second: BucketTiers) -> BucketTiers:
    return BucketTiers(
        params=max(first.params, second.params, key=_FASTEST_FIRST.index),
        grads=max(first.grads, second.grads, key=_FASTEST_FIRST.index),
        optimizer=max(first.optimizer, second.optimizer, key=_FASTEST_FIRST.index),
        keep_gathered=first.keep_gathered and second.keep_gathered,
    )

"""Carries out an elementwise optimizer's step on a model's shards. The optimizer supplies only the arithmetic."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from torch import Tensor

from shardoffload.memory import Access, Allocator, Device, Executors, Job, Slab, Sweep
from shardoffload.memory.device import Stopwatch
from shardoffload.memory.sweeps import Kernel
from shardoffload.meter import Meter
from shardoffload.plan import Layout, schedule
from shardoffload.plan.loads import UpdatePart
from shardoffload.sharding.shards.shard import Shard


class Rule(Protocol):
    """One step's arithmetic, on the same range of each tensor. It must give the same bits on any processor."""

    @property
    def threaded(self) -> bool:
        """Whether it spreads over the cores by itself."""

    def __call__(
        self, gradient: Tensor, master: Tensor, state: list[Tensor], recast: Tensor | None, commit: bool, /
    ) -> None:
        """Writes the new weights to `recast`. The master and the state change only with `commit`."""


class ShardUpdate(NamedTuple):
    shard: Shard
    positions: list[int]  # of the members that change
    state: list[Slab]
    runs: list[tuple[range, Rule]]


class Updater:
    """Turns updates into sweeps, in the order of `plan/schedule.py`.

    A shard that rests where compute runs is updated at once. The others are updated in the background, and each pass
    waits only for the bucket that it has come to. How many commits are deferred follows from timing the last step,
    which changes no result.
    """

    def __init__(
        self, layout: Layout, device: Device, allocator: Allocator, executors: Executors, meter: Meter
    ) -> None:
        self._layout = layout
        self._device = device
        self._allocator = allocator
        self._executors = executors
        self._meter = meter
        self._first_backward: Stopwatch | None = None  # since the last update
        self._is_timing = False
        self._timed_jobs: list[Job] = []  # the last step's commits, or else its updates

    def begin_backward(self) -> None:
        if not self._first_backward and schedule.is_large(self._layout, self._allocator.plan.machine):
            self._first_backward = self._device.start_stopwatch()
            self._is_timing = True

    def end_backward(self) -> None:
        if self._first_backward and self._is_timing:
            self._first_backward.stop()
            self._is_timing = False

    def prepare(self) -> None:
        """Allocates the buffers that the plan has for updates, so that no rank runs out of memory in one."""
        if self._allocator.plan.streams:
            self._executors.streamer()

    def update(self, updates: Sequence[ShardUpdate]) -> None:
        by_bucket = {each.shard.layout.index: each for each in updates}
        for each in updates:
            each.shard.weights.begin_write(each.positions)
        at_once = []
        in_background = []
        for bucket, part in schedule.order_of_updates(list(by_bucket), self._deferred(by_bucket)):
            shard = by_bucket[bucket].shard
            sweep = _sweep(by_bucket[bucket], part)
            if self._is_for_the_background(shard, sweep):
                shard.weights.awaits_update = True
                in_background.append(sweep)
            else:
                at_once.append(sweep)
        with self._meter.waiting("update"), updates[0].shard.ranks.sequencer.past_the_vote("step the optimizer"):
            if in_background:
                jobs = self._executors.start(in_background)
                commits = [job for job, sweep in zip(jobs, in_background, strict=True) if sweep.beside_backward]
                self._timed_jobs = commits or jobs
            for sweep in at_once:
                self._executors.run(sweep)

    def _is_for_the_background(self, shard: Shard, sweep: Sweep) -> bool:
        if self._device.accelerator:
            return not self._executors.runs_at_once(sweep)
        # A CPU's cores are needed for compute, so only waiting for a disk is worth overlapping. All ranks must agree
        # on it, and so it follows the plan.
        return "disk" in (shard.placed.params, shard.placed.grads, shard.placed.optimizer)

    def _deferred(self, updates: dict[int, ShardUpdate]) -> frozenset[int]:
        """Expects the next backward to take as long as the last, and the cores to be as fast as they were."""
        backward = None if self._is_timing else self._first_backward
        self._first_backward = None
        core_seconds = sum(job.core_seconds for job in self._timed_jobs)
        if not backward or not core_seconds:
            return frozenset()
        bandwidth = self._device.cores.count * sum(job.core_bytes for job in self._timed_jobs) / core_seconds
        plan = self._allocator.plan
        accumulates = any(each.shard.gradient.micro_batches > 1 for each in updates.values())
        machine = replace(plan.machine, accumulates=accumulates)
        planned = schedule.deferred_buckets(self._layout, plan.tiers, machine, backward.seconds(), bandwidth)
        return planned.intersection(updates)


def _sweep(update: ShardUpdate, part: UpdatePart) -> Sweep:
    weights = update.shard.weights
    commit = part is not UpdatePart.URGENT
    recasts = weights.resting is not weights.master and part is not UpdatePart.COMMIT
    operands = [(update.shard.gradient.slab(), Access.READ)]
    operands += [(slab, Access.UPDATE if commit else Access.READ) for slab in (weights.master, *update.state)]
    if recasts:
        operands.append((weights.resting, Access.WRITE))

    def kernel_of(rule: Rule) -> Kernel:
        def kernel(gradient: Tensor, master: Tensor, *others: Tensor) -> None:
            state = list(others[:-1] if recasts else others)
            rule(gradient, master, state, others[-1] if recasts else None, commit)

        return kernel

    parts = [(span, kernel_of(rule)) for span, rule in update.runs]
    threaded = all(rule.threaded for _, rule in update.runs)
    return Sweep(operands, parts, threaded=threaded, beside_backward=part is UpdatePart.COMMIT)

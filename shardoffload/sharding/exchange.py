"""The engine's source of weights and sink of gradients, when both are sharded over ranks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntFlag, auto
from functools import partial

import torch
from torch import Tensor

from shardoffload.buckets import GradBucket
from shardoffload.comm import Ranks
from shardoffload.comm.sequencer import Vote
from shardoffload.errors import RankError
from shardoffload.memory import Device, Event
from shardoffload.meter import Meter
from shardoffload.offload import Arrival
from shardoffload.offload.versions import VersionCounters
from shardoffload.plan import BucketLayout
from shardoffload.sharding.pass_writes import PassWrites
from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.transports import Transport
from shardoffload.sharding.updater import Updater


class _Landing(IntFlag):
    """What a rank will do with a reduced gradient. These are the lowest bits of its request's mask."""

    OVERWRITES = auto()
    ACCUMULATES = auto()
    HAS_HOOKS = auto()
    HAS_NO_HOOKS = auto()


class Exchange:
    """Gets the ranks to agree on each gather and reduction, which the transport then carries out."""

    can_wait = True

    def __init__(
        self,
        shards: list[Shard],
        ranks: Ranks,
        device: Device,
        transport: Transport,
        writes: PassWrites,
        updater: Updater,
        meter: Meter,
    ) -> None:
        self._shards = shards
        self._ranks = ranks
        self._device = device
        self._transport = transport
        self._meter = meter
        self._updater = updater
        self.follow_the_shards()
        # A CPU stops computing to wait for the slowest rank, so small gradients, such as adapters', go in batches.
        largest = max(shard.layout.size for shard in shards)
        self.worth_sending = 0 if device.accelerator else min(2**21, largest // 2)
        self._writes = writes
        self._received_gradients = False
        self.ranks_may_keep_other_weights = False  # from forward to backward, and so gather at other times
        self.after_pass: Callable[[bool, bool], None] = lambda failed, had_gradients: None
        self._number = ranks.sequencer.register(self)

    def forget_the_shards(self) -> None:
        """They are about to move, and nothing here may keep their old memory."""
        self._in_place: dict[int, Arrival] = {}

    def follow_the_shards(self) -> None:
        """Finds the buckets that compute reads where they rest."""
        machine = self._shards[0].allocator.plan.machine
        self._in_place = {
            shard.layout.index: _where_they_rest(shard)
            for shard in self._shards
            if replace(shard.placed, params=shard.weights.resting.tier).in_place(shard.layout, machine)
        }

    # The source of weights

    def in_place(self, bucket: int) -> bool:
        return bucket in self._in_place

    def escaped_while_updating(self) -> list[int]:
        updating = (bucket for bucket in self._in_place if self._shards[bucket].weights.awaits_update)
        return [bucket for bucket in updating if self._in_place[bucket].has_escaped]

    def edition(self, bucket: int) -> object:
        return self._shards[bucket].weights.edition

    def versions(self, bucket: int) -> VersionCounters:
        return self._shards[bucket].weights.versions

    def keep_write(self, bucket: int, position: int, values: Tensor, count: int) -> None:
        self._shards[bucket].weights.note_writes(count)
        self._writes.keep(bucket, position, values)

    def fetch(self, bucket: int) -> Arrival:
        shard = self._shards[bucket]
        weights = shard.weights
        if bucket in self._in_place:
            resting = self._in_place[bucket]
            if not weights.awaits_update:
                return resting
            return Arrival(resting.buffer, partial(self._await_update, shard), lambda: resting.views)
        # A CPU reads shared weights with no help from the other ranks.
        alone = self._ranks.shard_size == 1 or (not self._device.accelerator and weights.shared is not None)
        arrival = self._gather(shard, (lambda: 0) if alone else partial(self._request, "gather", bucket))
        # A prefetch must not stop the host to wait for an update, so then the copy starts when it is needed. Ranks
        # should ask for gathers in the same order, so several do not go by how far their own updates have got.
        if not weights.awaits_update or (self._ranks.shard_size == 1 and not weights.resting.would_stop_a_reader):
            arrival.start()
        return arrival

    def _gather(self, shard: Shard, vote: Vote) -> Arrival:
        """Allocates the buffer now, so that a copy that starts later need not wait for the compute in between."""
        layout = shard.layout
        with torch.inference_mode(False):
            flat = self._device.empty(layout.size, layout.compute_dtype)
        allocated = self._device.record_event()

        def start() -> Event:
            if not self._device.accelerator:
                self._await_update(shard)
            with torch.inference_mode(False), torch.no_grad():
                arrived = self._transport.gather(shard, flat, allocated, vote)
            shard.weights.awaits_update = False
            if shard.weights.shared is None:
                self._count_sent(shard)
            return arrived

        return Arrival(flat, start, partial(_views, layout, flat), partial(_arrange, layout, flat, self._writes))

    def _await_update(self, shard: Shard, vote: Vote | None = None) -> Event:
        """Shared weights are new only once every rank's update has ended, and each rank votes after its own."""
        weights = shard.weights
        if weights.awaits_update or vote:
            weights.resting.wait(writing=False)
            if weights.shared is not None:
                (vote or partial(self._request, "await", shard.layout.index))()
            weights.awaits_update = False
        return Event()

    # The sink of gradients

    def anchors(self, bucket: int) -> Sequence[Tensor]:
        return self._shards[bucket].parameters

    def expect_gradients(self) -> None:
        self._updater.begin_backward()

    def receive(self, bucket: int, gradients: GradBucket) -> dict[int, Tensor]:
        if "join()" in self._ranks.sequencer.phases:
            raise RuntimeError("join() is for uneven evaluation. Run backward outside it, equally often on all ranks.")
        shard = self._shards[bucket]
        if shard.gradient.live:
            shard.gradient.assigned.require_let_go()
        mask = sum(1 << position for position in gradients.positions) << len(_Landing) | _landing_of(shard)
        self._reduce(shard, gradients, partial(self._request, "reduce", bucket, mask))
        return {}

    def make_room(self) -> None:
        self._transport.finish_reductions()

    def _reduce(self, shard: Shard, gradients: GradBucket, vote: Vote) -> None:
        def used_by_any_rank() -> set[int]:
            """These members get a gradient. A rank that did not use one adds zeros."""
            mask = vote()
            _require_same_landing(shard, mask)
            members = mask >> len(_Landing)
            return {position for position in range(len(shard.splits)) if members >> position & 1}

        self._received_gradients = True
        with torch.inference_mode(False), torch.no_grad(), self._meter.waiting("reduce"):
            self._transport.reduce(shard, gradients, used_by_any_rank)
        self._count_sent(shard)

    def _request(self, action: str, bucket: int, mask: int = 0) -> int:
        # A rank that still had a gather to make would otherwise serve the others' reduction with zeros, and reduce its
        # own gradient later. The sum would round differently.
        overtakes = self.ranks_may_keep_other_weights and action == "gather"
        with self._meter.waiting("agree"):
            return self._ranks.sequencer.request(self._number, action, bucket, mask, overtakes)

    def _count_sent(self, shard: Shard) -> None:
        layout = shard.layout
        self._meter.traffic["sent"] += (layout.size - layout.shard_size) * layout.compute_dtype.itemsize

    # The sequencer's participant

    def before_region(self) -> None:
        lost = self._undo_unnoticed_writes()
        for shard in self._shards:
            shard.weights.publish()
        if lost:
            raise RuntimeError(
                f"A weight beside '{lost[0].members[0].name}' was written through a tensor that was kept from an "
                "earlier forward, which is only a copy. That changed no weight. Write to the parameter instead."
            )

    def _undo_unnoticed_writes(self) -> list[BucketLayout]:
        """Returns the buckets that had any. A single rank that computes on its masters has nothing to undo."""
        lost = []
        for shard in self._shards:
            weights = shard.weights
            on_the_master = (
                self.in_place(shard.layout.index) and weights.master is weights.resting and not weights.shared
            )
            if weights.take_unnoticed_writes() and not on_the_master:
                weights.reset_copies(undo=True)
                lost.append(shard.layout)
        return lost

    def serve(self, action: str, bucket: int, vote: Vote) -> None:
        shard = self._shards[bucket]
        if action == "gather":
            arrival = self._gather(shard, vote)
            arrival.start()
            arrival.wait()
            self._transport.finish_gathers()
        elif action == "await":
            self._await_update(shard, vote)
        else:
            self._reduce(shard, GradBucket.from_layout(shard.layout, torch.empty(0), destination=bucket), vote)

    def before_leaving(self) -> None:
        self._transport.finish_gathers()
        for bucket in self._in_place:
            self._writes.keep_uncounted(bucket)

    def has_writes(self) -> bool:
        return bool(self._writes)

    def settle_writes(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self._writes.settle()

    def after_region(self, failed: bool) -> None:
        self._updater.end_backward()
        self._transport.finish_reductions()
        self._writes.forget(failed)
        if failed:
            self._undo_unnoticed_writes()
        self.after_pass(failed, self._received_gradients)
        if self._received_gradients:
            self._received_gradients = False
            for shard in reversed(self._shards):
                shard.finish_backward(failed)


def _landing_of(shard: Shard) -> _Landing:
    adding = _Landing.ACCUMULATES if shard.gradient.live else _Landing.OVERWRITES
    return adding | (_Landing.HAS_HOOKS if shard.has_hooks else _Landing.HAS_NO_HOOKS)


def _require_same_landing(shard: Shard, mask: int) -> None:
    """Each rank treats only its own range, so the result would be a patchwork. All ranks see the same mask."""
    name = shard.layout.members[0].name
    if mask & _Landing.OVERWRITES and mask & _Landing.ACCUMULATES:
        raise RankError(f"Only some ranks have cleared the gradient of '{name}'. Call zero_grad() on every rank.")
    if mask & _Landing.HAS_HOOKS and mask & _Landing.HAS_NO_HOOKS:
        raise RankError(f"Only some ranks have a gradient hook on '{name}' or beside it. Register it on every rank.")


def _where_they_rest(shard: Shard) -> Arrival:
    whole = shard.weights.shared.private if shard.weights.shared else shard.weights.resting.read()
    return Arrival(whole, Event(), partial(_views, shard.layout, whole))


def _views(layout: BucketLayout, flat: Tensor) -> list[Tensor]:
    start = flat.storage_offset()
    return [flat.as_strided(member.shape, member.strides, start + member.offset) for member in layout.members]


def _arrange(layout: BucketLayout, flat: Tensor, writes: PassWrites) -> None:
    """Finishes a bucket that has arrived. Shards hold each weight in contiguous order, even one in `channels_last`."""
    writes.apply_to(layout.index, flat)
    if layout.has_other_memory_formats:
        with torch.inference_mode(False):
            for member, view in zip(layout.members, _views(layout, flat), strict=True):
                if not view.is_contiguous():
                    view.copy_(flat[member.span.start : member.span.stop].view(member.shape).clone())

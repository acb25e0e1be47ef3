"""One rank's shard of one bucket's gradient."""

import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import torch
from torch import Tensor

from shardoffload.interrupts import uninterruptible
from shardoffload.memory import Device, Event, Slab, Stream
from shardoffload.plan import Tier
from shardoffload.sharding.shards.assigned import AssignedTensors
from shardoffload.sharding.shards.backlog import Backlog
from shardoffload.sharding.shards.weights import WeightShard
from shardoffload.sharding.tensors.norms import local_norm_part, sum_of_powers
from shardoffload.sharding.tensors.piece import Home, Piece, Split, assign
from shardoffload.sharding.tensors.tensor import ShardedTensor


class GradientShard(Home):
    """The gradient is `values() * scale`, so clipping and unscaling touch no memory.

    Clearing touches none either: it marks a range as left over, and the next backward overwrites it.
    """

    holds = "the gradient of"

    def __init__(self, splits: list[Split], tier: Tier, weights: WeightShard, backlog: Backlog) -> None:
        self.tier = tier
        self.scale = 1.0
        self.assigned = AssignedTensors("grad")
        self.present: set[int] = set()  # positions whose `.grad` is not None
        self.busy: Future | None = None  # a host job that writes or reads the slab
        self._splits, self._weights, self._backlog = splits, weights, backlog
        self._layout, self._ranks, self._tiers = splits[0].bucket, splits[0].ranks, splits[0].tiers
        self._slab: Slab | None = None
        self.live: set[int] = set()  # those of `present` that have not been zeroed
        self._left_over: set[int] = set()
        self._landed: Event | None = None
        self._squares: Tensor | None = None
        self._replicas_differ = self._half_finished = False
        self._tensors: dict[int, ShardedTensor] = {}

    # What backward does

    def reserve(self, dtype: torch.dtype) -> None:
        """Allocates what a gradient of this dtype needs to land, and changes no value."""
        if not self._slab:
            self._slab = self._allocate(dtype)
        elif self.live:
            self._wait()
            self._make_writable()

    def add_on_host(self, used: set[int], reduce: Callable[[Tensor, bool], Iterator[Tensor]]) -> None:
        """`reduce(out, accumulate)` writes or adds the mean, and yields each chunk as it is done."""
        accumulate = self._begin_landing(used)
        chunks = reduce(self._open(), accumulate)
        self._squares = torch.stack([sum_of_powers(chunk) for chunk in chunks]).sum()

    def add_from_device(self, used: set[int], mean: Tensor, stream: Stream, device: Device) -> None:
        """Queues the copy of `mean` behind whatever is making it on `stream`."""
        accumulate = self._begin_landing(used)
        values = self._open()
        tier = self._slab and self._slab.tier
        land = values.add_ if accumulate else values.copy_
        try:
            if not accumulate:
                stream.run(lambda: setattr(self, "_squares", sum_of_powers(mean)))
            if tier == "device":
                stream.run(lambda: land(mean))
            elif tier == "cpu" and values.dtype == mean.dtype and not accumulate:
                stream.copy(values, mean)
            else:
                self._land_on_host_thread(land, mean, stream, device)
        finally:
            self._landed = stream.record_event()

    def _land_on_host_thread(self, land: Callable, mean: Tensor, stream: Stream, device: Device) -> None:
        """Adding, widening and writing to disk are the host's work, so `mean` is first copied to a pinned buffer."""
        self._backlog.catch_up()
        staged = [device.host_pool.empty(len(mean), mean.dtype)]
        stream.copy(staged[0], mean)
        copied = stream.record_event()

        def land_when_copied() -> None:
            copied.synchronize()
            land(staged.pop())

        self.busy = self._backlog.submit(land_when_copied)

    def spoil(self) -> None:
        """Backward raised, so what is here is only part of a gradient."""
        self._half_finished = bool(self.live)

    def _begin_landing(self, used: set[int]) -> bool:
        """Readies the slab, and says whether it holds something to add to."""
        assert self._slab
        self._wait()
        accumulate = bool(self.live)
        if accumulate:
            self._make_writable()
        else:
            self._slab.discard()
        self._left_over.clear()
        self.present |= used
        self.live |= used
        self.scale, self._squares, self._replicas_differ = 1.0, None, self._ranks.replicas > 1
        return accumulate

    # What optimizers and users do

    def values(self) -> Tensor:
        """The whole shard, before `scale`, perhaps in 16 bits. Members without a gradient are zero."""
        return self.slab().open()

    @uninterruptible
    def slab(self) -> Slab:
        """Where `values` rest, once they are complete."""
        if self._half_finished:
            raise RuntimeError("The last backward raised before it finished. Call zero_grad() before going on.")
        self.assigned.require_unedited()
        self._wait()
        self._zero_left_overs()
        if self._replicas_differ:  # Done as late as this, it is done once for all micro-batches.
            purpose = f"average the gradient of '{self._layout.members[0].name}'"
            self._ranks.meet(purpose)
            with self._ranks.sequencer.past_the_vote(purpose):
                self._ranks.average_replicas(self._open())
            self._replicas_differ, self._squares = False, None
        assert self._slab
        return self._slab

    def norm_part(self, order: float) -> float:
        """This shard's contribution to the norm, before `scale`."""
        slab = self.slab()
        if order != 2:
            return local_norm_part(slab.read(), order)
        if self._squares is None:
            self._squares = sum_of_powers(slab.read())
        return float(self._squares)

    def tensor(self, position: int) -> ShardedTensor | None:
        if position in self.present and position not in self._tensors:
            self._tensors[position] = self._new_tensor(position)
        return self._tensors.get(position)

    def replace(self, position: int, gradient: Tensor) -> None:
        self._slab = self._slab or self._allocate(self._weights.master.dtype)
        self._new_tensor(position).copy_(gradient)

    def drop(self, position: int) -> None:
        """Sets a gradient to `None`. Someone who kept the old `.grad` keeps its values."""
        if position in self._tensors:
            handed_out = weakref.ref(self._tensors.pop(position).piece)
            if (piece := handed_out()) and not self._half_finished:
                piece.move_out()
        self.assigned.note(self._splits[position], None)
        self.present.discard(position)
        self._clear(position)

    def reset(self, position: int, set_to_none: bool) -> None:
        """What `zero_grad` does."""
        (self.drop if set_to_none else self._clear)(position)

    def load(self, split: Split, writing: bool) -> Tensor:
        master, narrow = self._weights.master, self.values().dtype != self._weights.master.dtype
        if narrow and not writing:
            return self._open()[split.in_shard].to(master.device, master.dtype).mul_(self.scale)
        self._make_writable()
        return self._open()[split.in_shard].to(master.device)

    def store(self, split: Split, values: Tensor | None) -> None:
        self.present.add(split.position)
        if values is None:
            self._clear(split.position)
            return
        self.values()
        self._make_writable()
        assign(self._open()[split.in_shard], values)
        self.live.add(split.position)
        self._squares = None

    def note_assigned(self, split: Split, values: Tensor) -> None:
        self.assigned.note(split, values)

    def _new_tensor(self, position: int) -> ShardedTensor:
        return ShardedTensor.over(Piece(self._splits[position], self), self._weights.master.dtype)

    def _clear(self, position: int) -> None:
        if position in self.live:
            self.live.remove(position)
            self._left_over.add(position)
            self._squares = None
        if not self.live:
            self.scale, self._replicas_differ, self._half_finished = 1.0, False, False

    def _make_writable(self) -> None:
        """Widens the slab to the master's dtype, and applies the scale."""
        self._zero_left_overs()
        if (narrow := self._open()).dtype != self._weights.master.dtype:
            self._slab = self._allocate(self._weights.master.dtype)
            self._open().copy_(narrow)
        if self.scale != 1:
            self._open().mul_(self.scale)
            self.scale, self._squares = 1.0, None

    def _zero_left_overs(self) -> None:
        while self._left_over:
            self._open()[self._splits[self._left_over.pop()].in_shard].zero_()

    def _allocate(self, dtype: torch.dtype) -> Slab:
        pin = dtype == self._layout.compute_dtype  # Only then is it copied into straight from the device.
        return self._tiers.allocate(self.tier, "grads", self._layout.shard_size, dtype, pin)

    def _open(self) -> Tensor:
        assert self._slab
        return self._slab.open()

    def _wait(self) -> None:
        self._backlog.wait(self.busy, "copy")
        landed, self._landed = self._landed, None
        if landed:
            with self._backlog.meter.waiting("copy"):
                (landed.wait if self.tier == "device" else landed.synchronize)()

"""One rank's shard of one bucket's weights."""

from collections.abc import Iterable
from concurrent.futures import Future

import torch
from torch import Tensor

from shardoffload import torch_private
from shardoffload.comm import Sequencer
from shardoffload.memory import Event, Slab, Tiers
from shardoffload.offload.loan import WRITTEN_IN_A_PASS
from shardoffload.plan import BucketLayout, BucketTiers, master_dtype
from shardoffload.sharding.shards.backlog import Backlog
from shardoffload.sharding.tensors.piece import Home, Split, assign


class WeightShard(Home):
    """`resting` is what gets gathered. Optimizers write `master`, which is the same slab if it can be."""

    holds_weights = True

    def __init__(
        self, layout: BucketLayout, resting: Slab, shared: Tensor | None, sequencer: Sequencer, backlog: Backlog
    ) -> None:
        self.resting = self.master = resting
        self.tier = resting.tier  # the master's
        self.shared = shared  # the whole weights, of which `resting` is a part, if all ranks map them
        self.stamps = [torch.empty(0, device="cpu") for _ in layout.members]
        self.known_writes = 0  # the sum of the stamps' versions, unless a lent tensor was written
        self.unfilled: set[int] = set()  # positions that were built on the meta device, and not yet loaded
        self.update: Future | None = None
        self.last_read = Event()
        self._layout = layout
        self._sequencer = sequencer
        self._backlog = backlog
        self._resting_is_stale = False

    def allocate_master(self, placed: BucketTiers, tiers: Tiers) -> None:
        """Called when a member first becomes trainable."""
        dtype = master_dtype(self._layout.dtype)
        apart = (self.resting.tier == "device") != (placed.optimizer == "device")
        if self.master is self.resting and (apart or self.resting.dtype != dtype):
            self.master = tiers.allocate(placed.optimizer, "masters", self._layout.shard_size, dtype)
            self.tier = self.master.tier
            if not self._layout.trainable:  # Otherwise nothing has been loaded yet.
                self.master.open().copy_(self.resting.open())

    def wait(self) -> None:
        self._backlog.wait(self.update, "update")

    def count_stray_writes(self) -> int:
        """Those that went past `begin_write`, since this was last asked."""
        known, self.known_writes = self.known_writes, sum(map(torch_private.version, self.stamps))
        return self.known_writes - known

    def publish(self) -> None:
        """Recasts what was written to the master."""
        if self.count_stray_writes():
            raise RuntimeError(
                f"A weight beside '{self._layout.members[0].name}' was written through a tensor that was kept from a "
                "forward, which is only a passing copy. Load the weights again, and write to the parameter instead."
            )
        if self._resting_is_stale:
            self.wait()
            self.last_read.synchronize()
            self.resting.open().copy_(self.master.open())
            self._resting_is_stale = False

    def begin_write(self, positions: Iterable[int]) -> None:
        """Makes a backward that still needs the old values raise, as it would on a plain model."""
        stamps = [self.stamps[position] for position in positions]
        if self._sequencer.phases:
            raise RuntimeError(f"A weight beside '{self._layout.members[0].name}' {WRITTEN_IN_A_PASS}")
        torch.autograd.graph.increment_version(stamps)
        self.known_writes += len(stamps)

    def load(self, split: Split, writing: bool) -> Tensor:
        if writing:
            self.begin_write([split.position])
            self.last_read.synchronize()
        self.wait()
        return self.master.open()[split.in_shard]

    def store(self, split: Split, values: Tensor | None) -> None:
        assign(self.load(split, writing=True), values)
        self._resting_is_stale = self.master is not self.resting
        self.unfilled.discard(split.position)

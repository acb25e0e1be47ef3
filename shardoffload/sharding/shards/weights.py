"""One rank's shard of one bucket's weights."""

from collections.abc import Iterable

import torch
from torch import Tensor

from shardoffload.comm import Sequencer, SharedRegion
from shardoffload.memory import Allocator, Slab
from shardoffload.offload.versions import VersionCounters
from shardoffload.plan import BucketLayout, BucketTiers, Tier, master_dtype
from shardoffload.sharding.shards.assigned import AssignedTensors
from shardoffload.sharding.tensors.piece import Home, Split, assign


class WeightShard(Home):
    """`resting` is what gets gathered. Optimizers write `master`, which is the same slab if it can be.

    `shared` is the whole weights, of which `resting` is a part, if all ranks of the replica map them.
    """

    holds = "the weight"
    is_compared_at_once = True

    def __init__(
        self,
        layout: BucketLayout,
        resting: Slab,
        shared: SharedRegion | None,
        sequencer: Sequencer,
        allocator: Allocator,
    ) -> None:
        self.resting = resting
        self.master = resting
        self.shared = shared
        self.versions = VersionCounters([torch.empty(0, device="cpu") for _ in layout.members])
        self.edition = 0  # It rises whenever gathered copies go out of date.
        self.assigned = AssignedTensors("data")
        self.unfilled: set[int] = set()  # positions that were built on the meta device, and not yet loaded
        self.awaits_update = False  # from the start of a background update until a pass has waited for it
        self._layout = layout
        self._sequencer = sequencer
        self._allocator = allocator
        self._known_writes = 0  # what the version counters add up to, unless a write went unnoticed
        self._is_trained = False
        self._resting_is_stale = False

    @property
    def tier(self) -> Tier:
        return self.master.tier

    def allocate_master(self, placed: BucketTiers, filled: bool = True) -> None:
        """Called when a member first becomes trainable. Unless the weights are `filled`, there is nothing to copy."""
        self._is_trained = True
        if self.master is self.resting and self._needs_master(placed):
            dtype = master_dtype(self._layout.dtype)
            master = self._allocator.allocate(placed.optimizer, "masters", self._layout.shard_size, dtype)
            if filled:
                master.write().copy_(self.resting.read())
            self.master = master

    def move(self, placed: BucketTiers) -> None:
        """Changes tiers. The master is split off or merged with the resting weights as the new ones require."""
        if self.master is not self.resting and not self._needs_master(placed):
            self._recast()
            self.master = self.resting
        self._allocator.move(self.resting, placed.params)
        if self.master is not self.resting:
            self._allocator.move(self.master, placed.optimizer)
        elif self._is_trained:
            self.allocate_master(placed)

    def publish(self) -> None:
        """Makes the weights that are gathered follow what was written to the master."""
        self.assigned.require_unedited()
        self._recast()

    def _recast(self) -> None:
        if self._resting_is_stale:
            self.resting.write().copy_(self.master.read())
            self._resting_is_stale = False

    def _needs_master(self, placed: BucketTiers) -> bool:
        apart = (placed.params == "device") != (placed.optimizer == "device")
        return apart or self.resting.dtype != master_dtype(self._layout.dtype)

    # Writes between passes, which go to the master

    def begin_write(self, positions: Iterable[int]) -> None:
        """Makes a backward that still needs the old values raise, as it would on a plain model."""
        counters = [self.versions.of_weights[position] for position in positions]
        if self._sequencer.phases:
            raise RuntimeError(
                f"The shards beside '{self._layout.members[0].name}' cannot change while a forward, a backward or "
                "join() is under way, since other ranks may be reading them. Make this change after it."
            )
        torch.autograd.graph.increment_version(counters)
        self.note_writes(len(counters))
        self.edition += 1

    def load(self, split: Split, writing: bool) -> Tensor:
        if writing:
            self.begin_write([split.position])
            return self.master.write()[split.in_shard]
        self.assigned.require_unedited(split)
        return self.master.read()[split.in_shard]

    def store(self, split: Split, values: Tensor | None) -> None:
        assign(self.load(split, writing=True), values)
        self._resting_is_stale = self.master is not self.resting
        self.unfilled.discard(split.position)

    def note_assigned(self, split: Split, values: Tensor) -> None:
        self.assigned.note(split, values)

    # Writes to lent weights, which are copies in the compute dtype

    def note_writes(self, count: int) -> None:
        self._known_writes += count

    def take_unnoticed_writes(self) -> int:
        """Counts the writes that nobody has noted since the last call. They went to a copy whose loan had ended."""
        known = self._known_writes
        self._known_writes = sum(self.versions.read())
        return self._known_writes - known

    def store_changes(self, split: Split, values: Tensor) -> None:
        """Takes this rank's range of a written copy. Elements that the write left alone keep all their precision."""
        master = self.load(split, writing=False)
        values = values.to(master.device)
        changed = values != master.to(values.dtype)
        self.edition += 1  # Another rank's range may have changed even if this one has not.
        if changed.any():
            self.master.wait(writing=True)
            torch.where(changed, values.to(master.dtype), master, out=master)
            self._resting_is_stale = self.master is not self.resting

    def reset_copies(self, undo: bool) -> None:
        """Makes the weights that compute reads in place follow the shards again. With `undo`, all other copies too."""
        if self.shared:
            self.shared.drop_private_writes()
        if undo:
            self.edition += 1
            self._resting_is_stale = self.master is not self.resting

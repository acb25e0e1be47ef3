"""One rank's shard of one bucket's weights."""

from collections.abc import Iterable
from concurrent.futures import Future

import torch
from torch import Tensor

from shardoffload.comm import Sequencer, SharedRegion
from shardoffload.memory import Event, Slab, Tiers
from shardoffload.offload.versions import VersionCounters
from shardoffload.plan import BucketLayout, BucketTiers, master_dtype
from shardoffload.sharding.shards.assigned import AssignedTensors
from shardoffload.sharding.shards.backlog import Backlog
from shardoffload.sharding.tensors.piece import Home, Split, assign


class WeightShard(Home):
    """`resting` is what gets gathered. Optimizers write `master`, which is the same slab if it can be.

    `shared` is the whole weights, of which `resting` is a part, if all ranks of the replica map them.
    """

    holds = "the weight"
    is_compared_at_once = True

    def __init__(
        self, layout: BucketLayout, resting: Slab, shared: SharedRegion | None, sequencer: Sequencer, backlog: Backlog
    ) -> None:
        self.resting = resting
        self.master = resting
        self.tier = resting.tier  # the master's
        self.shared = shared
        self.versions = VersionCounters([torch.empty(0, device="cpu") for _ in layout.members])
        self.edition = 0  # It rises whenever gathered copies go out of date.
        self.assigned = AssignedTensors("data")
        self.unfilled: set[int] = set()  # positions that were built on the meta device, and not yet loaded
        self.update: Future | None = None
        self.last_read = Event()
        self._layout = layout
        self._sequencer = sequencer
        self._backlog = backlog
        self._known_writes = 0  # what the version counters add up to, unless a write went unnoticed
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

    def publish(self) -> None:
        """Recasts what was written to the master."""
        self.assigned.require_unedited()
        if self._resting_is_stale:
            self.wait()  # Uploads need no wait: a write has waited for them, and an undo changes no byte they read.
            self.resting.open().copy_(self.master.open())
            self._resting_is_stale = False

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
            self.last_read.synchronize()
        else:
            self.assigned.require_unedited(split)
        self.wait()
        return self.master.open()[split.in_shard]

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
            self.last_read.synchronize()
            torch.where(changed, values.to(master.dtype), master, out=master)
            self._resting_is_stale = self.master is not self.resting

    def reset_copies(self, undo: bool) -> None:
        """Makes the weights that compute reads in place follow the shards again. With `undo`, all other copies too."""
        if self.shared:
            self.shared.drop_private_writes()
        if undo:
            self.edition += 1
            self._resting_is_stale = self.master is not self.resting

"""One rank's shard of one bucket's optimizer state."""

import weakref

from torch import Tensor

from shardoffload.plan import Tier
from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.tensors.piece import Home, Piece, Split, assign
from shardoffload.sharding.tensors.tensor import ShardedTensor


class StateShard(Home):
    """One kind of optimizer state for a whole shard, on the tier planned for it."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._handed_out: dict[int, weakref.ref[Piece]] = {}  # These positions may no longer be zero.
        dtype = shard.weights.master.dtype
        self.slab = shard.allocator.allocate(shard.placed.optimizer, "optimizer", shard.layout.shard_size, dtype)
        shard.allocator.optimizer_state[shard.layout.index].add(self.slab)

    @property
    def tier(self) -> Tier:
        return self.slab.tier

    def hold(self, position: int, values: Tensor | None) -> Tensor:
        """A member's part, with these values. `None` stands for zeros."""
        split = self._shard.splits[position]
        if isinstance(values, ShardedTensor) and values.piece.home is self and values.piece.split is split:
            return values
        used_before = self._handed_out.get(position)
        earlier = used_before and used_before()
        if earlier and earlier.home is self:  # Someone has kept the old state, as `state_dict()` does.
            earlier.move_out()
        tensor = ShardedTensor.over(Piece(split, self), self.slab.dtype)
        self._handed_out[position] = weakref.ref(tensor.piece)
        if values is not None:
            tensor.copy_(values)
        elif used_before:
            tensor.zero_()
        return tensor

    def load(self, split: Split, writing: bool) -> Tensor:
        return self.slab.write()[split.in_shard] if writing else self.slab.read()[split.in_shard]

    def store(self, split: Split, values: Tensor | None) -> None:
        assign(self.load(split, writing=True), values)

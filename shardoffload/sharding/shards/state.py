"""One rank's shard of one bucket's optimizer state."""

from torch import Tensor

from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.tensors.piece import Home, Piece, Split, assign
from shardoffload.sharding.tensors.tensor import ShardedTensor


class StateShard(Home):
    """One kind of optimizer state for a whole shard, on the tier planned for it."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._used: set[int] = set()  # positions that may no longer be zero
        self.slab = shard.tiers.allocate(
            shard.placed.optimizer, "optimizer", shard.layout.shard_size, shard.weights.master.dtype
        )
        self.tier = self.slab.tier

    def hold(self, position: int, values: Tensor | None) -> Tensor:
        """A member's part, with these values. `None` stands for zeros."""
        split = self._shard.splits[position]
        if isinstance(values, ShardedTensor) and values.piece.home is self and values.piece.split is split:
            return values
        tensor = ShardedTensor.over(Piece(split, self), self.slab.dtype)
        if values is not None:
            tensor.copy_(values)
        elif position in self._used:
            tensor.zero_()
        self._used.add(position)
        return tensor

    def load(self, split: Split, writing: bool) -> Tensor:
        self._shard.weights.wait()
        return self.slab.open()[split.in_shard]

    def store(self, split: Split, values: Tensor | None) -> None:
        assign(self.load(split, writing=True), values)

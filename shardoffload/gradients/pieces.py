"""This rank's values of a gradient, which are all of a plain one.

The tools compute on these, because an operation on a sharded tensor costs more than a small gradient's arithmetic.
"""

from torch import Tensor

from shardoffload.sharding import ShardedTensor
from shardoffload.sharding.tensors.piece import Piece, Private


def local(gradient: Tensor) -> Tensor:
    return gradient.local() if isinstance(gradient, ShardedTensor) else gradient


def in_place_of(gradient: Tensor, values: Tensor) -> Tensor:
    """A gradient like this one, whose local values are `values`."""
    if not isinstance(gradient, ShardedTensor):
        return values
    return ShardedTensor.over(Piece(gradient.piece.split, Private.beside(gradient.piece, values)), values.dtype)


def sum_over_pieces(gradient: Tensor, purpose: str, parts: list[float]) -> list[float]:
    """Adds up numbers that each rank has made of its local values."""
    if not isinstance(gradient, ShardedTensor):
        return parts
    split = gradient.piece.split
    return split.ranks.sum_over_shards(f"take the {purpose} of '{split.name}'", parts)


def whole_copy(gradient: Tensor) -> Tensor:
    return gradient.whole() if isinstance(gradient, ShardedTensor) else gradient.clone()

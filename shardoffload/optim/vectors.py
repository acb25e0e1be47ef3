"""The flat vectors that LBFGS computes with, of which each rank holds only its shards, on the host."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor

from shardoffload.sharding import ShardedParameter, ShardedTensor
from shardoffload.sharding.tensors.piece import Piece, Private

_DOT_CHUNK = 2**18  # One fp32 sum over millions of elements loses digits.


class VectorSpace:
    """The layout of this rank's part of a vector that has one element for each element of some parameters.

    The rank holds its range of each sharded parameter, and the whole of any plain one. What several ranks hold
    counts towards a sum on the first of them only.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        shards = [each.shard for each in parameters if isinstance(each, ShardedParameter)]
        self.parameters = list(parameters)
        self.ranks = shards[0].ranks
        self.allocator = shards[0].allocator
        self.dtype = reduce(torch.promote_types, (each.dtype for each in parameters))
        self.slices: dict[Tensor, slice] = {}
        self.numel = 0
        self.counted = 0  # The elements that count here come first.
        for parameter in sorted(parameters, key=self._counts_here, reverse=True):
            length = len(parameter.span) if isinstance(parameter, ShardedParameter) else parameter.numel()
            self.slices[parameter] = slice(self.numel, self.numel + length)
            self.numel += length
            if self._counts_here(parameter):
                self.counted = self.numel
        self.nbytes = self.numel * self.dtype.itemsize

    def join(self, tensors: Sequence[Tensor | None]) -> "ShardedVector":
        """A copy of one tensor for each parameter, whole or sharded like it. `None` stands for zeros."""
        values = torch.zeros(self.numel, dtype=self.dtype, device="cpu")
        for parameter, tensor in zip(self.parameters, tensors, strict=True):
            if tensor is not None:
                values[self.slices[parameter]].copy_(_own_part(tensor.detach(), parameter))
        return ShardedVector(self, values)

    def _counts_here(self, parameter: Tensor) -> bool:
        if isinstance(parameter, ShardedParameter):
            return parameter.shard.ranks.first_of_replica == 0
        return self.ranks.rank == 0


class ShardedVector:
    """Answers the calls that `torch.optim.LBFGS` makes on a flat tensor, and counts against the host's budget.

    Reductions need every rank, and give each the same number, so that all take the same decisions.
    """

    def __init__(self, space: VectorSpace, values: Tensor) -> None:
        self.space = space
        self.values = values
        self.nbytes = values.nbytes
        space.allocator.charge(values.untyped_storage(), "cpu", "optimizer", self.nbytes)

    def split(self) -> Iterator[Tensor]:
        """A view for each parameter, in its shape, and sharded if it is."""
        for parameter in self.space.parameters:
            part = self.values[self.space.slices[parameter]]
            if isinstance(parameter, ShardedParameter):
                yield ShardedTensor.over(Piece(parameter.piece.split, Private(part, "cpu")), part.dtype)
            else:
                yield part.view(parameter.shape)

    def clone(self, memory_format: torch.memory_format | None = None) -> "ShardedVector":
        return ShardedVector(self.space, self.values.clone())

    def abs(self) -> "ShardedVector":
        return ShardedVector(self.space, self.values.abs())

    def neg(self) -> "ShardedVector":
        return ShardedVector(self.space, self.values.neg())

    def mul(self, factor: Tensor | float) -> "ShardedVector":
        return ShardedVector(self.space, self.values.mul(float(factor)))

    def sub(self, other: Self) -> "ShardedVector":
        return ShardedVector(self.space, self.values.sub(other.values))

    def add_(self, other: Self, alpha: Tensor | float = 1) -> Self:
        self.values.add_(other.values, alpha=float(alpha))
        return self

    def copy_(self, other: Self) -> Self:
        self.values.copy_(other.values)
        return self

    def dot(self, other: Self) -> Tensor:
        pairs = zip(self._counted().split(_DOT_CHUNK), other._counted().split(_DOT_CHUNK), strict=True)
        return self._sum_over_ranks(sum(float(mine.dot(theirs)) for mine, theirs in pairs))

    def sum(self) -> Tensor:
        return self._sum_over_ranks(float(self._counted().sum()))

    def max(self) -> Tensor:
        largest = float(self.values.max()) if self.space.numel else -math.inf
        return self._scalar(self.space.ranks.maximum("take a maximum for LBFGS", largest))

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`torch.mul(vector, factor)` is `vector.mul(factor)`."""
        return getattr(args[0], function.__name__)(*args[1:], **(kwargs or {}))

    def _counted(self) -> Tensor:
        return self.values[: self.space.counted]

    def _sum_over_ranks(self, part: float) -> Tensor:
        return self._scalar(self.space.ranks.meet("take a sum for LBFGS", part, lambda mine, theirs: mine + theirs))

    def _scalar(self, value: float) -> Tensor:
        return torch.tensor(value, dtype=self.space.dtype, device="cpu")


def _own_part(tensor: Tensor, parameter: Tensor) -> Tensor:
    if isinstance(tensor, ShardedTensor):
        return tensor.local()
    flat = tensor.to_dense().reshape(-1)
    return flat[parameter.span.start : parameter.span.stop] if isinstance(parameter, ShardedParameter) else flat

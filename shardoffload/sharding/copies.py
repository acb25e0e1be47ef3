"""Whole copies of sharded parameters, on the CPU."""

from collections.abc import Iterable
from itertools import groupby

from torch import Tensor

from shardoffload.sharding.parameter import ShardedParameter
from shardoffload.sharding.tensors.batches import in_batches
from shardoffload.sharding.tensors.piece import gather

Batch = list[ShardedParameter]


def gathering_batches(parameters: Iterable[ShardedParameter]) -> list[Batch]:
    """Runs of neighbours that can be gathered together."""
    runs = groupby(parameters, lambda each: each.shard.ranks)
    return [batch for _, run in runs for batch in in_batches(run, _master_bytes)]


def copies_on_first_rank(batch: Batch) -> list[Tensor]:
    """Call it on every rank. Rank 0 gets whole CPU tensors in their original dtypes, the others `[]`."""
    pieces = [each.piece.load().to(each.shard.layout.dtype) for each in batch]  # Casting first sends fewer bytes.
    return _shaped(batch, gather([each.piece.split for each in batch], pieces, everywhere=False))


def copies_on_every_rank(batch: Batch) -> list[Tensor]:
    return _shaped(batch, gather([each.piece.split for each in batch], [each.piece.load() for each in batch]))


def _shaped(batch: Batch, flats: list[Tensor]) -> list[Tensor]:
    return [flat.cpu().view(shape_of(each)) for each, flat in zip(batch, flats, strict=False)]


# These ask the layout, because each question to a parameter itself is dispatched through Python.


def shape_of(parameter: ShardedParameter) -> tuple[int, ...]:
    return parameter.shard.layout.members[parameter.position].shape


def _master_bytes(parameter: ShardedParameter) -> int:
    return parameter.piece.split.numel * parameter.shard.weights.master.dtype.itemsize

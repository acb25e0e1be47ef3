"""This rank's part of one tensor: which flat range it is, and where its values live."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from shardoffload.comm import Ranks
from shardoffload.memory import Tiers
from shardoffload.offload import Engine
from shardoffload.plan import BucketLayout, Tier


@dataclass(eq=False)
class Split:
    """How a parameter, and every tensor made like it, is cut among the ranks."""

    bucket: BucketLayout
    position: int
    ranks: Ranks
    tiers: Tiers
    engine: Callable[[], Engine | None] = lambda: None  # weak, since a piece may outlive its model

    @property
    def name(self) -> str:
        return self.bucket.members[self.position].name

    @cached_property
    def numel(self) -> int:
        return len(self.bucket.members[self.position].span)

    @cached_property
    def span(self) -> range:
        """This rank's range of the flattened tensor."""
        return self.bucket.member_span(self.position, self.ranks.shard_rank)

    @cached_property
    def in_shard(self) -> slice:
        """Where that range lies in this rank's shard of the bucket."""
        start = self.bucket.members[self.position].offset - self.bucket.shard_span(self.ranks.shard_rank).start
        start = min(max(start, 0), self.bucket.shard_size)
        return slice(start, start + len(self.span))

    @cached_property
    def cuts(self) -> tuple:
        """Equal, on all ranks alike, for tensors whose pieces line up."""
        where = (self.bucket.members[self.position].offset, self.bucket.shard_size) if self.bucket.shards > 1 else ()
        return self.ranks.sequencer, self.bucket.shards, self.numel, *where


class Home(Protocol):
    """Holds pieces. What `load` returns may be a copy, so whoever writes to it must `store` it."""

    @property
    def tier(self) -> Tier: ...

    def load(self, split: Split, writing: bool) -> Tensor: ...

    def store(self, split: Split, values: Tensor | None) -> None:
        """`None` stands for zeros."""


def assign(destination: Tensor, values: Tensor | None) -> None:
    if values is None:
        destination.zero_()
    elif values.data_ptr() != destination.data_ptr():
        destination.copy_(values)


@dataclass
class Private:
    """The home of a piece that belongs to no bucket."""

    values: Tensor
    tier: Tier

    def load(self, split: Split, writing: bool) -> Tensor:
        return self.values

    def store(self, split: Split, values: Tensor | None) -> None:
        assign(self.values, values)


@dataclass(eq=False)
class Piece:
    split: Split
    home: Home

    def load(self, writing: bool = False) -> Tensor:
        return self.home.load(self.split, writing)

    def store(self, values: Tensor | None) -> None:
        self.home.store(self.split, values)

    def move_out(self) -> None:
        """Keeps the present values for whoever still holds this piece, because its home is being reused."""
        self.home = Private(self.load().clone(), self.home.tier)

    def gather(self) -> Tensor:
        """A flat copy of all ranks' pieces."""
        split, local = self.split, self.load()
        if engine := split.engine():
            engine.notice_backward()  # Or a rank that has opened it already would be out of step.
        split.ranks.meet(f"read the whole of '{split.name}'")
        flat = torch.empty(split.numel, dtype=local.dtype, device=local.device)
        flat[split.span.start : split.span.stop] = local
        for owner in range(split.bucket.shards):
            if span := split.bucket.member_span(split.position, owner):
                split.ranks.broadcast_from_owner(flat[span.start : span.stop], owner)
        return flat

"""This rank's part of one tensor: which flat range it is, and where its values live."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from torch import Tensor

from shardoffload.comm import Ranks
from shardoffload.interrupts import uninterruptible
from shardoffload.memory import Allocator
from shardoffload.memory.slabs import Storage
from shardoffload.offload import Engine
from shardoffload.plan import BucketLayout, Tier
from shardoffload.sharding.tensors.batches import broadcast_batch
from shardoffload.sharding.tensors.norms import local_norm_part


@dataclass(eq=False)
class Split:
    """How a parameter, and every tensor made like it, is cut among the ranks."""

    bucket: BucketLayout
    position: int
    ranks: Ranks
    allocator: Allocator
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
        return self.span_on(self.ranks.shard_rank)

    def span_on(self, shard_rank: int) -> range:
        return self.bucket.member_span(self.position, shard_rank)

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


class Home(ABC):
    """Holds pieces. What `load` returns may be a copy, so whoever writes to it must `store` it."""

    holds: str | None = None  # how messages name its pieces, if all ranks must write them alike
    is_compared_at_once = False  # whether they check that before each write

    @property
    @abstractmethod
    def tier(self) -> Tier: ...

    @abstractmethod
    def load(self, split: Split, writing: bool) -> Tensor: ...

    @abstractmethod
    def store(self, split: Split, values: Tensor | None) -> None:
        """`None` stands for zeros."""

    def piece_norm_part(self, split: Split, order: float) -> float:
        """What this rank's piece contributes to the tensor's norm."""
        return local_norm_part(self.load(split, writing=False), order)

    def multiply_later(self, split: Split, factor: float | Tensor) -> bool:
        """Says whether the home has taken the factor on, to apply it when the piece is next used."""
        return False

    def note_assigned(self, split: Split, values: Tensor) -> None:  # noqa: B027 (only weights and gradients care)
        """Hears that the piece was just given these values by an assignment to `.data`."""


def assign(destination: Tensor, values: Tensor | None) -> None:
    if values is None:
        destination.zero_()
    elif values.device != destination.device or values.data_ptr() != destination.data_ptr():
        destination.copy_(values)


class Private(Home):
    """The home of a piece that belongs to no bucket."""

    def __init__(self, values: Tensor, tier: Tier) -> None:
        self._values = values
        self._tier = tier

    @property
    def tier(self) -> Tier:
        return self._tier

    @classmethod
    def beside(cls, piece: "Piece", values: Tensor) -> "Private":
        """A home for values that were computed from another piece's."""
        on_device = piece.home.tier == "device" and values.device == piece.split.ranks.device
        return cls(values, "device" if on_device else "cpu")

    def load(self, split: Split, writing: bool) -> Tensor:
        return self._values

    def store(self, split: Split, values: Tensor | None) -> None:
        assign(self._values, values)


class StockState(Home):
    """The home of a piece that a stock optimizer may keep. It counts against the budget, and moves with its bucket."""

    def __init__(self, split: Split, values: Tensor, tier: Tier) -> None:
        if split.allocator.tier_with_room(tier, "optimizer", values.nbytes) != tier:
            tier = "cpu"
            values = values.cpu()
        split.allocator.require_room(tier, "optimizer", values.nbytes)
        self._slab = split.allocator.adopt(Storage(values, tier), "optimizer")
        split.allocator.optimizer_state[split.bucket.index].add(self._slab)

    @property
    def tier(self) -> Tier:
        return self._slab.tier

    def load(self, split: Split, writing: bool) -> Tensor:
        return self._slab.write()

    def store(self, split: Split, values: Tensor | None) -> None:
        assign(self._slab.write(), values)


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
        return gather([self.split], [self.load()])[0]


@uninterruptible
def gather(splits: list[Split], pieces: list[Tensor], everywhere: bool = True) -> list[Tensor]:
    """Flat copies of a batch of one model's tensors. Unless `everywhere`, only rank 0 gets any."""
    ranks = splits[0].ranks
    names = dict.fromkeys([splits[0].name, splits[-1].name])
    purpose = f"read the whole of {' to '.join(map(repr, names))}"
    if engine := splits[0].engine():
        engine.notice_backward()  # Or a rank that has opened it already would be out of step.
    if not everywhere and ranks.first_of_replica:
        ranks.meet(purpose)
        return []
    flats = [piece.new_empty(split.numel) for split, piece in zip(splits, pieces, strict=True)]

    def parts_of(owner: int) -> list[Tensor]:
        spans = (split.span_on(owner) for split in splits)
        return [flat[span.start : span.stop] for flat, span in zip(flats, spans, strict=True)]

    ranks.meet(purpose)
    with ranks.sequencer.past_the_vote(purpose):
        for owner in range(0 if everywhere else 1, ranks.shard_size):
            sending = owner == ranks.shard_rank
            broadcast = partial(ranks.broadcast_from_owner, shard_rank=owner)
            broadcast_batch(broadcast, pieces if sending else parts_of(owner), sending)
    if not everywhere and ranks.rank:
        return []
    for part, piece in zip(parts_of(ranks.shard_rank), pieces, strict=True):
        part.copy_(piece)
    return flats
